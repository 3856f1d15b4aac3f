"""Greedy answers to a few prompts, from the model as it is split over the ranks.

There is no cache of keys and values, so each token takes a forward pass. That is what makes it work in every layout.
"""

import torch

from trainyard.errors import Refused
from trainyard.host.hub import tokenizer_name
from trainyard.plan.fp8 import ALIGNMENT
from trainyard_plugins.base.batch import IGNORED, Batch, on_host
from trainyard_plugins.data.prepare.records import BadRecord
from trainyard_plugins.data.tokenizers import load_tokenizer
from trainyard_plugins.objectives.next_token import NextToken
from trainyard_plugins.objectives.objective import Prediction
from trainyard_plugins.training.trainer import Trainer


class Sampler:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, plan, config = trainer, trainer.plan, trainer.plan.config
        assert plan.data is not None
        self.tokenizer = load_tokenizer(tokenizer_name(config), config.data.added_tokens)
        self.stops = {*plan.data.stop_tokens, *self.tokenizer.closing}
        self.prompts = {prompt: self._tokens(prompt) for prompt in config.train.sample_prompts}
        # All of an answer's passes have one shape, which every layout can split. It may be longer than a sequence.
        self.unit = ALIGNMENT * trainer.mesh.context.size * trainer.mesh.tensor.size
        self.widest = max(config.data.seq_len, (plan.shape.context if plan.shape else 0) // self.unit * self.unit)
        if not all(0 < len(tokens) < self.widest for tokens in self.prompts.values()):
            raise Refused(f"Each of train.sample_prompts must have a token, and fewer than {self.widest}. Change it.")

    def _tokens(self, prompt: str) -> list[int]:
        plan = self.trainer.plan
        if not (plan.data and plan.data.stop_tokens):  # no record went through a chat template
            return [*self.tokenizer.opening, *self.tokenizer.encode([prompt])[0].tolist()]
        from trainyard_plugins.data.prepare.chat.template import ChatTemplate  # jinja2 is slow to import

        try:
            text = ChatTemplate(plan.config.data, self.tokenizer).render(
                [{"role": "user", "content": prompt}], {}, True
            )
        except BadRecord as error:
            raise Refused(f"In train.sample_prompts, {error}") from error
        return self.tokenizer.encode([text])[0].tolist()

    def answers(self) -> list[dict[str, str]]:
        """A collective."""
        return [{"prompt": prompt, "answer": self._answer(tokens)} for prompt, tokens in self.prompts.items()]

    def _likeliest(self, prediction: Prediction, batch: Batch) -> int:
        """Reads the one place that has a label. An embedding may have rows that are no tokens."""
        logits = prediction.output()[0, int(on_host(batch)["labels"][0].argmax())]
        return int(logits[: self.tokenizer.vocab].argmax())

    def _answer(self, prompt: list[int]) -> str:
        config, mesh = self.trainer.plan.config, self.trainer.mesh
        most = min(len(prompt) + config.train.sample_tokens, self.widest)
        width, tokens = min(-(-most // self.unit) * self.unit, self.widest), list(prompt)
        while len(tokens) < most:
            (own,) = self.trainer.predict([_row(tokens, width)], self._likeliest, NextToken())
            token = mesh.host_world.gather(own)[-1]  # ranks that round otherwise must not part
            if token in self.stops:
                break
            tokens.append(token)
        return self.tokenizer.decode(tokens[len(prompt) :])


def _row(tokens: list[int], width: int) -> Batch:
    """Its padding is a document of its own."""
    padding = width - len(tokens)
    labels = torch.full((1, width), IGNORED)
    labels[0, len(tokens) - 1] = 0
    positions = torch.tensor([[*range(len(tokens)), *range(padding)]])
    return {"input_ids": torch.tensor([tokens + [0] * padding]), "labels": labels, "position_ids": positions}

"""Greedy answers to train.sample_prompts."""

from trainyard.errors import Refused
from trainyard.host.hub import tokenizer_name
from trainyard_plugins.base.generation import Decoding, Request
from trainyard_plugins.data.prepare.records import BadRecord
from trainyard_plugins.data.tokenizers import load_tokenizer
from trainyard_plugins.training.trainer import Trainer


class SampleAnswers:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, plan, config = trainer, trainer.plan, trainer.plan.config
        assert plan.data is not None
        self.tokenizer = tokenizer = load_tokenizer(tokenizer_name(config), config.data.added_tokens)
        self.decoding = Decoding({*plan.data.stop_tokens, *tokenizer.closing}, 0, tokenizer.vocab)
        self.prompts = {prompt: self._tokens(prompt) for prompt in config.train.sample_prompts}
        widest = trainer.sampler.widest
        if not all(0 < len(tokens) < widest for tokens in self.prompts.values()):
            raise Refused(f"Each of train.sample_prompts must have a token, and fewer than {widest}. Change it.")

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
        sampler, most = self.trainer.sampler, self.trainer.plan.config.train.sample_tokens
        requests = [Request(tokens, [0], min(most, sampler.widest - len(tokens))) for tokens in self.prompts.values()]
        answers = []
        for prompt, (completion,) in zip(self.prompts, sampler.sample(requests, self.decoding), strict=True):
            tokens = [token for token in completion.tokens if token not in self.decoding.stops]
            answers.append({"prompt": prompt, "answer": self.tokenizer.decode(tokens)})
        return answers

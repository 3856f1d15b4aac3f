"""Holds a packed row of chats with images to what the model's own forward pass gives each chat alone."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainyard.errors import Refused, first_line
from trainyard.host.hub import tokenizer_name
from trainyard.plan import Plan
from trainyard.plan.survey import PACKED_ROUTES
from trainyard_plugins.base.batch import IGNORED, Batch, DeviceBatch
from trainyard_plugins.data.images.processor import Processor
from trainyard_plugins.data.prepare.chat.template import chosen_template
from trainyard_plugins.models.hf.networks import network_for
from trainyard_plugins.models.hf.state import mixers_in_blocks
from trainyard_plugins.models.hf.survey.probe import TOLERANCE, LogProbs, quietly
from trainyard_plugins.objectives.criterion import Criterion

TRIAL_PIXELS = 256 * 256  # many processors would make a dozen tiles of the smallest image
SIZES: tuple[list[tuple[int, int]], ...] = ([(140, 84)], [], [(64, 120), (96, 96)])  # of each chat's images
ANSWER_TOKENS = 4  # at each chat's end, which are compared


class ImageProbe:
    def __init__(
        self, build: Callable[..., Any], processor: Processor, template: str | None, device: torch.device
    ) -> None:
        from PIL import Image

        self.build, self.processor, self.device = build, processor, device
        random = np.random.RandomState(0)
        self.images = [
            [Image.fromarray(random.randint(0, 256, (4, 4, 3), np.uint8)).resize(size) for size in sizes]
            for sizes in SIZES
        ]
        self.template = template or processor.template

    def _alone(self, images: list[Any]) -> dict[str, Any]:
        question = [*[{"type": "image"}] * len(images), {"type": "text", "text": "What is it?"}]
        answer = [{"type": "text", "text": "It is a night train with coal."}]
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        tokenizer = self.processor.loaded.tokenizer
        text = tokenizer.apply_chat_template(messages, chat_template=self.template, tokenize=False)
        made = (
            self.processor([text], [images])
            if images
            else tokenizer([text], add_special_tokens=False, return_tensors="pt")
        )
        return {
            name: value.to(self.device, torch.float32 if value.is_floating_point() else None)
            for name, value in made.items()
            if isinstance(value, Tensor) and name != "labels"
        }

    def _row(self, chats: list[dict[str, Any]], images: list[list[Any]]) -> Batch:
        tokens = [chat["input_ids"][0].cpu() for chat in chats]
        labels = [torch.cat([torch.full((len(one) - ANSWER_TOKENS,), IGNORED), one[-ANSWER_TOKENS:]]) for one in tokens]
        positions = [torch.arange(len(one)) for one in tokens]
        row = {"input_ids": tokens, "labels": labels, "position_ids": positions}
        fields = self.processor.fields(list(filter(None, images)), torch.float32)[0]
        return DeviceBatch({name: torch.cat(parts)[None] for name, parts in row.items()} | fields, self.device)

    @torch.no_grad()
    def own_logits(self) -> Tensor:
        """Raises whatever the family does, if it cannot take its own processor's output."""
        self.chats, plain = list(map(self._alone, self.images)), self.build(attn_implementation="eager").eval()
        first, tokens = self.chats[0], self.chats[0]["input_ids"]
        altered = first | {"input_ids": torch.cat([tokens[:, :-1], tokens[:, -ANSWER_TOKENS, None]], dim=1)}
        *own, other = (plain(**chat, use_cache=False).logits[0, -ANSWER_TOKENS:] for chat in (*self.chats, altered))
        self.looks_ahead = (own[0] - other)[:-1].abs().max() > TOLERANCE * other.std() + 1e-5
        return torch.cat(own).float()

    @torch.no_grad()
    def problem(self, route: str, logits: Tensor) -> str | None:
        if self.looks_ahead:
            return "Beside an image each token sees later ones, so it would learn to copy them."
        self.network = network_for(route, self.build(), Criterion(LogProbs())).eval()
        try:
            row = self._row(self.chats, self.images)
            counted = row["labels"] != IGNORED
            found = self.network(row, None, 1.0).loss_sum[counted]
        except (Refused, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a family that cannot be packed may fail in any way
            return f"Its chats cannot be packed: {first_line(error)}."
        expected = logits.log_softmax(1).gather(1, row["labels"][counted][:, None])[:, 0]
        if (found - expected).abs().max() <= TOLERANCE * logits.std() + 1e-5:
            return None
        return "In a packed row it gives a chat other probabilities than alone."

    @torch.no_grad()
    def has_one_path(self) -> bool:
        """Says whether modules with weights are called in one order, whatever the images. It comes after `problem`."""
        calls: list[list[Any]] = []
        for module in self.network.modules():
            if list(module.parameters(recurse=False)):
                module.register_forward_pre_hook(lambda called, _: calls[-1].append(called))
        for count in (1, len(self.chats)):
            calls.append([])
            self.network(self._row(self.chats[:count], self.images[:count]), None, 1.0)
        mixers = {part for mixer in mixers_in_blocks(self.network.model) for part in mixer.modules()}
        first, second = ([module for module in some if module not in mixers] for some in calls)
        return first == second


def image_problem(build: Callable[..., Any], plan: Plan, route: str, device: torch.device) -> str | None:
    """Returns why a run cannot go on."""
    config = plan.config
    if route not in PACKED_ROUTES:
        return f"With these weights the model takes the {route} route, and images need a packed one."
    processor = Processor(tokenizer_name(config), TRIAL_PIXELS, config.data.added_tokens)
    with quietly(), torch.random.fork_rng(devices=[]):
        probe = ImageProbe(build, processor, chosen_template(config.data, opens_texts=False), device)
        problem = probe.problem(route, probe.own_logits())
    return problem and f"With these weights the model cannot train on images. {problem}"

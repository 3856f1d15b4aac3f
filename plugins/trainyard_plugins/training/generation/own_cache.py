"""Sampling through transformers' generation, for a family that carries a state or has an attention of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from trainyard_plugins.training.generation.wave import Wave

TRIAL_PADDING, TRIAL_ROUNDINGS = 16, 16


def generate(model: Any, wave: Wave, device: torch.device, any_goes_on: Callable[[bool], bool], most: int) -> None:
    """transformers keeps the cache, and the wave draws the tokens. All ranks run until the last one is done."""
    rows = range(len(wave.of_row))

    def draw(_tokens: Tensor, logits: Tensor) -> Tensor:
        forced = torch.full_like(logits, -torch.inf)
        forced[:, 0] = 0
        if live := list(filter(wave.goes_on, rows)):
            tokens, log_probs = wave.draw(logits[live], live)
            wave.add(live, tokens, log_probs)
            forced[live, tokens] = 1
        return forced

    def is_done(*_: Any, **__: Any) -> Tensor:
        return torch.full((len(rows),), not any_goes_on(any(map(wave.goes_on, rows))), device=device)

    prompts = [request.prompt for request in wave.of_row]
    _generate(model, prompts, device, most, logits_processor=[draw], stopping_criteria=[is_done])


def ignores_padding(model: Any, prompt: list[int], device: torch.device, dtype: torch.dtype) -> bool:
    """Says whether prompts of unlike lengths may share a wave. Some families let padding into their state."""
    seen: list[Tensor] = []

    def look(_tokens: Tensor, logits: Tensor) -> Tensor:
        seen.append(logits[0].log_softmax(0))
        return torch.zeros_like(logits)

    for other in (prompt, prompt + prompt[-1:] * TRIAL_PADDING):
        _generate(model, [prompt, other], device, 2, logits_processor=[look])
    alone, padded = torch.stack(seen).chunk(2)
    gap = (alone.exp() * (alone - padded).abs()).sum(1).max()
    return bool(gap <= max(TRIAL_ROUNDINGS * torch.finfo(dtype).eps / 4, 1e-4))


def _generate(model: Any, prompts: list[list[int]], device: torch.device, tokens: int, **options: Any) -> None:
    width = max(map(len, prompts))
    inputs = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
    # The model's own settings, such as a penalty for repeating, would change the logits.
    own, model.generation_config = model.generation_config, GenerationConfig(use_cache=True, max_new_tokens=tokens)
    model.generate(input_ids=inputs, attention_mask=mask, synced_gpus=False, **options)
    model.generation_config = own

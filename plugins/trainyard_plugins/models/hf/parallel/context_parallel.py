"""What a transformers model needs in order to run on a part of each row."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trainyard.errors import Refused
from trainyard_plugins.base.batch import DeviceBatch
from trainyard_plugins.base.collectives import gather_sequence
from trainyard_plugins.base.mesh import Axis
from trainyard_plugins.base.patching import patched
from trainyard_plugins.models.hf.attention import attention_arguments, attention_wrapped, install_attention

BALANCING = "load_balancing_loss_func"  # each family's module has its own
PROBE_TOKENS, FIRST_TOKEN = 24, 16
TOLERANCE = 1e-3  # of the spread of the logits


@contextmanager
def balanced_over_whole_rows(model: Any, real_tokens: Tensor | None, ranks: Axis) -> Iterator[None]:
    """Gives the model's own balancing loss the routers' logits of all ranks. `real_tokens` is None if it has none."""
    if real_tokens is None or ranks.size == 1:
        yield
        return

    def of_whole_rows(logits: Sequence[Tensor], experts: int, per_token: int, _own_mask: Tensor) -> Tensor:
        by_row = (layer.reshape(len(real_tokens), -1, layer.shape[-1]) for layer in logits)
        whole = tuple(gather_sequence(layer, ranks).flatten(0, 1) for layer in by_row)
        return original(whole, experts, per_token, real_tokens)

    family = sys.modules[type(model).__module__]
    original = getattr(family, BALANCING)
    with patched(family, BALANCING, of_whole_rows):
        yield


@torch.no_grad()
def splits_exactly(build: Callable[..., Any], seq_len: int, device: torch.device) -> bool:
    """Says whether a token's result depends on earlier tokens through our attention function alone.

    The second half of a document is run by itself, and only attention is shown the first half.
    """
    model = build().eval()
    half = max(1, min(seq_len, PROBE_TOKENS) // 2)
    vocab = model.config.get_text_config().vocab_size
    tokens = ((FIRST_TOKEN + 3 * torch.arange(2 * half)) % vocab)[None].to(device)
    batch = DeviceBatch({"position_ids": torch.arange(2 * half)[None]}, device)
    arguments = attention_arguments(batch, None)
    first_halves: list[list[Tensor]] = []

    def remember(attention: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
        first_halves.append([part[:, :, :half] for part in (q, k, v)])
        return attention(module, q, k, v, *rest, **options)

    def join(attention: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
        parts = [torch.cat(halves, dim=2) for halves in zip(first_halves.pop(0), (q, k, v), strict=True)]
        return attention(module, *parts, *rest, **options)[0][:, half:], None

    def run(start: int) -> Any:
        inputs = {"input_ids": tokens, "position_ids": batch["position_ids"], "attention_mask": torch.ones_like(tokens)}
        own = {name: tensor[:, start:] for name, tensor in inputs.items()}
        return model(**own, documents=arguments["documents"], use_cache=False)

    try:
        install_attention(model)
        with attention_wrapped(remember):
            whole = run(0)
        with attention_wrapped(join):
            logits = run(half).logits
    except (Refused, torch.OutOfMemoryError):  # these say nothing of the family
        raise
    except Exception:  # a family that cannot be split may fail in any way
        return False
    if getattr(whole, "aux_loss", None) is not None and not hasattr(sys.modules[type(model).__module__], BALANCING):
        return False
    return bool((logits - whole.logits[:, half:]).abs().max() <= TOLERANCE * whole.logits.std())

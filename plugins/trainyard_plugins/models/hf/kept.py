"""Measures what a family's blocks keep for backward, at the model's true widths and with no memory or arithmetic.

A miniature's narrow layers would keep other proportions. So this one is a miniature in depth alone: one block of each
kind runs, on tensors that have only shapes, and the others pass on its result.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily

from trainyard.plan.families import context_length
from trainyard.plan.survey import EAGER, PACKED_ROUTES
from trainyard_plugins.base.batch import DeviceBatch
from trainyard_plugins.base.dtypes import DTYPES
from trainyard_plugins.models.hf.anatomy import text_blocks
from trainyard_plugins.models.hf.architecture import from_config, text_settings
from trainyard_plugins.models.hf.attention import attention_arguments, install_attention

TOKENS = 64


class _LastBlockDone(Exception):
    pass


def kept_bytes(config: Any, route: str) -> dict[str, list[float]]:
    """Returns, for fp32 and bf16, the bytes of an average block for each token and for each pair of tokens.

    The result is empty for a family that must see the values of its tensors.
    """
    settings = text_settings(config)
    chunk = max(TOKENS, settings.get("chunk_size") or 0, settings.get("mamba_chunk_size") or 0)  # which is padded
    short = min(chunk, (context_length(settings) or 2 * chunk) // 2)
    found = {}
    with suppress(Exception), FakeTensorMode(allow_non_fake_inputs=True):  # such a family may fail in any way
        model = from_config(config, **({"attn_implementation": "eager"} if route == EAGER else {})).eval()
        meter = _Meter(model, route)
        for name in ("bf16", "fp32"):
            for parameter in model.parameters():
                if parameter.is_floating_point():
                    parameter.data = parameter.data.to(DTYPES[name])
            first, second = (meter.block_bytes(tokens) / tokens for tokens in (short, 2 * short))
            per_pair = max(0.0, (second - first) / short)
            found[name] = [second - per_pair * 2 * short, per_pair]
    return found


class _Meter:
    def __init__(self, model: Any, route: str) -> None:
        self.model, self.is_packed, self.blocks = model, route in PACKED_ROUTES, text_blocks(model)
        if self.is_packed:
            install_attention(model)
        for block in self.blocks:
            block.forward = partial(self._run_once, block, _kind(block), block.forward)
        self.by_kind: dict[Hashable, tuple[int, Any]] = {}  # the bytes, and the result
        self.seen: dict[int, Any] = {}  # storages, which stay alive so that no other takes their place
        self.total = 0

    def block_bytes(self, tokens: int) -> float:
        self.by_kind, self.total = {}, 0
        self.seen = dict(map(_storage, (*self.model.parameters(), *self.model.buffers())))
        inputs = {"input_ids": torch.zeros(1, tokens, dtype=torch.long), "use_cache": False}
        if self.is_packed:
            with unset_fake_temporarily():
                positions = DeviceBatch({"position_ids": torch.arange(tokens)[None]}, torch.device("cpu"))
                inputs |= {**positions, **attention_arguments(positions, None)}
        with suppress(_LastBlockDone), torch.enable_grad():
            self.model(**inputs)
        return self.total / len(self.blocks)

    def _run_once(self, block: nn.Module, kind: Hashable, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kind not in self.by_kind:
            sizes = []

            def note(tensor: Tensor) -> None:
                key, storage = _storage(tensor)
                if key not in self.seen:
                    self.seen[key] = storage
                    sizes.append(storage.nbytes())

            # What all blocks share, such as rotary angles and masks, is kept once and not by each.
            shared = [part for part in torch.utils._pytree.tree_leaves((args[1:], kwargs)) if isinstance(part, Tensor)]
            self.seen |= dict(_storage(part) for part in shared if not part.requires_grad)
            with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
                result = forward(*args, **kwargs)
            self.by_kind[kind] = sum(sizes), result
        size, result = self.by_kind[kind]
        self.total += size
        if block is self.blocks[-1]:
            raise _LastBlockDone
        return torch.utils._pytree.tree_map_only(Tensor, Tensor.clone, result)


def _storage(tensor: Tensor) -> tuple[int, Any]:
    storage = tensor.untyped_storage()
    return storage._cdata, storage


def _kind(block: nn.Module) -> Hashable:
    modules = tuple((type(module), getattr(module, "layer_type", None)) for module in block.modules())
    return modules, tuple(parameter.shape for parameter in block.parameters())

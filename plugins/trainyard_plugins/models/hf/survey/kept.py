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
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trainyard.plan.families import context_length
from trainyard.plan.survey import EAGER, PACKED_ROUTES
from trainyard_plugins.base.dtypes import DTYPES
from trainyard_plugins.models.attention import Documents
from trainyard_plugins.models.hf.anatomy import text_blocks
from trainyard_plugins.models.hf.architecture import from_config, text_settings
from trainyard_plugins.models.hf.attention import install_attention
from trainyard_plugins.models.hf.networks import fuse_gelu
from trainyard_plugins.models.hf.swaps import swap_in

TOKENS = 64


class _LastBlockDone(Exception):
    pass


def kept_bytes(config: Any, route: str) -> dict[str, list[float]]:
    """Returns, for bf16 and fp32, the bytes of an average block for each token and for each pair of tokens.

    The result is empty for a family that must see the values of its tensors.
    """
    for kind_of in (_kind, id):  # where blocks hand each other more than their result, every one must run
        with suppress(Exception):  # such a family may fail in any way
            with torch.device("meta"):
                model = from_config(config, **({"attn_implementation": "eager"} if route == EAGER else {})).eval()
            swap_in(model.modules())
            with FakeTensorMode(allow_non_fake_inputs=True), _GroupedProducts():
                return _measure(_Meter(model, route, kind_of), text_settings(config))
    return {}


def _measure(meter: "_Meter", settings: dict[str, Any]) -> dict[str, list[float]]:
    chunk = max(TOKENS, settings.get("chunk_size") or 0, settings.get("mamba_chunk_size") or 0)  # fewer are padded
    short = min(chunk, (context_length(settings) or 2 * chunk) // 2)
    found = {}
    for name in ("bf16", "fp32"):
        give_shapes_alone(meter.model, DTYPES[name])
        first, second = (meter.block_bytes(tokens) / tokens for tokens in (short, 2 * short))
        per_pair = max(0.0, (second - first) / short)
        found[name] = [max(0.0, second - per_pair * 2 * short), per_pair]
    return found if any(found["fp32"]) else {}  # or its blocks were not found


def give_shapes_alone(model: nn.Module, dtype: torch.dtype) -> None:
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            empty = torch.empty(tensor.shape, dtype=dtype if tensor.is_floating_point() else tensor.dtype)
            setattr(
                module, name, nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
            )


class _GroupedProducts(TorchDispatchMode):
    """torch gives the shape of the experts' product in bf16 only."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._grouped_mm.default and args[0].ndim == 2:
            return args[0].new_empty(len(args[0]), args[1].shape[-1])
        return op(*args, **(kwargs or {}))


class _Meter:
    def __init__(self, model: Any, route: str, kind_of: Callable[[nn.Module], Hashable]) -> None:
        self.model, self.is_packed, self.blocks = model, route in PACKED_ROUTES, text_blocks(model)
        if self.is_packed:
            install_attention(model)
            fuse_gelu(model)
        for block in self.blocks:
            block.forward = partial(self._run_once, block is self.blocks[-1], kind_of(block), block.forward)
        self.by_kind: dict[Hashable, tuple[int, Any]] = {}  # the bytes, and the result
        self.seen: dict[int, Any] = {}  # storages, which stay alive so that no other takes their place
        self.total = 0

    def block_bytes(self, tokens: int) -> float:
        self.by_kind, self.total = {}, 0
        self.seen = dict(map(storage_of, (*self.model.parameters(), *self.model.buffers())))
        inputs = {"input_ids": torch.zeros(1, tokens, dtype=torch.long), "use_cache": False}
        if self.is_packed:
            bounds = torch.zeros(tokens + 1, dtype=torch.int32)
            inputs |= {"position_ids": torch.arange(tokens)[None], "documents": Documents(bounds, bounds)}
            inputs["attention_mask"] = torch.ones(1, tokens, dtype=torch.bool)
        with suppress(_LastBlockDone), torch.enable_grad():
            self.model(**inputs)
        return self.total / len(self.blocks)

    def _run_once(self, is_last: bool, kind: Hashable, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kind not in self.by_kind:
            sizes = []

            def note(tensor: Tensor) -> None:
                key, storage = storage_of(tensor)
                if key not in self.seen:
                    self.seen[key] = storage
                    sizes.append(storage.nbytes())

            # What all blocks are given, such as rotary angles and masks, exists once and not for each.
            given = [part for part in tree_leaves((args, kwargs)) if isinstance(part, Tensor)]
            self.seen |= dict(storage_of(part) for part in given if not part.requires_grad)
            with torch.autograd.graph.saved_tensors_hooks(note, torch.as_tensor):
                result = forward(*args, **kwargs)
            self.by_kind[kind] = sum(sizes), result
        size, result = self.by_kind[kind]
        self.total += size
        if is_last:
            raise _LastBlockDone
        return tree_map_only(Tensor, Tensor.clone, result)


def storage_of(tensor: Tensor) -> tuple[int, Any]:
    storage = tensor.untyped_storage()
    return storage._cdata, storage


def _kind(block: nn.Module) -> Any:
    modules = tuple((type(module), getattr(module, "layer_type", None)) for module in block.modules())
    return modules, tuple(parameter.shape for parameter in block.parameters())

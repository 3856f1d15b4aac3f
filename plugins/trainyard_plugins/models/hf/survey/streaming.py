"""Runs a model whose weights are read as each operation needs them, so that only one exists at a time."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from trainyard_plugins.base.boxes import Box, TensorSource


class _Unread(Tensor):
    read: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda weight: weight.read(), (args, kwargs or {}))
        return func(*args, **kwargs)


def stream_weights(model: nn.Module, source: TensorSource, device: torch.device) -> None:
    """Changes a skeleton in place. It can then run forward, without gradients."""

    @lru_cache(maxsize=1)  # a loop over stacked experts asks for one tensor again and again
    def read(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return source.read(name, Box.whole(shape)).to(device, dtype, copy=True)

    unread: dict[Tensor, Any] = {}
    for name, parameter in model.named_parameters():
        if parameter.ndim < 2:  # a mixer's kernels take these by their address
            unread[parameter] = read(name, tuple(parameter.shape), parameter.dtype)
            continue
        weight = Tensor._make_wrapper_subclass(_Unread, parameter.shape, dtype=parameter.dtype, device=device)
        weight.read = partial(read, name, tuple(parameter.shape), parameter.dtype)
        unread[parameter] = weight
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module._parameters[name] = unread[parameter]
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            module._buffers[name] = buffer.to(device)

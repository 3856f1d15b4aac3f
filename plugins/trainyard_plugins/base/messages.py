"""What ranks send each other besides tensors. It arrives over a port, so it is plain data and is never unpickled."""

from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from trainyard.errors import Refused

_TUPLE, _PATH, _ARRAY, _TENSOR = range(4)


def encode(value: Any) -> bytes:
    return msgpack.packb(value, default=_extension, strict_types=True, unicode_errors="surrogateescape")


def decode(message: bytes) -> Any:
    return msgpack.unpackb(message, ext_hook=_restored, strict_map_key=False, unicode_errors="surrogateescape")


def _extension(value: Any) -> Any:
    if type(value) in (tuple, torch.Size):
        return msgpack.ExtType(_TUPLE, encode(list(value)))
    if isinstance(value, Path):
        return msgpack.ExtType(_PATH, encode(str(value)))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return msgpack.ExtType(_ARRAY, safetensors.numpy.save({"": value.copy(order="C")}))
    if isinstance(value, Tensor):
        on_host = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return msgpack.ExtType(_TENSOR, safetensors.torch.save({"": on_host}))
    raise Refused(
        f"A {type(value).__name__} cannot be sent to another rank. "
        "Use tensors, arrays, numbers and text, in plain lists, tuples and dicts."
    )


def _restored(kind: int, content: bytes) -> Any:
    if kind == _TUPLE:
        return tuple(decode(content))
    if kind == _PATH:
        return Path(decode(content))
    return (safetensors.numpy if kind == _ARRAY else safetensors.torch).load(content)[""]

"""Writes tensors to safetensors files as they come, holding one file's worth at a time."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from trainyard.errors import Refused
from trainyard.host.weight_files import INDEX_SUFFIX, SAFETENSORS
from trainyard.storage import share_like_its_folder
from trainyard_plugins.base.dtypes import DTYPES


class Converter:
    """Gives tensors the format and the memory of their own that a file needs, and counts their elements."""

    def __init__(self, dtype: str, exceptions: Mapping[str, str] | None = None) -> None:
        self.dtype, self.exceptions, self.elements = dtype, exceptions or {}, 0

    def __call__(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            dtype = DTYPES[self.exceptions.get(name, self.dtype)] if tensor.is_floating_point() else tensor.dtype
            converted = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
            if dtype == torch.float16 and (converted.isinf() & tensor.isfinite()).any():
                raise Refused(f"{name} holds values that are too large for fp16. Use --dtype bf16.")
            self.elements += tensor.numel()
            yield name, converted


def write_file(path: Path, tensors: dict[str, Tensor]) -> None:
    save_file(tensors, path, {"format": "pt"})
    share_like_its_folder(path)


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    held_bytes = total_bytes = 0

    def flush() -> None:
        write_file(folder / str(len(shards)), held)
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and held_bytes + tensor.nbytes > shard_bytes:
            flush()
            held_bytes = 0
        held[name] = tensor
        held_bytes, total_bytes = held_bytes + tensor.nbytes, total_bytes + tensor.nbytes
    flush()

    count = len(shards)  # which the files' names hold
    files = [f"model-{n + 1:05d}-of-{count:05d}.safetensors" for n in range(count)] if count > 1 else [SAFETENSORS]
    for number, file in enumerate(files):
        (folder / str(number)).rename(folder / file)
    if count > 1:
        weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / (SAFETENSORS + INDEX_SUFFIX)).write_text(json.dumps(index, indent=2) + "\n")

"""Pretrained weights, read a box at a time from their files."""

import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from trainyard.config.yaml_file import read_text
from trainyard.errors import Refused
from trainyard.host.downloads import download_model
from trainyard.host.hub import hub_cache
from trainyard.host.weight_files import no_weights, weights_in
from trainyard_plugins.base.boxes import Box
from trainyard_plugins.models.weights.dequantized import quantized_tensors

Shapes = Mapping[str, tuple[int, ...]]
Stack = Sequence[Sequence[str]]  # for each expert, the keys of the matrices that lie one below the other


def _folder(path: str, with_weights: bool) -> Path:
    """Ranks find a hub model in the cache, where the launcher has put it. An export may have to download it."""
    folder = Path(path).expanduser()
    return folder if folder.is_dir() else download_model(path, hub_cache(os.environ), with_weights)


def model_file(path: str, name: str) -> Path | None:
    """Returns a file that lies beside the weights, or None if the model has no such file."""
    file = _folder(path, with_weights=False) / name
    return file if file.is_file() else None


def weight_files(path: str) -> list[Path]:
    files = weights_in(_folder(path, with_weights=True))
    if not files:
        raise no_weights(path)
    if missing := [file.name for file in files if not file.is_file()]:
        raise Refused(f"model.path lacks {missing[0]}, which its index names. Download the model again.")
    return files


def _quantization(path: str) -> Any:
    config = model_file(path, "config.json")
    return json.loads(read_text(config)).get("quantization_config") if config else None


def _is_lfs_pointer(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(64).startswith(b"version https://git-lfs")
    return False


class WeightFiles:
    """A file is opened for each read: pages that stay mapped would count as the rank's memory."""

    def __init__(self, path: str) -> None:
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._unmappable: dict[Path, dict[str, Tensor]] = {}
        for file in weight_files(path):
            try:
                shapes = self._shapes_in(file)
            except (SafetensorError, OSError, RuntimeError, UnpicklingError, EOFError) as error:
                if _is_lfs_pointer(file):
                    raise Refused(
                        f"{file} is a Git LFS pointer, and not the weights. Run `git lfs pull` there."
                    ) from error
                cause = str(error).partition("\n")[0][:200]
                raise Refused(f"{file} cannot be read ({cause}). Download the model again.") from error
            self.shapes |= shapes
            self.files |= dict.fromkeys(shapes, file)
        self._stored_shapes, self._quantized_as = dict(self.shapes), _quantization(path)
        self._quantized = dict(quantized_tensors(self._stored_shapes, self._stored_whole, self._quantized_as))
        for name, tensor in self._quantized.items():
            for key in tensor.keys:
                self.shapes.pop(key, None)
            self.shapes[name] = tensor.shape
        self._restored = lru_cache(maxsize=1)(lambda name: self._quantized[name].restore())

    def _shapes_in(self, file: Path) -> dict[str, tuple[int, ...]]:
        if file.suffix != ".safetensors":
            return {key: tuple(tensor.shape) for key, tensor in self._unpickled(file).items()}
        with safe_open(file, "pt") as reader:
            return {key: tuple(reader.get_slice(key).get_shape()) for key in reader.offset_keys()}

    def _unpickled(self, file: Path) -> dict[str, Tensor]:
        if zipfile.is_zipfile(file):
            return torch.load(file, "cpu", weights_only=True, mmap=True)
        if file not in self._unmappable:  # the format of torch before 1.6
            self._unmappable[file] = torch.load(file, "cpu", weights_only=True)
        return self._unmappable[file]

    def read(self, name: str, box: Box) -> Tensor:
        if name in self._quantized:
            return self._restored(name)[box.slices()]
        values = self._stored(name, box)
        if self._quantized_as and values.is_floating_point() and values.element_size() == 1:
            raise Refused(f"{name} of model.path is in 8 bits, and its scales were not found. Name the original model.")
        return values

    def dtypes(self) -> dict[str, torch.dtype]:
        """Returns the format of each tensor that is not quantised."""
        plain = {name: shape for name, shape in self.shapes.items() if name not in self._quantized}
        corners = {name: Box((0,) * len(shape), tuple(min(size, 1) for size in shape)) for name, shape in plain.items()}
        return {name: self._stored(name, corner).dtype for name, corner in corners.items()}

    def _stored_whole(self, name: str) -> Tensor:
        return self._stored(name, Box.whole(self._stored_shapes[name]))

    def _stored(self, name: str, box: Box) -> Tensor:
        if (file := self.files[name]).suffix != ".safetensors":
            return self._unpickled(file)[name][box.slices()]
        with safe_open(file, "pt") as reader:
            return reader.get_slice(name)[box.slices()] if box.shape else reader.get_tensor(name)

    def read_whole(self, name: str) -> Tensor:
        return self.read(name, Box.whole(self.shapes[name]))

    def hold_the_same(self, one: str, other: str) -> bool:
        return torch.equal(self.read_whole(one), self.read_whole(other))


class PretrainedWeights:
    """The files' tensors under the model's names. Files keep experts apart, and the model has them stacked."""

    def __init__(self, files: WeightFiles, keys: Mapping[str, str | Stack]) -> None:
        self.files, self.keys = files, keys

    def shape(self, name: str) -> tuple[int, ...] | None:
        key, stored = self.keys.get(name, ()), self.files.shapes
        if isinstance(key, str):
            return stored.get(key)
        shapes = {stored.get(matrix) for expert in key for matrix in expert}
        each = shapes.pop() if len(shapes) == 1 else None
        if not each:
            return None
        return (len(key), len(key[0]) * each[0], *each[1:])

    def require(self, shapes: Shapes) -> None:
        for name, shape in shapes.items():
            if (stored := self.shape(name)) != shape:
                found = "lack it" if stored is None else f"have it as {list(stored)}"
                raise Refused(
                    f"The config.json of model.path calls for {name} of shape {list(shape)}, and its weights {found}. "
                    "Name a whole causal language model."
                )

    def read(self, name: str, box: Box) -> Tensor:
        key = self.keys[name]
        if isinstance(key, str):
            return self.files.read(key, box)
        wanted = Box(box.offset[1:], box.shape[1:])
        return torch.stack([self._read_expert(matrices, wanted) for matrices in key[box.slices()[0]]])

    def _read_expert(self, matrices: Sequence[str], wanted: Box) -> Tensor:
        parts = []
        for index, key in enumerate(matrices):
            shape = self.files.shapes[key]
            moved = Box((wanted.offset[0] - index * shape[0], *wanted.offset[1:]), wanted.shape)
            if common := moved.intersect(Box.whole(shape)):
                parts.append(self.files.read(key, common))
        return torch.cat(parts)

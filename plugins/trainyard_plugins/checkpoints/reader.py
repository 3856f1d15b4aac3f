"""Reads any box of any tensor of a checkpoint. Nothing in one is pickled."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from trainyard.errors import Refused
from trainyard.runs.checkpoints import read_manifest, store_of, verify_files
from trainyard_plugins.base.boxes import Box
from trainyard_plugins.checkpoints.stored_file import StoredFile

BUFFER = "buffer"


def stored_key(kind: str, name: str, box: Box) -> str:
    return f"{kind}/{name}@{','.join(map(str, box.offset))}"


class Checkpoint:
    """The manifest has `progress`, the whole `shapes` by name, and for each file its checksum and its boxes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        manifest = read_manifest(path)
        self.progress: dict[str, Any] = manifest["progress"]
        self.shapes = {name: tuple(shape) for name, shape in manifest["shapes"].items()}
        self.files: dict[str, Any] = manifest["files"]
        self.store, self._stored_files = store_of(path), dict[str, StoredFile]()
        self.boxes: dict[str, list[tuple[str, Box]]] = defaultdict(list)
        for file, entry in self.files.items():
            for name, offset, shape in entry["boxes"]:
                self.boxes[name].append((file, Box(tuple(offset), tuple(shape))))

    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Checks every `parts`-th file, so that ranks share the reading."""
        verify_files(self.path, {file: self.files[file] for file in sorted(self.files)[part::parts]})

    def read(self, kind: str, name: str, box: Box) -> Tensor:
        result, found = torch.empty(0), 0
        for file, stored in self.boxes[name]:
            common = stored.intersect(box)
            if common is None:
                continue
            values = self._read_part(file, stored_key(kind, name, stored), stored, common)
            if common == box:
                return values
            result = result if found else values.new_empty(box.shape)
            result[common.slices(box)] = values
            found += common.size
        if found != box.size:
            raise Refused(f"{self.path} does not hold all of {name}: it was saved from another model.")
        return result

    def _read_part(self, file: str, key: str, stored: Box, wanted: Box) -> Tensor:
        if self.store:
            if file not in self._stored_files:
                self._stored_files[file] = StoredFile(self.store, file, self.files[file])
            return self._stored_files[file].read(key, stored, wanted)
        with safe_open(self.path / file, "pt") as reader:
            return reader.get_slice(key)[wanted.slices(stored)] if wanted.shape else reader.get_tensor(key)

    def read_whole(self, kind: str, name: str) -> Tensor:
        return self.read(kind, name, Box.whole(self.shapes[name]))


@dataclass(frozen=True)
class CheckpointSource:
    """One kind of a checkpoint's tensors."""

    checkpoint: Checkpoint
    kind: str

    def read(self, name: str, box: Box) -> Tensor:
        return self.checkpoint.read(self.kind, name, box)

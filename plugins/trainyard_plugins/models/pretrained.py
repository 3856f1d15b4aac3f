"""Pretrained weights, read a box at a time from their safetensors files."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from trainyard.errors import Refused
from trainyard_plugins.boxes import Box

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


def locate(path: str) -> str:
    """A folder with ~ expanded, or a hub name as it is."""
    return str(Path(path).expanduser()) if path.startswith("~") else path


def fetch(path: str, name: str) -> Path | None:
    """One file of a model, from its folder, the cache or the hub. None if the model has no such file."""
    if (folder := Path(locate(path))).is_dir():
        return folder / name if (folder / name).is_file() else None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(path, name)
    if cached is not None:  # its path, or a record of its absence
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(hf_hub_download(path, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        raise Refused(f"{name} of model.path could not be downloaded: {error}") from error


def weight_files(path: str) -> list[Path]:
    if single := fetch(path, SINGLE):
        return [single]
    index = fetch(path, INDEX)
    names = sorted(set(json.loads(index.read_text())["weight_map"].values())) if index else []
    files = {name: fetch(path, name) for name in names}
    if missing := [name for name, file in files.items() if file is None]:
        raise Refused(f"model.path lacks {missing[0]}, which its index names. Download the model again.")
    return [file for file in files.values() if file]


def _open(file: Path) -> Any:
    try:
        return safe_open(file, "pt")
    except (SafetensorError, OSError) as error:
        raise Refused(f"{file} is damaged ({error}). Download the model again.") from error


class PretrainedWeights:
    def __init__(self, files: Iterable[Path], prefix: str) -> None:
        """Some files leave out the `prefix` that the base model's names have in the whole model."""
        self.stored: dict[str, tuple[Path, str, tuple[int, ...]]] = {}
        for file in files:
            with _open(file) as reader:
                for key in reader.keys():  # noqa: SIM118 - not a dict
                    entry = (file, key, tuple(reader.get_slice(key).get_shape()))
                    self.stored[key] = entry
                    self.stored.setdefault(f"{prefix}.{key}", entry)

    def lacks(self, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
        return [name for name, shape in shapes.items() if name not in self.stored or self.stored[name][2] != shape]

    def read(self, name: str, box: Box) -> Tensor:
        file, key, _ = self.stored[name]
        with _open(file) as reader:  # opened each time: pages that stay mapped count as the rank's memory
            return reader.get_slice(key)[box.slices()] if box.shape else reader.get_tensor(key)

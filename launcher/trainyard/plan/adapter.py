"""The folder of a PEFT adapter, and where a run's tensors are in it."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from trainyard.config.yaml_file import read_text
from trainyard.errors import Refused

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."


@dataclass(frozen=True, kw_only=True)
class PeftAdapter:
    problem: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    shapes: dict[str, list[int]] = field(default_factory=dict)  # by key, without PREFIX
    whole: dict[str, str] = field(default_factory=dict)  # a digest of each tensor that is no adapter's matrix


def gather_adapter(name: str) -> PeftAdapter:
    try:
        folder = Path(name).expanduser()
        for file in (CONFIG, WEIGHTS):
            if not (folder / file).is_file():
                return PeftAdapter(
                    problem=f"There is no {folder / file}. Name a folder that PEFT's save_pretrained or `trainyard "
                    "export --adapter` wrote. `hf download NAME --local-dir FOLDER` fetches one from the hub."
                )
        config = dict(json.loads(read_text(folder / CONFIG)))
        with safe_open(folder / WEIGHTS, "np") as weights:
            shapes = {key.removeprefix(PREFIX): weights.get_slice(key).get_shape() for key in weights.offset_keys()}
        whole = {key: _digest(folder / WEIGHTS, key) for key in shapes if ".lora_" not in key}
    except (OSError, RuntimeError, ValueError, TypeError, SafetensorError, Refused) as error:
        return PeftAdapter(
            problem=f"The adapter in {name} cannot be read: {str(error)[:200]}. Copy or download it again."
        )
    return PeftAdapter(config=config, shapes=shapes, whole=whole)


def _within_text_side(name: str) -> str:
    """A model with towers holds its text side under a longer name than the class that trains."""
    return re.sub(r"^(model\.|language_model\.)+", "", name)


def adapter_keys(keys: Collection[str], names: Collection[str], aliases: Mapping[str, str]) -> dict[str, str]:
    """Maps each key to the name of the run's tensor that it holds. A key that holds none is left out."""
    ours = {_within_text_side(name): aliases.get(name, name) for name in (*names, *aliases)}
    return {key: ours[_within_text_side(key)] for key in keys if ours.get(_within_text_side(key)) in names}


def untied_in(adapter: PeftAdapter, aliases: Mapping[str, str]) -> tuple[str, str] | None:
    """Returns two parameters that the model ties, and that have different values under the adapter."""
    keys = {_within_text_side(key): digest for key, digest in adapter.whole.items()}
    for tied in aliases.items():
        held = [keys[name] for name in map(_within_text_side, tied) if name in keys]
        if len(held) == 1 and not adapter.config.get("ensure_weight_tying"):  # PEFT leaves the other as it was
            return tied
        if len(set(held)) > 1:
            return tied
    return None


def _digest(file: Path, key: str) -> str:
    """The library gives a tensor in bf16 only to torch."""
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start, end = (header.get(PREFIX + key) or header[key])["data_offsets"]
        stream.seek(start, 1)
        return hashlib.sha256(stream.read(end - start)).hexdigest()


def adapter_mismatch(
    adapter: PeftAdapter, shapes: Mapping[str, Sequence[int]], aliases: Mapping[str, str]
) -> str | None:
    """Says how the adapter's tensors differ from those that a run trains."""
    names = adapter_keys(adapter.shapes, shapes, aliases)
    for key, shape in adapter.shapes.items():
        if key not in names:
            return f"this run does not train its {key}"
        if shape != list(shapes[names[key]]):
            return f"{key} is {shape} there, and {list(shapes[names[key]])} here"
    return next((f"it has no {name}" for name in sorted(shapes.keys() - names.values())), None)

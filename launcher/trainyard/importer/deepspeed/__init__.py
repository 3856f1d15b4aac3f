"""Turns a DeepSpeed JSON into a config of ours, and accounts for every key of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainyard.importer.deepspeed import layout, leftovers, optimization, precision
from trainyard.importer.deepspeed.reader import read_deepspeed_json
from trainyard.importer.deepspeed.translation import Translation, is_auto


def import_deepspeed(path: Path, for_auto: Mapping[str, Any] | None = None) -> Translation:
    """Raises Refused for a file that cannot be read, or that contradicts itself."""
    source = read_deepspeed_json(path)
    known = {name: value for name, value in (for_auto or {}).items() if is_auto(source.get(name))}
    translation = Translation(path, source | known)
    for topic in (precision, layout, optimization, leftovers):
        topic.translate(translation)
    return translation

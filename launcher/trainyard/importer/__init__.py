"""Turns a DeepSpeed JSON into a config of ours, and accounts for every key of it."""

from pathlib import Path

from trainyard.importer import layout, leftovers, optimization, precision
from trainyard.importer.reader import read_deepspeed_json
from trainyard.importer.translation import Translation


def import_deepspeed(path: Path) -> Translation:
    """Raises Refused for a file that cannot be read, or that contradicts itself."""
    translation = Translation(path, read_deepspeed_json(path))
    for topic in (precision, layout, optimization, leftovers):
        topic.translate(translation)
    return translation

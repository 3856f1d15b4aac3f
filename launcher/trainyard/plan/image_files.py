"""The images that prepared rows name by path. They stay where they are, so each launch looks whether they still are."""

import json
from pathlib import Path

from trainyard.plan.data import SUMMARY, DataFacts

IMAGE_FILES = "images.jsonl"  # in a cache folder: the stamp of each


def stamp(path: str) -> list[object]:
    try:
        stat = Path(path).stat()
    except OSError:
        return []
    return [path, stat.st_size, stat.st_mtime_ns]


def forget_if_images_changed(found: DataFacts) -> bool:
    """The data is then prepared anew, which names the record of an image that is gone."""
    assert found.prepared and found.lengths_file
    folder = Path(found.prepared.folder)
    with (folder / IMAGE_FILES).open() as lines:
        if all(stamp(was[0]) == was for was in map(json.loads, lines)):
            return False
    for file in (folder / SUMMARY, found.lengths_file):
        file.unlink(missing_ok=True)
    return True

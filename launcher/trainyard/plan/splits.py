"""Which split a file belongs to, by the words in its name that the `datasets` library goes by."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

TRAIN = "train"
_SPLITS = {
    "train": TRAIN, "training": TRAIN,
    "validation": "validation", "valid": "validation", "val": "validation", "dev": "validation",
    "test": "test", "testing": "test", "eval": "test", "evaluation": "test",
}  # fmt: skip
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")


def named_splits(files: Sequence[Path]) -> dict[Path, str]:
    """Leaves out a file whose name says nothing. Of its folders, only those that tell the files apart count."""
    root = Path(os.path.commonpath([file.parent for file in files])) if files else Path()
    found = {}
    for file in files:
        for part in file.relative_to(root).parts:
            if splits := [_SPLITS[word] for word in re.split(r"[-._ \d]", part.lower()) if word in _SPLITS]:
                found[file] = splits[0]
                break
    return found


def files_by_split(files: Sequence[Path]) -> dict[str, list[Path]]:
    """Shards such as train_sft-00000-of-00002 spell out their split. A file of no split is for training."""
    named, splits = named_splits(files), dict[str, list[Path]]()
    for file in files:
        shard = _SHARD.match(file.name) if file.parent.name == "data" else None
        splits.setdefault(shard[1] if shard else named.get(file, TRAIN), []).append(file)
    return splits


def declares_files(folder: Path) -> bool:
    """Says whether a data set's card lists the files of its subsets and splits."""
    card = folder / "README.md"
    return card.is_file() and bool(re.search(rb"^configs:", card.read_bytes(), re.MULTILINE))

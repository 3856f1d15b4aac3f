"""Finds the files that data.path names, and tells their formats by their names."""

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trainyard.errors import Refused
from trainyard.plan.splits import TRAIN, named_splits
from trainyard.plan.token_files import index_path

COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_FORMATS = {
    ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv",
    ".parquet": "parquet", ".pq": "parquet", ".npy": "npy", ".bin": "bin", ".arrow": "arrow",
}  # fmt: skip
_SAVED_BY_EDITORS = ("json", "jsonl", "csv", "tsv")  # which may add .txt to the name
_ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")
_LEFT_BY_SYSTEMS = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")
_MOST_LOOKED_AT = 20
_AN_IMAGE = re.compile(rb'(?<!\\)"(images?"\s*:\s*\[?\s*"[^"]|type"\s*:\s*"image(_url)?")')
_IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_CORPUS_ENDINGS = (".txt", ".raw", ".tokens")
_TELLING_FIELDS = {
    "preference": b"rejected",
    "chat": b"messages|conversations|instruction|completion",
    "tokens": b"input_ids",
    "text": b"text",
}


class Listing(NamedTuple):
    files: tuple[Path, ...]
    left_out: tuple[Path, ...]  # in a folder, and of no format that this kind of data reads
    other_splits: tuple[Path, ...] = ()  # by their names, for validation or a test


def file_format(path: Path) -> str:
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSED else path
    inner = _FORMATS.get(name.with_suffix("").suffix.lower()) if name.suffix.lower() == ".txt" else None
    return inner if inner and inner in _SAVED_BY_EDITORS else _FORMATS.get(name.suffix.lower(), "text")


def list_files(
    entries: Sequence[str], kind: str, cache: Path, held_out: Sequence[Path] = (), by_splits: bool = False
) -> Listing:
    """Lists the data's files. Held-out files are left out, so that they may lie beside the training data."""
    excluded, files, left_out = {file.resolve() for file in held_out}, list[Path](), list[Path]()
    of_others = list[Path]()
    for entry in entries:
        listings = [_files_in(path, kind, cache) for path in _matches(entry, cache)]
        found = _without_indices([file for listing in listings for file in listing.files])
        left_out += [file for listing in listings for file in listing.left_out if file.resolve() not in excluded]
        for file in found:
            try_reading(file)
        if not found:
            raise Refused(f"{entry} is empty: it holds no file that data={kind} reads. Name a file or folder of data.")
        if by_splits and (apart := other_splits(found)):
            found = [file for file in found if file not in apart]
            of_others += [file for file in apart if file.resolve() not in excluded]
        if excluded:
            found = [file for file in found if file.resolve() not in excluded]
        if not found:
            raise Refused(f"All of {entry} is held out by data.eval_path. Use data.eval_fraction to split one file.")
        if not any(file.stat().st_size for file in found):
            raise Refused(f"{entry} is empty. Name a file or folder that holds data.")
        files += found
    taken = dict.fromkeys(files)
    passed_over = (tuple(file for file in dict.fromkeys(some) if file not in taken) for some in (left_out, of_others))
    return Listing(tuple(taken), *passed_over)


def other_splits(files: Sequence[Path]) -> dict[Path, str]:
    """Among plain texts, as in a folder of code, a name says less. If all files are such, they are what was meant."""
    named = named_splits([file for file in files if file_format(file) != "text" or file.suffix in _CORPUS_ENDINGS])
    others = {file: split for file, split in named.items() if split != TRAIN}
    if TRAIN not in named.values():
        others = {file: split for file, split in others.items() if file_format(file) != "text"}
    return others if len(others) < len(files) else {}


def _without_indices(files: Sequence[Path]) -> list[Path]:
    indices = {index_path(file) for file in files if file_format(file) == "bin"}
    return [file for file in files if file not in indices]


def _is_ours(folder: Path, cache: Path) -> bool:
    """Says whether it is the cache, a run's folder or a sweep's. What those hold is never data."""
    is_run = (folder / "plan.json").is_file() and (folder / "logs").is_dir()
    return folder == cache or is_run or ((folder / "sweep.json").is_file() and (folder / "points").is_dir())


def _matches(entry: str, cache: Path) -> list[Path]:
    path = Path(entry).expanduser()
    tokens = Path(f"{str(path).removesuffix('.idx')}.bin")
    if (path.suffix == ".idx" or not path.exists()) and tokens.is_file():  # Megatron names its two files by their stem
        return [tokens.absolute()]
    if not glob.has_magic(entry) or path.exists():
        return [path.absolute()]
    start = next(parent for parent in path.parents if not glob.has_magic(str(parent))).absolute()
    found = [Path(match).absolute() for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
    below = {folder for match in found for folder in (match, *match.parents) if start in folder.parents}
    ours = {folder for folder in below if folder.is_dir() and _is_ours(folder, cache)}
    matches = [match for match in found if ours.isdisjoint((match, *match.parents))]
    if not matches:
        raise Refused(f"No file matches {entry}. Check the pattern; ** reaches into folders.")
    return matches


def walk(root: Path, cache: Path) -> Iterator[Path]:
    """Follows links to folders. A folder that is reached twice is read once, under its own name if that is inside."""
    inside, seen = root.resolve(), set[Path]()

    def fail(error: OSError) -> None:
        raise error

    for name, folders, files in os.walk(root, onerror=fail, followlinks=True):
        seen.add(Path(name).resolve())
        wanted = []
        for folder in sorted(Path(name, folder) for folder in folders if _is_visible(folder)):
            target = folder.resolve()
            leads_back = folder.is_symlink() and (target.is_relative_to(inside) or inside.is_relative_to(target))
            if not (leads_back or target in seen or _is_ours(folder, cache)):
                seen.add(target)
                wanted.append(folder.name)
        folders[:] = wanted
        yield from (Path(name, file) for file in files if _is_visible(file))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _LEFT_BY_SYSTEMS


def _files_in(path: Path, kind: str, cache: Path) -> Listing:
    if not path.is_dir():
        return Listing((path,), ())
    if (path / "dataset_dict.json").is_file():
        splits = ", ".join(sorted(entry.name for entry in path.iterdir() if entry.is_dir()))
        raise Refused(f"{path} holds the splits {splits}. Name one's folder, or name this one in data.dataset.")
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return Listing(tuple(sorted(path.glob("data-*.arrow"))), ())  # save_to_disk wrote it. Others are caches
    files = _without_indices(sorted(walk(path, cache)))
    if kind in ("chat", "preference"):  # whose records name their images
        files = [file for file in files if file.suffix.lower() not in _IMAGE_ENDINGS]
    if kind == "text" and all(file_format(file) == "text" for file in files):
        return Listing(tuple(files), ())
    files = [file for file in files if file.stem.lower() not in _ABOUT_THE_DATA]
    left_out = () if kind == "text" else tuple(file for file in files if file_format(file) == "text")
    unread = set(left_out)
    return Listing(tuple(file for file in files if file not in unread), left_out)


def try_reading(file: Path) -> None:
    if file.exists() and not file.is_file():
        raise OSError(0, "it is not a plain file. Save its content to one", str(file))
    file.open("rb").close()


def records_in_text(files: Sequence[Path]) -> Path | None:
    """Returns a file that will be read as plain text, and whose first line is a JSON object."""
    for file in [file for file in files if file_format(file) == "text"][:_MOST_LOOKED_AT]:
        with file.open("rb") as stream, suppress(ValueError, RecursionError):
            if isinstance(json.loads(stream.readline(1 << 20)), dict):
                return file
    return None


def likely_kind(entry: str, cache: Path) -> str | None:
    """Returns the kind of data that an entry of data.path plainly holds, by its first file's name or first fields."""
    try:
        file = list_files([entry], "text", cache).files[0]
        with file.open("rb") as stream:
            start = stream.read(1 << 16)
    except (OSError, RuntimeError, ValueError, Refused):
        return None
    if file_format(file) in ("npy", "bin"):
        return "tokens"
    if file_format(file) == "text":
        return None if records_in_text([file]) else "text"
    for kind, names in _TELLING_FIELDS.items():
        if re.search(rb'(?<!\\)"(%b)"\s*:' % names, start):
            return kind
    return None


def shows_images(file: Path) -> bool:
    """Lets the check speak of images before the records are read. It looks at plain JSON alone."""
    with file.open("rb") as stream:
        return file_format(file) in ("json", "jsonl") and bool(_AN_IMAGE.search(stream.read(1 << 16)))


def file_stamps(files: Iterable[Path]) -> list[tuple[object, ...]]:
    # The change time cannot be set back, so an edit that keeps size and date is still seen.
    stats = [(file, file.stat()) for file in files]
    return [(str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats]

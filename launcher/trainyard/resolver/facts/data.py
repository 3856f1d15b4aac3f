"""The user's data files, and their tokens if they have been prepared."""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

from trainyard.config.sections.data import Data
from trainyard.errors import did_you_mean
from trainyard.storage import cache_root, read_json_if_whole
from trainyard.versions import installed

SAMPLE = Path(__file__).parents[2] / "sample.txt"
CACHE_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class PreparedData:
    folder: str
    samples: int
    digest: str  # of the tokens, wherever their files lie
    vocab: int  # of the tokenizer


@dataclass(frozen=True, kw_only=True)
class DataFacts:
    files: tuple[Path, ...] = ()
    total_bytes: int = 0
    problem: str | None = None
    cache_folder: Path | None = None
    prepared: PreparedData | None = None


def gather_data(data: Data, tokenizer: str, tokenizer_folder: Path | None) -> DataFacts:
    if data.kind != "sample" and data.path is None:
        return DataFacts()
    try:
        files = (SAMPLE,) if data.kind == "sample" else _list_files(Path(data.path or "").expanduser())
        tokenizer_files = sorted(tokenizer_folder.iterdir()) if tokenizer_folder else []
        root = Path(data.cache_dir).expanduser().absolute() if data.cache_dir else cache_root() / "data"
        folder = root / _cache_name(replace(data, cache_dir=None), tokenizer, [*files, *tokenizer_files])
        total_bytes = sum(file.stat().st_size for file in files)
    except (OSError, RuntimeError) as error:
        return DataFacts(problem=_explain(error))
    summary = read_json_if_whole(folder / "summary.json")
    prepared = PreparedData(folder=str(folder), **summary["data"]) if summary else None
    return DataFacts(files=files, total_bytes=total_bytes, cache_folder=folder, prepared=prepared)


def _list_files(path: Path) -> tuple[Path, ...]:
    if path.is_dir():
        visible = (file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts))
        files = sorted(file for file in visible if file.is_file())
    else:
        files = [path]
    for file in files:
        if file.exists() and not file.is_file():
            raise OSError(0, "it is a pipe or a device. Save its text to a file", str(file))
        file.open("rb").close()
    return tuple(file.absolute() for file in files)


def _explain(error: Exception) -> str:
    if not isinstance(error, OSError):
        return f"data.path cannot be read: {error}"
    path = Path(error.filename or "")
    if not isinstance(error, FileNotFoundError):
        return f"{str(path)[:200]} cannot be read: {error.strerror}."
    neighbours = [entry.name for entry in path.parent.iterdir()] if os.access(path.parent, os.R_OK) else []
    return f"There is no file or folder {path}.{did_you_mean(path.name, neighbours)}"


def _cache_name(data: Data, tokenizer: str, files: list[Path]) -> str:
    # The change time cannot be set back, so an edit that keeps size and date is still seen.
    stamps = [(str(file), (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
    library = None if tokenizer == "bytes" else installed("transformers")
    return hashlib.sha256(ascii((CACHE_FORMAT, data, tokenizer, library, stamps)).encode()).hexdigest()[:24]

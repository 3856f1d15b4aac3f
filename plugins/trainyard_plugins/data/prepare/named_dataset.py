"""What data.dataset names. The `datasets` library finds the files of a split, and our readers read them.

Its own would retype the cells of a table, and keep a copy that can outlive an edit.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import datasets
from huggingface_hub import constants, hf_hub_download

from trainyard.config.sections.data import Data
from trainyard.errors import Refused
from trainyard.plan.data import DataFacts, is_bare_folder, is_saved_dataset
from trainyard.plan.data_files import file_format, list_files
from trainyard.plan.splits import files_by_split
from trainyard.storage import memo_path, read_json_if_intact, remember
from trainyard_plugins.data.prepare.held_out import numbered
from trainyard_plugins.data.prepare.readers import read_records
from trainyard_plugins.data.prepare.readers.arrow import read_dataset
from trainyard_plugins.data.prepare.records import Record

_UNCOUNTED = 1 << 60


class NamedDataset:
    def __init__(self, data: Data, facts: DataFacts, commit: str | None) -> None:
        """`data` names one data set."""
        self.data, self.facts, self.name, self.commit = data, facts, data.datasets[0], commit
        self.folder = Path(self.name).expanduser().absolute()
        if self.folder.is_dir() and data.revision and not facts.commit:
            raise Refused(f"{self.name} is a folder, which has no revisions. Unset data.revision.")
        if is_saved_dataset(self.folder) and self._subset:
            raise Refused(f"save_to_disk wrote {self.name}, so it has no subsets. Unset data.subset.")

    def records(self, split: str) -> Iterator[Record]:
        with self._explained():
            asked = datasets.ReadInstruction.from_spec(split)
            names = {part.partition("[")[0].strip() for part in split.split("+")}
            files = None if is_saved_dataset(self.folder) else self._files(names)
            if files is None:
                return read_dataset(Path(f"{self.name} ({split})"), self._table(split), self.data)
        sizes = {name: self._count(files[name]) if "[" in split else _UNCOUNTED for name in names}
        with self._explained():
            parts = asked.to_absolute(sizes)
        return (record for part in parts for record in self._between(files[part.splitname], part.from_, part.to))

    def _read(self, files: list[str]) -> Iterator[tuple[int, Record]]:
        """Fetches each file only when its turn comes."""
        held_out = {file.resolve() for file in self.facts.held_out_files}
        wanted = (file for file in map(self._here, files) if file.resolve() not in held_out)
        return numbered(record for file in wanted for record in read_records(file, self.data, lambda _: None))

    def _count(self, files: list[str]) -> int:
        return max((number + 1 for number, _ in self._read(files)), default=0)

    def _between(self, files: list[str], first: int, end: int) -> Iterator[Record]:
        for number, record in self._read(files):
            if number >= end:
                return
            if number >= first:
                yield record

    def _files(self, names: set[str]) -> dict[str, list[str]] | None:
        """Returns those of each split, or None if they are in a form that only the library reads."""
        memos = {name: memo_path("split-files", (self.name, self._subset, self.commit, name)) for name in names}
        if is_bare_folder(self.folder) and not self._subset:
            assert self.facts.cache_folder is not None
            listed = list_files([str(self.folder)], self.data.kind, self.facts.cache_folder.parent).files
            found: Any = files_by_split(listed)
        elif self.folder.is_dir():
            found = self._declared(str(self.folder))
        elif known := _remembered(memos):
            return known
        elif constants.is_offline_mode() or not (found := self._declared(self.name)):
            return None
        if found is None:
            return None
        if unknown := names - found.keys():
            raise ValueError(f"it has no split {min(unknown)}, but {', '.join(found)}")
        files = {name: list(map(str, found[name])) for name in names}
        for name in () if self.folder.is_dir() else names:
            remember(memos[name], {"files": files[name]})
        return files

    def _declared(self, source: str) -> dict[str, list[str]] | None:
        builder = datasets.load_dataset_builder(source, self._subset, revision=self._revision)
        found = {str(name): list(files) for name, files in (builder.config.data_files or {}).items()}
        is_here = self.folder.is_dir()
        readable = all(
            (is_here or f"@{self.commit}/" in file) and (file_format(Path(file)) != "text" or ".txt" in file)
            for files in found.values()
            for file in files
        )
        return found if found and readable else None

    def _here(self, file: str | Path) -> Path:
        if self.folder.is_dir():
            return Path(file)
        inside = unquote(str(file).partition(f"@{self.commit}/")[2])
        with self._explained():
            return Path(hf_hub_download(self.name, inside, repo_type="dataset", revision=self.commit))

    @property
    def _subset(self) -> Any:
        """In a list, `default` stands for a data set that has no subsets."""
        return None if self.data.subset == "default" else self.data.subset

    @property
    def _revision(self) -> Any:
        return None if self.folder.is_dir() else self.commit or self.data.revision

    def _table(self, split: str) -> Any:
        """load_from_disk takes no split. A folder with one table counts as the split train."""
        if not self.folder.is_dir():
            return datasets.load_dataset(self.name, self._subset, split=split, revision=self._revision)
        if not is_saved_dataset(self.folder):
            return datasets.load_dataset(str(self.folder), self._subset, split=split, download_mode="force_redownload")
        saved = datasets.load_from_disk(str(self.folder))
        splits = saved if isinstance(saved, dict) else {"train": saved}
        parts = datasets.ReadInstruction.from_spec(split).to_absolute({name: len(splits[name]) for name in splits})
        return datasets.concatenate_datasets(
            [splits[part.splitname].select(range(part.from_, part.to)) for part in parts]
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Refused:
            raise
        except Exception as error:  # the library and its client have no common base for their errors
            cause = " ".join(str(error.__cause__ or error).split())[:400].rstrip(".")
            raise Refused(
                f"The data set {self.name} cannot be loaded: {cause}. Check data.dataset, data.subset, data.split and "
                "data.revision. A private one needs `hf auth login`, and one in the cache works with HF_HUB_OFFLINE=1."
            ) from error


def _remembered(memos: dict[str, Path]) -> dict[str, list[str]] | None:
    """Returns the files of these splits at this commit, if the hub has named them before."""
    files = {name: (read_json_if_intact(memo) or {}).get("files", []) for name, memo in memos.items()}
    return files if all(files.values()) else None

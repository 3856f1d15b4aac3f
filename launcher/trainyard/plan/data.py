"""Finds the user's data files, and their tokens if they have been prepared."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from trainyard.config.sections.data import Data
from trainyard.errors import Refused, did_you_mean
from trainyard.host.hub import HUB_NAME, cached_config, dataset_commit, gather_repository, split_revision
from trainyard.migrations import FORMAT_2, FORMAT_3, cache_description
from trainyard.plan.data_files import (
    COMPRESSED,
    Listing,
    file_format,
    file_stamps,
    likely_kind,
    list_files,
    other_splits,
    records_in_text,
    shows_images,
    try_reading,
    walk,
)
from trainyard.plan.splits import declares_files
from trainyard.plan.streams import TEXTS, Shard, Unit, are_shards, has_urls, local_shards, stored_shards, text_units
from trainyard.plan.token_files import index_path, stated_dtype
from trainyard.storage import cache_root, content_checksum, file_checksum, is_url, read_json_if_intact
from trainyard.versions import installed

SAMPLE = Path(__file__).parents[1] / "sample.txt"
CACHE_FORMAT = 4
SUMMARY, TRAIN_ROWS, HELD_OUT_ROWS = "summary.json", "train.bin", "held_out.bin"
BUILT_IN_TEMPLATES = ("plain", "alpaca", "chatml")
NO_COMMIT = "main"  # stands for a folder among data sets from the hub
_OF_A_TEXT = (
    "column",
    "fields",
    "encoding",
    "quoted",
    "added_tokens",
    "isolate_held_out",
    "dataset",
    "subset",
    "eval_split",
)
_HOLD_A_TEMPLATE = ("chat_template.jinja", "tokenizer_config.json")
SMALL_BYTES = 32 << 20  # a cache up to this size is verified whole whenever it is looked at


@dataclass(frozen=True, kw_only=True)
class PreparedData:
    folder: str
    samples: int
    digest: str  # of the training tokens, wherever their files lie
    vocab: int  # of the tokenizer, with data.added_tokens
    held_out_samples: int = 0
    held_out_digest: str | None = None
    stop_tokens: list[int] = field(default_factory=list, hash=False)  # those that end the assistant's turns
    pad_token: int | None = None  # for pairs: a reward is read at the last token that is not this one
    images: int = 0  # in all rows, the held-out ones too
    image_values: int = 0  # that the processor makes of the images of an average row
    most_image_values: int = 0  # and of the fullest
    columns: list[str] = field(default_factory=list, hash=False)  # for prompts: those that any record has
    revision: str | None = None  # the commit of data.dataset on the hub; of several, joined by commas
    format: int = FORMAT_2
    sources: list[tuple[int, str]] = field(default_factory=list, hash=False)  # the sequences and digest of each
    stamps: dict[str, str] = field(default_factory=dict, hash=False)  # of the shards whose digest is of samples


class Notice(StrEnum):
    """What preparation counts in the records, for a rule to report."""

    STRIPPED = "stripped_from_earlier_turns"
    DROPPED_REASONING = "dropped_reasoning"
    DROPPED_CALL = "dropped_tool_calls"
    DROPPED_ANSWER = "dropped_answers"
    DROPPED_INPUT = "dropped_inputs"
    DROPPED_TOOL = "dropped_tools"  # their list, or a result
    NO_STOP = "turns_without_stop_token"
    CALL_AS_TEXT = "calls_as_text"
    UNREAD_FIELD = "unread_fields"
    UNFOLLOWED_MARK = "unfollowed_marks"
    UNKNOWN_ROLE = "unknown_roles"
    NULL_ARGUMENT = "null_arguments"
    SPECIAL_TOKEN = "special_tokens"
    QUOTED_CELL = "quoted_cells"
    TEXT_PAIR = "pairs_without_template"
    TEXT_PROMPT = "prompts_without_template"
    EQUAL_SIDES = "pairs_with_equal_sides"
    UNLIKE_PROMPTS = "pairs_with_unlike_prompts"
    PAIR_FIELD = "unread_fields_of_pairs"
    RIVAL_FIELDS = "two_fields_for_one_role"
    OTHER_FORM = "records_of_another_form"
    UNUSED_INPUT = "unused_inputs"
    NO_PROMPT = "missing_prompts"
    NO_ANSWER = "missing_answers"
    HELD_OUT_COPY = "copies_of_held_out_records"
    NO_END_TOKEN = "shards_without_end_token"
    ALL_HELD_OUT = "only_held_out_records"


@dataclass(frozen=True)
class Lengths:
    """What the data's records measure, in tokens. It does not depend on data.seq_len, which is chosen by it."""

    tokens: int  # of the training data
    whole: list[int]  # each data.seq_len that just holds a record which cannot be divided, in ascending order
    longest_text: int  # among the records that can
    has_images: bool = False


@dataclass(kw_only=True)
class RecordCounts:
    """Counts what became of the records of one source."""

    records: int = 0
    skipped: int = 0  # with nothing to learn from
    truncated: int = 0
    dropped: int = 0  # of those: left out, by data.overlong or as nothing but their prompt remains
    first_overlong: str = ""  # its place
    cut_tokens: int = 0
    longest: int = 0  # in tokens, among records that are kept whole
    left_over_tokens: int = 0  # at the end of packed text, too few for a sequence
    largest_token: int = 0
    has_more: bool = False  # than data.max_tokens
    split_off: int = 0  # samples that data.split_turns added
    notices: dict[str, int] = field(default_factory=dict)  # how often each Notice was given
    first_notices: dict[str, str] = field(default_factory=dict)  # the place of the first, and what was found there
    mappings: dict[str, str] = field(default_factory=dict)  # for some of them, the keys that would read the first
    schemas: list[dict[str, Any]] = field(default_factory=list)  # each with its first `file`, `roles` and `unused`

    def note(self, notice: Notice, found: str, place: str, mapping: str = "") -> None:
        self.notices[notice] = self.notices.get(notice, 0) + 1
        self.first_notices.setdefault(notice, f"{found} at {place}".lstrip())
        if mapping:
            self.mappings.setdefault(notice, mapping)


def shown_schemas(sources: Iterable[RecordCounts]) -> list[dict[str, Any]]:
    """Returns each once, with the first file that has it."""
    alike = {repr((one["roles"], one["unused"])): one for counts in list(sources)[::-1] for one in counts.schemas[::-1]}
    return list(alike.values())[::-1]


def describe_schema(schema: Mapping[str, Any], with_file: bool) -> str:
    roles = (role if names == [role] else f"{role}={'+'.join(names)}" for role, names in schema["roles"].items())
    text = f"{', '.join(roles)}; unused: {', '.join(schema['unused']) or 'none'}"
    text = f"{Path(schema['file']).name}: {text}" if with_file else text
    return "".join(letter if letter.isprintable() else "?" for letter in text)  # data must not steer the terminal


class RunsOwnData(NamedTuple):
    """What a run that resumes was prepared from."""

    cache_name: str | None = None  # if it is of an earlier format
    commit: str | None = None  # of data.dataset


@dataclass(frozen=True, kw_only=True)
class DataFacts:
    files: tuple[Path, ...] = ()
    total_bytes: int = 0
    problem: str | None = None
    cache_folder: Path | None = None
    earlier_names: tuple[str, ...] = ()  # of the cache folders that earlier formats gave the same keys and files
    commit: str | None = None  # of data.dataset on the hub
    prepared: PreparedData | None = None
    sources: tuple[tuple[Path, ...], ...] = ()  # the files of each part of a mixture
    source_bytes: tuple[int, ...] = ()
    held_out_files: tuple[Path, ...] = ()
    held_out_groups: tuple[tuple[Path, ...], ...] = ()  # one for each source, or one for all
    shards: tuple[tuple[Shard, ...], ...] = ()  # of each source and then of each such group, if they are read in place
    units: tuple[Unit, ...] = ()  # of text that is tokenised once for all lengths
    is_tokenised: bool = False  # all of those are
    cached_bytes: int = 0  # of those
    cache_free_bytes: int | None = None
    cache_device: int | None = None
    held_out_problem: str | None = None
    template_problem: str | None = None
    most_tokens: int | None = None  # known for plain text only
    counts: tuple[RecordCounts, ...] = ()  # for each source, then for the held-out files; once prepared
    cache_problem: str | None = None
    shows_images: bool = False  # the start of its first file does
    left_out: tuple[Path, ...] = ()  # files in the data's folders that this kind of data does not read
    other_splits: tuple[Path, ...] = ()  # and those that are named for validation or a test
    token_dtypes: dict[Path, str | None] = field(default_factory=dict)  # what each .bin file states
    records_in_text: Path | None = None
    likely_kind: str | None = None  # by the look of the first file
    lengths_file: Path | None = None
    lengths: Lengths | None = None  # once measured

    @property
    def is_on_hub(self) -> bool:
        return bool(self.sources) and not (self.files or self.shards) and not all(self.source_bytes)

    @property
    def has_images(self) -> bool:
        if self.prepared:
            return self.prepared.images > 0
        return self.lengths.has_images if self.lengths else self.shows_images

    def commit_of(self, source: int) -> str | None:
        commit = self.commit.split(",")[source] if self.commit else NO_COMMIT
        return None if commit == NO_COMMIT else commit


def gather_data(data: Data, tokenizer: str, tokenizer_folder: Path | None, own: RunsOwnData) -> DataFacts:
    if not data.is_built_in or (data.kind != "sample" and not (data.paths or data.dataset)):
        return DataFacts()
    if data.kind == "sample":
        kept = ("seq_len", "added_tokens", "eval_fraction", "cache_dir", "in_place")
        if data.paths:  # which a rule refuses
            return DataFacts(likely_kind=likely_kind(data.paths[0], cache_root()))
        data = Data(**{name: getattr(data, name) for name in kept}, keep_tail=False, isolate_held_out=False)
    try:
        return _gather(data, tokenizer, tokenizer_folder, own)
    except (OSError, RuntimeError, Refused) as error:
        return DataFacts(problem=_explain(error))


def _gather(data: Data, tokenizer: str, tokenizer_folder: Path | None, own: RunsOwnData) -> DataFacts:
    root = Path(data.cache_dir).expanduser().absolute() if data.cache_dir else cache_root() / "data"
    count = data.source_count
    has_own_groups = data.in_place and count > 1 and len(data.eval_paths) == count
    eval_entries = [(path,) for path in data.eval_paths] if has_own_groups else [data.eval_paths]
    try:
        held_out_listings = [list_files(_local(entry), data.kind, root) for entry in eval_entries]
        stored_held_out = [_stored(entry, data) for entry in eval_entries]
    except (OSError, RuntimeError, Refused) as error:
        return DataFacts(held_out_problem=_explain(error))
    try:
        templates = _template_files(data)
    except (OSError, RuntimeError, Refused) as error:
        return DataFacts(template_problem=_explain(error))
    groups = [listing.files for listing in held_out_listings] if data.eval_paths else []
    if data.datasets and data.eval_split and not groups:
        groups = [()] * count
    held_out = tuple(dict.fromkeys(file for group in groups for file in group))
    left_out = tuple(file for listing in held_out_listings for file in listing.left_out)
    entries = [(path,) for path in data.paths] if count > 1 else [data.paths]
    in_datasets = [_dataset_files(name, root) for name in data.datasets]
    listings = [Listing((SAMPLE,), ())]
    if data.datasets:
        folders = [Path(name).expanduser() for name in data.datasets]
        listings = [
            Listing((), list_files([str(folder)], data.kind, root).left_out if is_bare_folder(folder) else ())
            for folder in folders
        ]
    elif data.kind != "sample":
        listings = [list_files(_local(entry), data.kind, root, held_out, data.isolate_held_out) for entry in entries]
    sources = [listing.files for listing in listings]
    files = tuple(file for source in sources for file in source)
    shards = _shards(data, entries, sources, groups, stored_held_out)
    commit = (own.commit or _commits(data)) if data.datasets else None
    in_dataset = [file for some in in_datasets for file in some]
    stamps = [file_stamps(group) for group in (*sources, held_out, (*templates, *in_dataset))] if not shards else []
    bare_tokens = [file for file in (*files, *held_out) if file_format(file) == "bin"]
    indices = shards or file_stamps(filter(Path.is_file, map(index_path, bare_tokens)))
    keys, version = replace(data, cache_dir=None, allow_missing=()), _tokenizer_version(tokenizer, tokenizer_folder)

    def name_for(**changes: Any) -> str:
        asked = replace(keys, revision=commit or data.revision, **changes)
        if data.in_place:  # the mixture is made as the run goes
            asked = replace(asked, weights=(), phases=())
        return _folder_name(ascii((CACHE_FORMAT, asked, stamps, indices, version)))

    with_name = version if isinstance(version, str) else (tokenizer, *version[1:])
    earlier_names = tuple(_folder_name(cache_description(old, keys, stamps, with_name)) for old in (FORMAT_3, FORMAT_2))
    is_runs_own = own.cache_name == earlier_names[0] and read_prepared(root / earlier_names[0])
    folder = root / (earlier_names[0] if is_runs_own else name_for())
    lengths_file = root / f"{name_for(seq_len=0, overlong='refuse')}.lengths.json"
    if shards:
        source_bytes = [sum(shard.tokens.size for shard in source) for source in shards[:count]]
    else:
        source_bytes = [sum(file.stat().st_size for file in source) for source in in_datasets or sources]
    prepared, counts = read_prepared(folder) or (None, ())
    found = DataFacts(
        files=files,
        total_bytes=sum(source_bytes),
        source_bytes=tuple(source_bytes),
        cache_folder=folder,
        earlier_names=earlier_names,
        commit=commit,
        prepared=prepared,
        sources=tuple(sources),
        held_out_files=held_out,
        held_out_groups=tuple(groups),
        shards=shards,
        # No tokenizer gives more tokens than bytes, plus one at each end of a file.
        most_tokens=sum(source_bytes) + 2 * len(files) if _is_plain_text(data, files) else None,
        counts=counts,
        left_out=(*left_out, *(file for listing in listings for file in listing.left_out)),
        other_splits=tuple(file for listing in listings for file in listing.other_splits),
        token_dtypes={file: stated_dtype(file) for file in bare_tokens},
        records_in_text=records_in_text((*files, *held_out)) if data.kind == "text" else None,
        likely_kind=likely_kind(str(files[0]), root) if files and data.kind in ("text", "chat") else None,
        shows_images=bool(files) and data.kind in ("chat", "preference") and shows_images(files[0]),
        lengths_file=lengths_file,
        lengths=_read_lengths(lengths_file),
    )
    if data.kind == "text" and data.may_stream:
        found = _with_units(found, data, root, version, in_datasets)
    return found if prepared else _with_room(found, root)


def _local(entries: Sequence[str]) -> list[str]:
    return [entry for entry in entries if not is_url(entry)]


def _stored(entries: Sequence[str], data: Data) -> list[Shard]:
    if has_urls(entries) and not (data.kind == "tokens" and data.may_stream and not data.max_records):
        raise Refused(
            "Only shards of tokens are read from a URL, under data=tokens, packed. Copy other data to a disk."
        )
    return [shard for entry in entries if is_url(entry) for shard in stored_shards(entry)]


def _shards(
    data: Data,
    entries: Sequence[Sequence[str]],
    sources: Sequence[Sequence[Path]],
    groups: Sequence[Sequence[Path]],
    stored_held_out: Sequence[list[Shard]],
) -> tuple[tuple[Shard, ...], ...]:
    """Returns nothing unless all of the data can be read in place."""
    excluded = {shard for group in stored_held_out for shard in group}
    stored = [[shard for shard in _stored(entry, data) if shard not in excluded] for entry in entries]
    if data.kind != "tokens" or not data.may_stream or data.max_records or data.datasets:
        return ()
    if not all(map(are_shards, (*sources, *groups))):
        if any(stored) or excluded:
            raise Refused("Shards in a store go with other shards only: flat .bin or .npy files, not compressed.")
        return ()
    for some in stored if data.isolate_held_out else ():
        if apart := other_splits([Path(shard.tokens.name) for shard in some]):
            raise Refused(
                f"{min(apart).name} is named for validation or a test. Name it in data.eval_path, narrow data.path, or "
                "train on it with data.isolate_held_out=false."
            )
    pairs = zip((*sources, *groups), (*stored, *stored_held_out), strict=False)
    return tuple((*local_shards(files), *far) for files, far in pairs)


def _commits(data: Data) -> str | None:
    commits = []
    for one in map(data.of_source, range(data.source_count)):
        name, revision = one.datasets[0], str(one.revision) if one.revision else None
        commits.append(None if Path(name).expanduser().is_dir() else dataset_commit(name, revision))
    return ",".join(commit or NO_COMMIT for commit in commits) if any(commits) else None


def _with_units(
    found: DataFacts, data: Data, root: Path, version: object, in_datasets: list[tuple[Path, ...]]
) -> DataFacts:
    """A unit's name leaves out the other sources, so that a changed mixture tokenises only what is new."""
    units, copies = list[Unit](), file_stamps(found.held_out_files)
    for is_held_out, groups in ((False, found.sources), (True, found.held_out_groups)):
        for number, files in enumerate(groups):
            one = data.of_source(number)
            keys: list[object] = [CACHE_FORMAT, version, [getattr(one, name) for name in _OF_A_TEXT]]
            if in_datasets:
                keys += [found.commit_of(number) or one.revision, file_stamps(in_datasets[number])]
            if not is_held_out:
                keys += [
                    one.split,
                    one.max_records,
                    one.max_tokens,
                    one.eval_fraction,
                    copies,
                    data.eval_split and data.dataset,
                ]
            may_divide = is_held_out or (one.max_records is None and one.max_tokens is None)
            units += text_units(files, number, is_held_out, may_divide, keys)
    if found.prepared:
        return replace(found, units=tuple(units))
    folders = [root / TEXTS / unit.name for unit in units]
    return replace(
        found,
        units=tuple(units),
        is_tokenised=all((folder / SUMMARY).exists() for folder in folders),
        cached_bytes=sum(file.stat().st_size for folder in folders for file in folder.glob("*.bin")),
    )


def _with_room(found: DataFacts, root: Path) -> DataFacts:
    existing = next(path for path in (root, *root.parents) if path.exists())
    if not existing.is_dir():
        return replace(found, cache_problem=f"Tokens cannot be kept in {root}, as {existing} is a file.")
    if not os.access(existing, os.W_OK):
        return replace(found, cache_problem=f"Tokens cannot be kept in {root}, as you may not write there.")
    return replace(found, cache_free_bytes=shutil.disk_usage(existing).free, cache_device=existing.stat().st_dev)


def _read_lengths(path: Path) -> Lengths | None:
    stored = read_json_if_intact(path) or {}
    return Lengths(**stored) if stored.pop("checksum", None) == content_checksum(stored) else None


def _folder_name(description: str) -> str:
    return hashlib.sha256(description.encode()).hexdigest()[:24]


def earlier_format_name(stored_plan: Mapping[str, Any]) -> str | None:
    """Returns the name of a stored Plan's cache folder, if its tokens were prepared in an earlier format."""
    prepared = stored_plan.get("data")
    if not prepared or prepared.get("format", FORMAT_2) == CACHE_FORMAT:
        return None
    return Path(prepared["folder"]).name


def read_prepared(folder: Path) -> tuple[PreparedData, tuple[RecordCounts, ...]] | None:
    """Reads a cache folder's summary. Returns None unless it is whole: scratch disks get cleaned a file at a time."""
    summary = read_json_if_intact(folder / SUMMARY) or {}
    try:
        if not is_undamaged(folder, summary):
            return None
        return PreparedData(folder=str(folder), **summary["data"]), tuple(RecordCounts(**c) for c in summary["counts"])
    except (OSError, KeyError, TypeError):
        return None


def is_undamaged(folder: Path, summary: dict[str, Any]) -> bool:
    """A larger cache is verified a row at a time, as it is read. Format 2 has no checksums."""
    if any((folder / name).stat().st_size != size for name, size in summary["sizes"].items()):
        return False
    if summary["data"].get("format", FORMAT_2) == FORMAT_2:
        return True
    if summary.pop("checksum") != content_checksum(summary):
        return False
    if sum(summary["sizes"].values()) > SMALL_BYTES:
        return True
    return all(file_checksum(folder / name) == checksum for name, checksum in summary["checksums"].items())


def names_a_model(template: str) -> bool:
    """Says whether data.chat_template is a model's folder or its name on the hub, and not a file's name."""
    return Path(template).expanduser().is_dir() or has_form_of_hub_model(template)


def has_form_of_hub_model(template: str) -> bool:
    name = split_revision(template)[0]
    is_hub_name = "/" in name and HUB_NAME.fullmatch(name) and not name.endswith((".jinja", ".jinja2", ".j2", ".txt"))
    return bool(is_hub_name and not Path(name).parent.is_dir())


def _dataset_files(name: str, cache: Path) -> tuple[Path, ...]:
    """Returns those of a folder, by which its changes are seen. One on the hub is not looked at before it is read."""
    folder = Path(name).expanduser().absolute()
    if folder.is_dir():
        return tuple(sorted(walk(folder, cache)))
    if folder.exists():
        raise Refused(f"{name} is a file. Name it in data.path, and not in data.dataset.")
    if not HUB_NAME.fullmatch(name):
        raise Refused(f"There is no folder {name}, and it is not a name on the hub.")
    return ()


def is_saved_dataset(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("dataset_dict.json", "state.json"))


def is_bare_folder(folder: Path) -> bool:
    """Says whether only the names of its files describe the data set."""
    return folder.is_dir() and not is_saved_dataset(folder) and not declares_files(folder)


def _template_files(data: Data) -> tuple[Path, ...]:
    if not data.has_messages or data.chat_template in (None, *BUILT_IN_TEMPLATES):
        return ()
    if names_a_model(data.chat_template or ""):
        found = gather_repository(data.chat_template or "")
        if found.problem:
            raise Refused(found.problem)
        return tuple(found.folder / name for name in _HOLD_A_TEMPLATE if name in found.files) if found.folder else ()
    path = Path(data.chat_template or "").expanduser().absolute()
    try_reading(path)
    return (path,)


def _is_plain_text(data: Data, files: Sequence[Path]) -> bool:
    if data.kind not in ("sample", "text") or data.encoding or data.dataset:
        return False
    return all(file_format(file) == "text" and file.suffix.lower() not in COMPRESSED for file in files)


def _explain(error: Exception) -> str:
    if isinstance(error, Refused):
        return str(error)
    if not isinstance(error, OSError):
        return f"The path cannot be read: {error}"
    path = Path(error.filename or "")
    if not isinstance(error, FileNotFoundError):
        return f"{str(path)[:200]} cannot be read: {error.strerror}."
    neighbours = [entry.name for entry in path.parent.iterdir()] if os.access(path.parent, os.R_OK) else []
    return f"There is no file or folder {path}.{did_you_mean(path.name, set(neighbours) - {path.name})}"


def _tokenizer_version(name: str, folder: Path | None) -> str | tuple[object, ...]:
    if name == "bytes":
        return name
    # The path of a cached hub file holds its revision.
    files = file_stamps(sorted(filter(Path.is_file, folder.iterdir()))) if folder else str(cached_config(name))
    return name if files == "None" else None, files, installed("transformers")

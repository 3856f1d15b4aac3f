from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypedDict

from trainyard.config.keys import LEARNING, OPERATIONAL, KeyInfo, Needs, chosen, key

BUILT_IN_KINDS = ("sample", "text", "chat", "tokens", "preference", "prompts")


def _kinds(*kinds: str) -> Needs:
    text = " or ".join(f"data={kind}" for kind in kinds)
    return Needs(text, lambda c: c.data.is_built_in and c.data.kind in kinds)


BUILT_IN = Needs("one of the built-in kinds of data", lambda c: c.data.is_built_in)
FROM_FILES = _kinds("text", "chat", "tokens", "preference", "prompts")
TEMPLATED = _kinds("chat", "preference", "prompts")
WITH_IMAGES = _kinds("chat", "preference")
PACKABLE = _kinds("text", "chat", "tokens", "preference")
MIXED = Needs("a list in data.path or data.dataset", lambda c: FROM_FILES.holds(c) and len(c.data.entries) > 1)
STREAMED_TEXT = Needs("data=text, packed", lambda c: c.data.kind == "text" and c.data.may_stream)
KEPT_WHOLE = Needs(
    "data=chat, tokens, preference or prompts, or data.whole_texts",
    lambda c: FROM_FILES.holds(c) and (c.data.kind != "text" or c.data.whole_texts),
)
DATASET = Needs("data.dataset", lambda c: FROM_FILES.holds(c) and c.data.dataset)
OWN_CLASS = Needs("data._target_ or an installed kind of data", lambda c: not c.data.is_built_in)
# What a file may hold that preparation cannot pass on to the model.
Missing = Literal["reasoning", "tools", "answers", "inputs", "marks", "roles", "fields", "files", "quotes"]
_OF_A_CHAT = ("prompt", "input", "system", "history", "tools", "images", "unused")
FIELD_ROLES = {
    "text": ("text", "unused"),
    "tokens": ("tokens", "unused"),
    "chat": ("messages", "answer", *_OF_A_CHAT),
    "preference": ("chosen", "rejected", *_OF_A_CHAT),
    "prompts": ("prompt", "input", "system", "tools"),
}
# Those that data.column names.
COLUMN_ROLES = {"text": "text", "tokens": "tokens", "chat": "messages", "preference": "prompt", "prompts": "prompt"}
Paths = str | tuple[str, ...] | None


_OF_EACH_DATASET = ("dataset", "subset", "revision", "split", "eval_split")


class Phase(TypedDict):
    at: float
    weights: tuple[float, ...]


def _as_tuple(paths: Paths) -> tuple[str, ...]:
    return (paths,) if isinstance(paths, str) else paths or ()


@dataclass(frozen=True, kw_only=True)
class Data:
    """What the model learns from."""

    kind: str = key(
        "sample",
        "The data plugin: sample (embedded), text, chat, tokens, preference, prompts, or an installed one.",
        LEARNING,
    )
    # Keys that say where and how the data is stored are operational: a resume compares the tokens themselves.
    path: Paths = key(
        None, "A file, a folder or a glob, or a list of them. Token shards may have URLs.", OPERATIONAL, FROM_FILES
    )
    weights: tuple[float, ...] = key(
        (), "Each source's share of the samples. Unset: by size.", LEARNING, MIXED, at_least=0
    )
    phases: tuple[Phase, ...] = field(
        default=(),
        hash=False,
        metadata={
            "key": KeyInfo(
                "From a share of the run on, other weights, as in [{at:0.9,weights:[1,5]}].",
                LEARNING,
                MIXED,
                at_least=0,
            )
        },
    )
    in_place: bool = key(
        True,
        "false copies all tokens into rows of one length, and shuffles all sources as one list.",
        LEARNING,
    )
    column: str | None = key(
        None,
        "The field that holds a record's text, messages or tokens, or a pair's prompt. Unset: a usual name.",
        OPERATIONAL,
        FROM_FILES,
    )
    fields: dict[str, Any] = field(
        default_factory=dict,
        hash=False,
        metadata={
            "key": KeyInfo(
                "For a role, such as prompt or answer, its field or a list of fields. Unset: a usual name.",
                OPERATIONAL,
                FROM_FILES,
            )
        },
    )
    encoding: str | None = key(
        None, "Of files with no byte-order mark, such as cp1252. Unset: UTF-8 or UTF-16.", OPERATIONAL, FROM_FILES
    )
    token_dtype: Literal["uint16", "uint32"] | None = key(
        None, "The type of the tokens in .bin files that have no header or index.", OPERATIONAL, _kinds("tokens")
    )
    end_token: int | None = key(
        None,
        "The token after each document, in shards with no index. Unset: the tokenizer's, or that of llm.c's header.",
        OPERATIONAL,
        Needs("data=tokens, packed", lambda c: c.data.kind == "tokens" and c.data.may_stream),
        at_least=0,
    )
    seq_len: int = chosen(64, "Tokens in a sequence. With data=prompts, the most of a prompt.", LEARNING, at_least=1)
    overlong: Literal["refuse", "drop", "cut"] = key(
        "refuse", "What becomes of a record that no sequence holds.", LEARNING, KEPT_WHOLE
    )
    whole_texts: bool = key(False, "Keep each text in one sequence, as a conversation is.", LEARNING, _kinds("text"))
    learn: Literal["answers", "all", "as_in_trl"] = key(
        "answers",
        "The tokens of a conversation that count. as_in_trl is all, but for a record's prompt field; it gives a prompt "
        "and an answer of plain text no template.",
        LEARNING,
        _kinds("chat"),
    )
    input_separator: Literal["blank_line", "newline", "none"] = key(
        "blank_line", "What stands between a record's prompt and its input.", OPERATIONAL, _kinds("chat")
    )
    keep_system: bool = key(True, "Show system messages to the model; false leaves them out.", LEARNING, _kinds("chat"))
    keep_tail: bool = key(
        True,
        "Pad the end of packed text into a last sequence; false leaves it over.",
        LEARNING,
        _kinds("text", "tokens"),
    )
    allow_missing: tuple[Missing, ...] = key(
        (), "What you accept that the model is not shown or taught, though the files hold it.", OPERATIONAL, FROM_FILES
    )
    packing: bool = key(True, "Fill each sequence with several records; false pads each one.", LEARNING, PACKABLE)
    tokenizer: str | None = key(
        None, "bytes, or a Hugging Face name or folder. Unset: the model's own, else bytes.", LEARNING, BUILT_IN
    )
    chat_template: str | None = key(
        None,
        "plain, alpaca, chatml, a file with a Jinja chat template, or a model that has one. Unset: the tokenizer's.",
        OPERATIONAL,
        TEMPLATED,
    )
    split_turns: bool = key(
        True, "A sample for each assistant turn that the template would otherwise rewrite.", LEARNING, _kinds("chat")
    )
    max_pixels: int | None = key(
        None,
        "The most pixels that the model gets of an image. Unset: the processor's own.",
        LEARNING,
        WITH_IMAGES,
        at_least=1024,
    )
    image_folder: str | None = key(
        None, "Where relative paths of images start. Unset: at their data file.", OPERATIONAL, WITH_IMAGES
    )
    added_tokens: tuple[str, ...] = key(
        (), "Texts that each become one special token. The embedding grows to hold them.", LEARNING, BUILT_IN
    )
    quoted: bool | None = key(
        None,
        "Whether double quotes enclose a table's cells. Unset: yes, but in TSV as the file shows.",
        OPERATIONAL,
        FROM_FILES,
    )
    as_chat: bool = key(
        False,
        "Put prompts and pairs of plain text through the chat template.",
        LEARNING,
        _kinds("preference", "prompts"),
    )
    dataset: Paths = key(
        None,
        "In place of data.path: a data set's name on the hub or a folder for `datasets`, or a list of them.",
        OPERATIONAL,
        FROM_FILES,
    )
    subset: Paths = key(
        None, "Its config. This key and the next three take one value, or one for each.", OPERATIONAL, DATASET
    )
    revision: Paths = key(None, "Its commit, tag or branch on the hub. Unset: main.", OPERATIONAL, DATASET)
    split: str | tuple[str, ...] = key("train", "Its split, or a slice such as train[:10%].", OPERATIONAL, DATASET)
    eval_split: Paths = key(None, "Its held-out split or slice.", OPERATIONAL, DATASET)
    max_records: int | None = key(
        None, "Read only the first so many records: of each source, in a mixture.", OPERATIONAL, FROM_FILES, at_least=1
    )
    max_tokens: int | tuple[int, ...] | None = chosen(
        None,
        "Stop reading a source after so many tokens: one number, or one for each.",
        LEARNING,
        STREAMED_TEXT,
        at_least=0,
    )
    eval_path: Paths = key(
        None,
        "Held-out data, named as in data.path. A mixture may have an entry for each source.",
        OPERATIONAL,
        FROM_FILES,
    )
    eval_fraction: float = key(
        0.0, "The share of the records to hold out of training.", LEARNING, BUILT_IN, at_least=0, below=1
    )
    isolate_held_out: bool = key(
        True,
        "Hold out whole records, and train neither on their copies nor on a folder's test and validation files.",
        LEARNING,
        FROM_FILES,
    )
    cache_dir: str | None = key(
        None, "Where tokens are kept; every node must see it. Unset: ~/.cache/trainyard/data.", OPERATIONAL, BUILT_IN
    )
    _target_: str | None = key(None, "The import path of your own dataset class, in place of data.kind.", LEARNING)
    # Left out of the hash, as facts are remembered by their section.
    args: dict[str, Any] = field(
        default_factory=dict,
        hash=False,
        metadata={"key": KeyInfo("Keyword arguments for your own dataset class.", LEARNING, OWN_CLASS)},
    )

    @property
    def is_built_in(self) -> bool:
        return self._target_ is None and self.kind in BUILT_IN_KINDS

    @property
    def has_messages(self) -> bool:
        """Says whether records may go through a chat template."""
        return self.is_built_in and self.kind in ("chat", "preference", "prompts")

    @property
    def has_prompts(self) -> bool:
        """Says whether the model learns from its own answers."""
        return self.is_built_in and self.kind == "prompts"

    @property
    def paths(self) -> tuple[str, ...]:
        return _as_tuple(self.path)

    @property
    def datasets(self) -> tuple[str, ...]:
        return _as_tuple(self.dataset)

    @property
    def entries(self) -> tuple[str, ...]:
        return self.datasets or self.paths

    @property
    def source_count(self) -> int:
        """A list of paths with no weights is one source."""
        return len(self.entries) if self.is_built_in and (self.weights or self.phases or self.datasets) else 1

    def of_source(self, number: int) -> "Data":
        """Returns the keys with the one value that each has for this source."""
        values = {name: getattr(self, name) for name in (*_OF_EACH_DATASET, "max_tokens")}
        own = {name: value[number % len(value)] for name, value in values.items() if value and isinstance(value, tuple)}
        return replace(self, **own)

    @property
    def keeps_texts_whole(self) -> bool:
        return self.kind == "text" and self.whole_texts

    @property
    def may_stream(self) -> bool:
        """Says whether the keys let sequences be cut from a stream of tokens, which then needs no rows."""
        holds_out_rows = self.eval_fraction and not self.isolate_held_out
        return self.is_built_in and self.in_place and self.packing and not (holds_out_rows or self.keeps_texts_whole)

    @property
    def eval_paths(self) -> tuple[str, ...]:
        return _as_tuple(self.eval_path)

    @property
    def holds_out(self) -> bool:
        """Says whether the built-in data will have a held-out part. This is known before it is prepared."""
        return self.is_built_in and bool(self.eval_fraction or (self.kind != "sample" and self.names_held_out))

    @property
    def names_held_out(self) -> bool:
        return bool(self.eval_paths or (self.dataset and self.eval_split))

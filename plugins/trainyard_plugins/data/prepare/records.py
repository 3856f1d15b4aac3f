"""Defines a record of a file, and finds its fields by name, however the names are cased."""

import math
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trainyard.config.overrides import format_value
from trainyard.config.sections.data import COLUMN_ROLES, Data
from trainyard.errors import Refused
from trainyard.plan.data import Notice

# Of one record. A conversation is tokenised whole, at some hundred bytes a token.
MOST_CHARACTERS, MOST_CHAT_CHARACTERS = 1 << 28, 1 << 25
# The fields that may hold what each kind of data is after, likeliest first.
MAIN_FIELDS = {
    "text": ("text", "content", "document", "body"),
    "chat": ("messages", "conversations", "conversation"),
    "tokens": ("input_ids", "tokens", "token_ids", "ids"),
    "preference": ("chosen", "chosen_response", "chosen_messages", "preferred_output"),
}
PROMPT_FIELDS = ("instruction", "prompt", "question", "query", "problem", "inputs", "input")
ANSWER_FIELDS = ("output", "completion", "response", "answer", "solution", "targets", "target")
# A prompt may be incomplete without these, and only the user knows how they join it.
TELLING_FIELDS = ("choices", "options", "article", "passage", "schema", "table")
# What other tools write to say what is not to be learned: flags that are then false, and flags that are then true.
LEARN_FLAGS = (
    "weight", "loss", "train", "training", "trainable", "learn",
    "loss_mask", "step_loss_mask", "loss_scale", "loss_weight",
)  # fmt: skip
MASK_FLAGS = ("mask", "masked")
TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
REJECTED_FIELDS = ("rejected", "rejected_response", "rejected_messages", "non_preferred_output")
VERDICT_FIELDS = ("label", "kto_tag")
IMAGE_FIELDS = ("images", "image", "image_url", "image_path", "image_paths")
MEDIA_FIELDS = (*IMAGE_FIELDS, "video", "videos", "audio", "audios")
# These belong in a message or in chat_template_kwargs, and do nothing beside the messages.
MISPLACED_FIELDS = ("reasoning_content", "thinking", "reasoning", "enable_thinking", "reasoning_effort")
_OTHER_FIELDS = {
    "chat": (
        *MAIN_FIELDS["chat"], *PROMPT_FIELDS, *ANSWER_FIELDS, "context", "system", "system_prompt", "history",
        "tools", "functions", "documents", "chat_template_kwargs", *TELLING_FIELDS,
    ),
    "tokens": ("labels", "attention_mask", *TOKEN_MASKS),
}  # fmt: skip
_OTHER_FIELDS["preference"] = (*REJECTED_FIELDS, *_OTHER_FIELDS["chat"])
_MARK_FIELDS = (
    *LEARN_FLAGS,
    *MASK_FLAGS,
    *REJECTED_FIELDS,
    *VERDICT_FIELDS,
    *MEDIA_FIELDS,
    *MISPLACED_FIELDS,
    "chosen",
    "margin",
)
Notices = list[tuple[Notice, str]]  # each with what was found, if that is worth naming


class BadRecord(Exception):
    """The message says what is wrong and how to mend it. `Record.refusal` adds where."""


class Record(NamedTuple):
    value: Any
    file: Path
    line: int  # or the row, in a file that has no lines
    unit: str = ""
    notice: Notice | None = None  # about how it was read

    @property
    def place(self) -> str:
        return f"{self.file}:{self.unit}{self.line}"

    def refusal(self, cause: object) -> Refused:
        return Refused(f"{self.place}: {cause}")


def plain_name(name: object) -> str:
    return str(name).strip(" \t\xa0\ufeff").lower().replace(" ", "_").replace("-", "_")


def by_plain_name(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {plain_name(name): None if is_nan(value) else value for name, value in fields.items()}


def is_nan(value: Any) -> bool:
    """pandas writes this for a missing value."""
    return type(value) is float and math.isnan(value)


def named_fields(data: Data) -> dict[str, tuple[str, ...]]:
    """Returns the fields that the user has given each role."""
    named = {COLUMN_ROLES[data.kind]: data.column} if data.column and data.kind in COLUMN_ROLES else {}
    return {
        role: tuple(map(plain_name, names if isinstance(names, list | tuple) else [] if names is None else [names]))
        for role, names in (named | data.fields).items()
    }


def mapping_to(role: str, *names: str) -> str:
    """Returns the override, as it is typed in a shell."""
    return shlex.quote(f"data.fields.{role}={format_value(names[0] if len(names) == 1 else names)}")


def telling_fields(data: Data) -> set[str]:
    """Returns the fields of which a table's header must have one."""
    named = named_fields(data)
    usual = {"chat": ANSWER_FIELDS, "preference": REJECTED_FIELDS}.get(data.kind, ())
    if own := [name for role in ("text", "tokens", "messages", "answer", "chosen") for name in named.get(role, ())]:
        return set(own)
    if data.has_prompts:
        return {*named.get("prompt", (*PROMPT_FIELDS, *MAIN_FIELDS["chat"]))}
    return {*MAIN_FIELDS.get(data.kind, MAIN_FIELDS["text"]), *usual}


def useful_fields(data: Data) -> set[str]:
    named = (name for role, names in named_fields(data).items() if role != "unused" for name in names)
    return {*telling_fields(data), *named, *_OTHER_FIELDS.get(data.kind, ())}


def mark_fields(data: Data) -> tuple[str, ...]:
    """Returns the fields that hold nothing to learn, but may say how a record is to be taken."""
    return _MARK_FIELDS if data.has_messages else ()


def lacks_field(names: Iterable[str], data: Data) -> str:
    found, named = [plain_name(name) for name in names], named_fields(data)
    listed = f"Found: {', '.join(found)[:200] or 'none'}."
    for role, wanted in named.items():
        if role != "unused" and (absent := [name for name in wanted if name not in found]):
            key = f"data.fields.{role}" if role in data.fields else "data.column"
            return f"there is no field {absent[0]}. {listed} Name the right one in {key}."
    has_rejected = not {*REJECTED_FIELDS}.isdisjoint(found)
    if data.kind == "chat" and {"chosen", "rejected"} <= {*found}:
        return (
            "the fields chosen and rejected hold preference pairs, and data=chat learns single answers. "
            "Use data=preference task=dpo. To learn the better answers alone, set data.column=chosen."
        )
    fitting = [kind for kind, fields in MAIN_FIELDS.items() if not {*fields}.isdisjoint(found)]
    if {*PROMPT_FIELDS}.intersection(found) and {*ANSWER_FIELDS}.intersection(found):
        fitting.append("chat")
    fitting = [kind for kind in fitting if kind != data.kind and has_rejected == (kind == "preference")]
    other = f", or use data={fitting[0]}" if fitting else ""
    usual_names = MAIN_FIELDS.get(data.kind, ("prompt", "question"))
    wanted_text, roles = " or ".join(usual_names), {COLUMN_ROLES[data.kind]: usual_names}
    if data.kind == "chat":
        wanted_text += ", and no pair such as instruction and output"
        roles = {"prompt": PROMPT_FIELDS, "answer": ANSWER_FIELDS}
    elif data.kind == "preference":
        roles = {"chosen": MAIN_FIELDS["preference"], "rejected": REJECTED_FIELDS}
        wanted_text = "for each side of a pair, such as chosen and rejected"
    lacking = [role for role, usual in roles.items() if role not in named and {*usual}.isdisjoint(found)]
    mapping = " ".join(f"data.fields.{role}=NAME" for role in lacking or roles)
    return f"there is no field {wanted_text}. {listed} Say which is which, with {mapping}{other}."


def described(value: Any) -> str:
    return "null" if value is None else repr(value)[:60]


def checked_text(text: str) -> str:
    """Refuses half of a surrogate pair, which JSON can spell and no tokenizer takes."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRecord(f"{text[error.start]!a} is half of a character. Remove it, or the record.") from None
    return text

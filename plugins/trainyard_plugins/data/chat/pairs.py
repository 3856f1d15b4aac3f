"""Reads the usual shapes of a preference pair, as two texts or as two conversations."""

from dataclasses import replace
from typing import Any, NamedTuple

from trainyard.config.sections.data import Data
from trainyard.plan.data import Notice
from trainyard_plugins.data.chat.conversations import Conversation, as_turns, conversation_of, decoded, speaks_first
from trainyard_plugins.data.chat.loss_marks import read_marks, refuse_media
from trainyard_plugins.data.records import (
    ANSWER_FIELDS,
    MAIN_FIELDS,
    PROMPT_FIELDS,
    REJECTED_FIELDS,
    BadRecord,
    Notices,
    by_plain_name,
    checked_text,
    described,
    lacks_field,
    plain_name,
)

_CHOSEN_FIELDS = MAIN_FIELDS["preference"]
_PROMPT_FIELDS = (*PROMPT_FIELDS, *MAIN_FIELDS["chat"])
# Only a chat template knows where these go.
_CHAT_FIELDS = ("system", "system_prompt", "history", "tools", "functions", "documents", "chat_template_kwargs")


class TextPair(NamedTuple):
    prompt: str
    chosen: str
    rejected: str


class ChatPair(NamedTuple):
    """In each, the assistant's messages count from where the two part."""

    chosen: Conversation
    rejected: Conversation


def pair_of(value: Any, data: Data, notices: Notices) -> TextPair | ChatPair | None:
    """Returns None for a record that is marked as left out."""
    if not isinstance(value, dict):
        raise BadRecord(f"{described(value)} is not a pair. Give it the fields prompt, chosen and rejected.")
    fields = by_plain_name(value)
    if fields.keys().isdisjoint(_CHOSEN_FIELDS):
        raise BadRecord(lacks_field(fields, data))
    sides = [_side(fields, names) for names in (_CHOSEN_FIELDS, REJECTED_FIELDS)]
    refuse_media(fields, "this record")
    is_wanted, unfollowed = read_marks(fields)
    notices += [(Notice.UNFOLLOWED_MARK, name) for name in (*unfollowed, "margin") if _is_filled(fields.get(name))]
    if not is_wanted:
        return None
    if sides[0] == sides[1]:
        notices.append((Notice.EQUAL_SIDES, ""))
    name = _prompt_name(fields, data)
    prompt = _structured(fields[name]) if name else ""
    has_chat_fields = any(_is_filled(fields.get(field)) for field in _CHAT_FIELDS)
    is_question = name in PROMPT_FIELDS and name != "prompt"  # instruction sets are meant for a template
    if data.as_chat or has_chat_fields or is_question or not all(isinstance(part, str) for part in (prompt, *sides)):
        return _chat_pair(fields, name, prompt, sides, data, notices)
    notices.append((Notice.TEXT_PAIR, ""))
    notices += [(Notice.PAIR_FIELD, other) for other in ("input", "context") if other != name and fields.get(other)]
    return TextPair(*map(checked_text, (prompt, *sides)))


def _is_filled(value: Any) -> bool:
    return value not in (None, "", [], {})


def _structured(value: Any) -> Any:
    """A table's cell holds messages as JSON text. An answer that happens to be JSON stays text."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    content = decoded(value) if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") else None
    first = content[0] if isinstance(content, list) and content else content
    is_message = isinstance(first, dict) and ("role" in first or first.keys() >= {"from", "value"})
    return content if is_message else value


def _side(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    name = next((name for name in names if fields.get(name) is not None), None)
    if name is None:
        raise BadRecord(f"this pair has no {names[0]} answer. Add it, or remove the record.")
    side = _structured(fields[name])
    if not isinstance(side, str | list | dict):
        raise BadRecord(f"{name} must be text or messages, not {described(side)}. Mend or remove the record.")
    return side


def _prompt_name(fields: dict[str, Any], data: Data) -> str | None:
    if not data.column:
        return next((name for name in _PROMPT_FIELDS if _is_filled(fields.get(name))), None)
    if fields.get(plain_name(data.column)) is None:
        found = ", ".join(fields)[:200]
        raise BadRecord(f"there is no prompt in {data.column}. Found: {found}. Name its field in data.column.")
    return plain_name(data.column)


def _chat_pair(
    fields: dict[str, Any], name: str | None, prompt: Any, sides: list[Any], data: Data, notices: Notices
) -> ChatPair:
    shared = {field: fields[field] for field in (*_CHAT_FIELDS, "context") if field in fields}
    if name != "input" and "input" in fields:
        shared["input"] = fields["input"]
    if isinstance(prompt, dict):  # OpenAI's keeps its tools beside its messages
        shared = {field: prompt[field] for field in _CHAT_FIELDS if field in prompt} | shared
    chat = replace(data, kind="chat", column=None)
    prompt_turns = as_turns(prompt)
    conversations = []
    for side in sides:
        turns = as_turns(side)
        if turns and speaks_first(turns):
            record = {"messages": turns}
            if prompt_turns and name not in MAIN_FIELDS["chat"] and turns[: len(prompt_turns)] != prompt_turns:
                record = {"messages": [*prompt_turns, *turns]}
        elif name is None:
            raise BadRecord("these answers have no prompt. Add the field prompt, or name its field in data.column.")
        else:
            record = {PROMPT_FIELDS[0]: prompt, ANSWER_FIELDS[0]: side}
        conversations.append(conversation_of(shared | record, chat, notices))
    return _parted(*conversations, notices=notices)


def _parted(chosen: Conversation, rejected: Conversation, *, notices: Notices) -> ChatPair:
    both = list(zip(chosen.messages, rejected.messages, strict=False))
    first = next((index for index, (one, other) in enumerate(both) if one != other), len(both) - 1)
    if both and any(message["role"] != "assistant" for message in both[first]):
        notices.append((Notice.UNLIKE_PROMPTS, ""))
    sides = (side._replace(learned={index for index in side.learned if index >= first}) for side in (chosen, rejected))
    return ChatPair(*sides)

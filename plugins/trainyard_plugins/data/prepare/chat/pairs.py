"""Reads the usual shapes of a preference pair, as two texts or as two conversations."""

from typing import Any, NamedTuple

from trainyard.plan.data import Notice
from trainyard_plugins.data.prepare.chat.conversations import (
    Conversation,
    as_turns,
    conversation_of,
    decoded,
    roles_in,
    speaks_first,
)
from trainyard_plugins.data.prepare.chat.loss_marks import read_marks
from trainyard_plugins.data.prepare.records import PROMPT_FIELDS, BadRecord, Notices, checked_text, described

IS_CHAT = "is_chat"  # beside a record's roles: whether its file goes through the chat template
# Only a chat template knows where these go.
_CHAT_ROLES = ("system", "history", "tools", "documents", "chat_template_kwargs")


class TextPair(NamedTuple):
    prompt: str
    chosen: str
    rejected: str


class ChatPair(NamedTuple):
    """In each, the assistant's messages count from where the two part."""

    chosen: Conversation
    rejected: Conversation


def pair_of(fields: Any, notices: Notices) -> TextPair | ChatPair | None:
    """The fields have the names of their roles. Returns None for a record that is marked as left out."""
    if not isinstance(fields, dict):
        raise BadRecord(f"{described(fields)} is not a pair. Give it the fields prompt, chosen and rejected.")
    sides = [_side(fields, role) for role in ("chosen", "rejected")]
    is_wanted, unfollowed = read_marks(fields)
    notices += [(Notice.UNFOLLOWED_MARK, name) for name in (*unfollowed, "margin") if _is_filled(fields.get(name))]
    if not is_wanted:
        return None
    if sides[0] == sides[1]:
        notices.append((Notice.EQUAL_SIDES, ""))
    prompt = structured(fields.get("prompt"))
    if fields[IS_CHAT]:
        return _chat_pair(fields, prompt, sides, notices)
    notices.append((Notice.TEXT_PAIR, ""))
    if fields.get("input"):
        notices.append((Notice.PAIR_FIELD, "input"))
    return TextPair(*map(checked_text, (prompt or "", *sides)))


def is_for_a_template(fields: dict[str, Any], prompt_names: tuple[str, ...]) -> bool:
    is_question = any(name in PROMPT_FIELDS and name != "prompt" for name in prompt_names[:1])
    parts = (structured(fields.get(role)) for role in ("prompt", "chosen", "rejected"))
    has_messages = not all(isinstance(part, str | None) for part in parts)
    return is_question or has_messages or any(_is_filled(fields.get(role)) for role in (*_CHAT_ROLES, "images"))


def is_whole_conversation(side: Any) -> bool:
    turns = as_turns(structured(side))
    return bool(turns and speaks_first(turns))


def shares_a_start(chosen: Any, rejected: Any) -> bool:
    """Says whether two texts begin with the same word, as they do if each holds the prompt."""
    starts = [str(side).split(maxsplit=1)[:1] for side in (chosen, rejected) if isinstance(side, str)]
    return len(starts) == 2 and starts[0] == starts[1]


def _is_filled(value: Any) -> bool:
    return value not in (None, "", [], {})


def structured(value: Any) -> Any:
    """A table's cell holds messages as JSON text. An answer that happens to be JSON stays text."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    content = decoded(value) if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") else None
    first = content[0] if isinstance(content, list) and content else content
    is_message = isinstance(first, dict) and ("role" in first or first.keys() >= {"from", "value"})
    return content if is_message else value


def _side(fields: dict[str, Any], role: str) -> Any:
    side = structured(fields[role])
    if side is None:
        raise BadRecord(f"this pair has no {role} answer: it is null or NaN. Add it, or remove the record.")
    if not isinstance(side, str | list | dict):
        raise BadRecord(f"{role} must be text or messages, not {described(side)}. Mend or remove the record.")
    return side


def _chat_pair(fields: dict[str, Any], prompt: Any, sides: list[Any], notices: Notices) -> ChatPair:
    shared = _for_the_template(prompt) | {role: fields[role] for role in (*_CHAT_ROLES, "input") if role in fields}
    prompt_turns, chosen_turns = as_turns(prompt), as_turns(sides[0]) or []
    if not _is_filled(prompt) and is_whole_conversation(sides[0]):  # the other side may be its last answer alone
        roles = roles_in(chosen_turns)
        prompt = chosen_turns[: len(roles) - roles[::-1].index("user")] if "user" in roles else None
    conversations = []
    for side in sides:
        turns = as_turns(side)
        if turns and speaks_first(turns):
            record = {"messages": turns}
            if prompt_turns and not _repeats(turns, prompt_turns):
                record = {"messages": [*prompt_turns, *turns]}
        else:
            record = {"prompt": prompt, "answer": side}
        conversations.append(conversation_of(shared | _for_the_template(side) | record, notices))
    return _parted(*conversations, notices=notices)


def _repeats(turns: list[Any], prompt: list[Any]) -> bool:
    """Says whether a side has the prompt in it. Some data sets keep a copy of the chosen side under `messages`."""
    return turns[: len(prompt)] == prompt or (roles_in(prompt[-1:]) == ["assistant"] and turns[0] == prompt[0])


def _for_the_template(part: Any) -> dict[str, Any]:
    """A prompt or a side may be a record of its own, with its tools beside its messages."""
    return {role: part[role] for role in _CHAT_ROLES if role in part} if isinstance(part, dict) else {}


def _parted(chosen: Conversation, rejected: Conversation, *, notices: Notices) -> ChatPair:
    both = list(zip(chosen.messages, rejected.messages, strict=False))
    first = next((index for index, (one, other) in enumerate(both) if one != other), len(both) - 1)
    if both and any(message["role"] != "assistant" for message in both[first]):
        notices.append((Notice.UNLIKE_PROMPTS, ""))
    sides = (side._replace(learned={index for index in side.learned if index >= first}) for side in (chosen, rejected))
    return ChatPair(*sides)

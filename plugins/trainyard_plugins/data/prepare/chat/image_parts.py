"""Gives each image of a conversation a part of its own in a message, which is how templates take it."""

import re
from typing import Any

from trainyard_plugins.data.prepare.chat.conversations import Conversation, Message, decoded
from trainyard_plugins.data.prepare.image_sources import source_in
from trainyard_plugins.data.prepare.records import BadRecord

MARK = "<image>"
# LLaVA's line break beside a mark belongs to its template.
_MARK = re.compile(rf"{MARK}\n?|\n{MARK}\Z")
_TYPES = ("image", "image_url", "input_image")


def _is_image(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return part["type"] in _TYPES if "type" in part else any(part.get(name) for name in _TYPES)


def _listed(beside: Any) -> list[Any]:
    beside = decoded(beside) if isinstance(beside, str) and beside.startswith("[") else beside
    return [one for one in (beside if isinstance(beside, list) else [beside]) if one not in (None, "")]


def with_image_parts(conversation: Conversation, beside: Any) -> tuple[Conversation, list[Any]]:
    """Returns the images' sources too, in order. Those beside the messages go to the marks, or else first."""
    waiting = _listed(beside)
    contents = (message.get("content") for message in conversation.messages)
    has_parts = any(any(map(_is_image, content)) for content in contents if isinstance(content, list))
    if not (waiting or has_parts or any(message.get("images") for message in conversation.messages)):
        return conversation, []
    messages, sources = list[Message](), list[Any]()
    for number, message in enumerate(conversation.messages, 1):
        parts = _parts(message)
        own = [source_in(part) for part in parts if _is_image(part)]
        if own and message["role"] == "assistant":
            raise BadRecord(f"message {number} is an answer with an image, which the model cannot make. Remove it.")
        sources += own
        plain = [{"type": "image"} if _is_image(part) else part for part in parts]
        messages.append({**message, "content": plain, "images": None} if own else message)
    places = sources.count(None)
    if waiting and not sources:
        first = next((number for number, message in enumerate(messages) if message["role"] == "user"), 0)
        messages[first] = {
            **messages[first],
            "content": [*[{"type": "image"}] * len(waiting), *_parts(messages[first])],
        }
        sources = [None] * len(waiting)
    elif places != len(waiting) and waiting != sources:
        raise BadRecord(
            f"there are {len(waiting)} image(s) beside the messages, and {places} mark(s) or empty part(s) for them. "
            f"Give each image one {MARK}."
        )
    messages = [{name: value for name, value in message.items() if name != "images"} for message in messages]
    return conversation._replace(messages=messages), [source or waiting.pop(0) for source in sources]


def _parts(message: Message) -> list[Any]:
    """Ollama keeps a message's images in a field of the message."""
    content = message.get("content") or []
    parts = [{"type": "image", "image": image} for image in _listed(message.get("images"))]
    for part in content if isinstance(content, list) else [content]:
        text: Any = part.get("text", part.get("value")) if isinstance(part, dict) and not _is_image(part) else part
        is_text = isinstance(text, str) and (text is part or part.get("type", "text") in ("text", "input_text"))
        if not is_text:
            parts.append(part)
            continue
        for number, piece in enumerate([text] if message["role"] == "assistant" else _MARK.split(text)):
            parts += [{"type": "image"}] * bool(number) + [{"type": "text", "text": piece}] * bool(piece)
    return parts

"""Templates disagree on the form of a message. These are the other forms in which a conversation may be tried."""

import json
from collections.abc import Iterator
from typing import Any

from trainyard_plugins.data.prepare.chat.conversations import REASONING_FIELDS, Conversation, Message, function_of

_USUAL_ROLES = {"developer": "system", "function": "tool", "ipython": "tool", "observation": "tool"}
_BESIDE_A_CONTENT = ("tool_calls", "tool_responses", "function_calls", "tools", "functions", *REASONING_FIELDS)


def forms_of(conversation: Conversation) -> Iterator[Conversation]:
    """Yields the conversation as the record gives it, and then each form that differs."""
    yield conversation
    plain = conversation._replace(messages=[_plain(message) for message in conversation.messages])
    nested = plain._replace(messages=[_with_nested_calls(message) for message in plain.messages])
    if "tools" in plain.arguments:
        nested = nested._replace(arguments={**plain.arguments, "tools": list(map(_nested, plain.arguments["tools"]))})
    spelt = [
        {"role": "assistant", "content": conversation.spelt_calls[index]} if index in conversation.spelt_calls else m
        for index, m in enumerate(plain.messages)
    ]
    tried = [conversation]
    for form in (
        plain,
        nested,
        conversation._replace(messages=[_with_arguments_as_text(message) for message in conversation.messages]),
        nested._replace(messages=[_with_arguments_as_text(message) for message in nested.messages]),
        plain._replace(messages=[_with_parts(message) for message in plain.messages]),
        plain._replace(messages=spelt),
    ):
        if form not in tried:
            tried.append(form)
            yield form


def in_doubt(conversation: Conversation) -> set[int]:
    """Returns the messages that a template may pass over in one form and show in another."""
    messages = conversation.messages
    unusual = {i for i, m in enumerate(messages) if m["role"] in _USUAL_ROLES or isinstance(m.get("content"), list)}
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    return {*unusual, *questions[-1:], *conversation.spelt_calls}


def _plain(message: Message) -> Message:
    """Gives a message one of the four usual roles, and one text as its content."""
    plain = {**message, "role": _USUAL_ROLES.get(message["role"], message["role"])}
    if not message.keys().isdisjoint(_BESIDE_A_CONTENT):
        plain.setdefault("content", "")
    content = plain.get("content")
    if isinstance(content, list):
        texts, traces = _texts_in(content, ("text",)), _texts_in(content, REASONING_FIELDS)
        if len(texts) + len(traces) == len(content):
            plain["content"] = "".join(texts)
            if traces:
                plain["reasoning_content"] = "".join(traces)
    if isinstance(plain.get("content"), list | dict) and plain["role"] == "tool":
        plain["content"] = json.dumps(content, ensure_ascii=False)
    return plain


def _texts_in(parts: list[Any], kinds: tuple[str, ...]) -> list[str]:
    chosen = [part for part in parts if isinstance(part, dict) and part.get("type", "text") in kinds]
    texts = [part.get("text", part.get(part.get("type"))) for part in chosen]
    return [text for text in texts if isinstance(text, str)]


def _nested(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in call_or_tool:
        return {"type": "function", **call_or_tool}
    return {"type": "function", "function": call_or_tool}


def _with_nested_calls(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    return {**message, "tool_calls": [_nested(call) for call in message["tool_calls"]]}


def _with_arguments_as_text(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls") or ():
        function = function_of(call)
        arguments = function.get("arguments", {})
        text = arguments if isinstance(arguments, str) else getattr(arguments, "text", None)
        changed = {**function, "arguments": text or json.dumps(arguments, ensure_ascii=False)}
        calls.append(changed if function is call else {**call, "function": changed})
    return {**message, "tool_calls": calls} if calls else message


def _with_parts(message: Message) -> Message:
    if not isinstance(message.get("content"), str):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}

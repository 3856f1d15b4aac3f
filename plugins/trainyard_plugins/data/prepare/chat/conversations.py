"""Turns OpenAI, ShareGPT and Alpaca records into the messages and arguments that chat templates take."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from trainyard.plan.data import Notice
from trainyard_plugins.data.prepare.chat.loss_marks import marks_on_parts, read_marks, refuse_media
from trainyard_plugins.data.prepare.records import (
    MISPLACED_FIELDS,
    BadRecord,
    Notices,
    by_plain_name,
    described,
    is_nan,
    plain_name,
)

Message = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    "system": "system", "developer": "developer",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant",
    "function_call": "call", "tool_call": "call",
    "tool": "tool", "tool_response": "tool", "function_response": "tool", "observation": "tool",
    "function": "function", "ipython": "ipython",
}  # fmt: skip
_USUAL_ROLES = ("system", "user", "assistant", "tool")
# ms-swift and XTuner keep a whole exchange in one object.
_SPEAKERS = {"system": "system", "human": "user", "user": "user", "input": "user"}
_SPEAKERS |= {"assistant": "assistant", "gpt": "assistant", "bot": "assistant", "output": "assistant"}
_CONTENT_FIELDS = ("content", "value", "text")
_USUAL_FIELDS = ("name", "tool_calls", "tool_call_id", *REASONING_FIELDS)
_CALL_TAG = re.compile("</?tool_call>")
# These would steer transformers itself, not the template.
_NOT_FOR_TEMPLATES = frozenset((
    "messages", "conversation", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize",
    "return_assistant_tokens_mask", "sanitize_control_tokens",
))  # fmt: skip


class Conversation(NamedTuple):
    messages: list[Message]
    learned: set[int]  # the assistant's messages that are not marked as left out
    arguments: dict[str, Any]  # for the template: tools, documents and the record's own
    spelt_calls: dict[int, str]  # the text of each message that was read from a function turn


class _DecodedArguments(dict[str, Any]):
    """A call's arguments that came as JSON text, with that text."""

    text: str


def without_system(given: Conversation) -> Conversation:
    kept = [index for index, message in enumerate(given.messages) if message["role"] != "system"]
    return given._replace(
        messages=[given.messages[index] for index in kept],
        learned={kept.index(index) for index in given.learned},
        spelt_calls={kept.index(index): text for index, text in given.spelt_calls.items()},
    )


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """Returns the part of a call or a tool that has its name."""
    function = call.get("function")
    return function if isinstance(function, dict) else call


def conversation_of(value: Any, notices: Notices) -> Conversation:
    """`value` is a list of messages, or has its fields under the names of their roles."""
    if not isinstance(value, dict | list):
        raise BadRecord(f"{described(value)} is not a conversation. For plain text, use data=text.")
    fields = value if isinstance(value, dict) else {"messages": value}
    conversation = Conversation([], set(), _arguments(fields), {})
    prompt, answers = _turns(fields, notices)
    prompt = prompt and _single_turns(prompt)
    turns = prompt + _single_turns(answers)

    # NeMo names the speakers that are not learned.
    speakers = str(fields["mask"]).split(",") if "mask" in fields else ()
    masked = {_ROLES.get(plain_name(speaker)) for speaker in speakers} - {None}
    wanted, unfollowed = read_marks({**fields, "mask": "assistant" in masked} if masked else fields)
    notices += [(Notice.UNFOLLOWED_MARK, name) for name in unfollowed]
    unread = [name for name in MISPLACED_FIELDS if fields.get(name) not in (None, "")]
    system = fields.get("system")
    if system and turns:
        first = _message(turns[0], 1, [])[0]
        if first["role"] not in ("system", "developer"):
            conversation.messages.append({"role": "system", "content": text_of(system, "system")})
        elif first.get("content") != system:
            unread.append("system")
    notices += [(Notice.UNREAD_FIELD, name) for name in unread]

    for number, turn in enumerate(turns, 1):
        message, is_wanted = _message(turn, number, notices)
        _append(conversation, message, wanted and is_wanted and number > len(prompt), notices)
    if _has_stray_nulls(conversation):
        notices.append((Notice.NULL_ARGUMENT, ""))
    return conversation


def decoded(value: Any) -> Any:
    """Decodes JSON text, which is how a table's cell holds a list. Any other value stays as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _arguments(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.keys().isdisjoint(("chat_template_kwargs", "tools", "documents")):
        return {}
    own = decoded(fields.get("chat_template_kwargs")) or {}
    if not isinstance(own, dict):
        raise BadRecord(f"chat_template_kwargs must be an object, not {described(own)}. Mend or remove it.")
    if not _NOT_FOR_TEMPLATES.isdisjoint(own):
        raise BadRecord(f"chat_template_kwargs cannot set {min(_NOT_FOR_TEMPLATES.intersection(own))}. Remove that.")
    arguments = dict(own)
    tools = decoded(arguments.pop("tools", None) or fields.get("tools"))
    if tools:
        arguments["tools"] = [decoded(tool) for tool in (tools if isinstance(tools, list) else [tools])]
        if not all(isinstance(tool, dict) for tool in arguments["tools"]):
            raise BadRecord(f"tools must be a list of JSON schemas, not {described(tools)}. Mend or remove it.")
    documents = decoded(fields.get("documents"))
    if documents and isinstance(documents, list) and all(isinstance(document, dict) for document in documents):
        arguments.setdefault("documents", documents)
    return arguments


def _first_present(names: tuple[str, ...], fields: dict[str, Any]) -> str | None:
    """Returns the first of the names that has a value, or else the first that is there at all."""
    present = [name for name in names if name in fields]
    filled = [name for name in present if fields[name] is not None]
    return next(iter(filled or present), None)


def _turns(fields: dict[str, Any], notices: Notices) -> tuple[list[Any], list[Any]]:
    """Returns the turns that are only a prompt, and those that follow them."""
    if "messages" not in fields:
        return _from_pair(fields, fields["answer"], notices)
    if fields["messages"] in (None, ""):
        return [], []
    turns = decoded(fields["messages"])
    if "prompt" in fields and not _opens_a_conversation(turns):
        return _from_pair(fields, fields["messages"], notices)
    if not isinstance(turns, list):
        raise BadRecord(f"the messages must be a list, not {described(turns)}. Mend or remove the record.")
    return [], turns


def _single_turns(turns: list[Any]) -> list[Any]:
    single: list[Any] = []
    for turn in map(decoded, turns):
        if isinstance(turn, dict) and "role" not in turn and turn and turn.keys() <= _SPEAKERS.keys():
            spoken = [name for name in _SPEAKERS if name in turn and (name != "system" or turn[name])]
            single += [{"role": _SPEAKERS[name], "content": turn[name]} for name in spoken] or [turn]
        else:
            single.append(turn)
    return single


def roles_in(turns: list[Any]) -> list[str]:
    return [_message(turn, number, [])[0]["role"] for number, turn in enumerate(_single_turns(turns), 1)]


def _opens_a_conversation(turns: Any) -> bool:
    return isinstance(turns, list) and (not turns or "user" in roles_in(turns))


def ends_with_answer(messages: Any) -> bool:
    turns = decoded(messages)
    return not isinstance(turns, list) or roles_in(turns[-1:])[-1:] != ["user"]


def speaks_first(turns: list[Any]) -> bool:
    """Says whether these turns start with a prompt, and not with an answer."""
    return _message(_single_turns(turns[:1])[0], 1, [])[0]["role"] not in ("assistant", "call")


def as_turns(value: Any) -> list[Any] | None:
    """Returns the messages that a prompt or an answer holds, or None if it is a text."""
    if isinstance(value, dict):
        return value["messages"] if isinstance(value.get("messages"), list) else [value]
    is_parts = isinstance(value, list) and any(isinstance(part, dict) and "type" in part for part in value[:1])
    return value if isinstance(value, list) and not (is_parts and "role" not in value[0]) else None


def _from_pair(fields: dict[str, Any], given: Any, notices: Notices) -> tuple[list[Any], list[Any]]:
    answer = as_turns(given)
    if answer is None:
        answer = [{"role": "assistant", "content": text_of(given, "the answer")}]
    prompt = as_turns(fields["prompt"])
    if prompt is not None:
        notices += [(Notice.UNREAD_FIELD, role) for role in ("input", "history") if fields.get(role)]
        return prompt, answer
    parts = [text_of(fields.get(role), f"the {role}") for role in ("prompt", "input")]
    history = decoded(fields.get("history")) or []
    if not isinstance(history, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in history):
        raise BadRecord("history must be a list of [prompt, answer] pairs. Mend or remove it.")
    texts = [*(text for pair in history for text in pair), "\n\n".join(part for part in parts if part.strip())]
    turns = [{"role": "assistant" if place % 2 else "user", "content": text} for place, text in enumerate(texts)]
    return [], turns + answer


def _message(turn: Any, number: int, notices: Notices) -> tuple[Message, bool]:
    """Returns a message with every field that is not null, and whether its marks leave it in the loss."""
    if not isinstance(turn, dict):
        raise BadRecord(f"message {number} is {described(turn)}. Give it a role and a content.")
    if turn.keys() == {"role", "content"} and turn["role"] in _USUAL_ROLES and isinstance(turn["content"], str):
        return dict(turn), True  # most messages, with nothing to look for
    fields = by_plain_name(turn)
    speaker = fields.get("role") or fields.get("from")
    if not isinstance(speaker, str):
        raise BadRecord(f"message {number} has the role {described(speaker)}. Use system, user, assistant or tool.")
    if len(fields) == 1:
        raise BadRecord(f"message {number} has no content. Add it, or remove the message.")
    role = _ROLES.get(plain_name(speaker), speaker)
    if plain_name(speaker) not in _ROLES:
        notices.append((Notice.UNKNOWN_ROLE, speaker[:40]))

    message: Message = {"role": role}
    content_name = _first_present(_CONTENT_FIELDS, fields)
    content = fields[content_name] if content_name else None
    if isinstance(content, list):
        message |= _from_parts(content)
    elif isinstance(content, dict):
        message["content"] = content
    elif content is not None:
        message["content"] = text_of(content, f"message {number}")
    for name, value in turn.items():
        plain = plain_name(name)
        if value is not None and not is_nan(value) and plain not in ("role", "from", content_name):
            message[plain if plain in _USUAL_FIELDS else name] = value
    calls = decoded(message.pop("tool_calls", None) or fields.get("function_call"))
    if calls:
        message["tool_calls"] = [_tool_call(call, number) for call in (calls if isinstance(calls, list) else [calls])]
    elif content_name:
        message.setdefault("content", "")
    if content is None and role in ("user", "assistant") and not any(map(message.get, _USUAL_FIELDS[1:])):
        notices.append((Notice.NO_PROMPT if role == "user" else Notice.NO_ANSWER, f"message {number}"))

    refuse_media({**fields, "content": content}, f"message {number}")
    wanted, unfollowed = read_marks(fields, can_be_learned=role in ("assistant", "call"))
    if role in ("assistant", "call"):
        unfollowed += marks_on_parts(content)
    notices += [(Notice.UNFOLLOWED_MARK, name) for name in unfollowed]
    return message, wanted


def _from_parts(parts: list[Any]) -> Message:
    """Returns the fields for a list of parts. No template reads those that keep their text in `value` or `content`."""
    if len(parts) == 1 and _is_text_part(parts[0]):
        return {"content": parts[0]["text"]}
    texts: dict[str, list[str]] = {"text": [], "reasoning": [], "tool_call": []}
    for part in parts:
        text = part.get("value", part.get("content")) if isinstance(part, dict) else None
        if not isinstance(text, str) or str(part.get("type")) not in texts:
            return {"content": parts}
        texts[part["type"]].append(text)
    calls = [_calls_in(text) for text in texts["tool_call"]]
    if not all(calls):
        raise BadRecord("a tool_call part is not JSON with a name and arguments. Mend or remove the record.")
    fields: Message = {"content": "".join(texts["text"]), "tool_calls": [call for some in calls for call in some]}
    if texts["reasoning"]:
        fields["reasoning_content"] = "".join(texts["reasoning"])
    return fields


def _append(conversation: Conversation, message: Message, wanted: bool, notices: Notices) -> None:
    """Adds a message. A function turn becomes tool calls, of the assistant's message just before it if there is one."""
    messages, learned, _, spelt_calls = conversation
    if message["role"] == "call":
        spelt = message.get("content", "")
        spelt = spelt if isinstance(spelt, str) else json.dumps(spelt, ensure_ascii=False)
        reasoning, tag, rest = spelt.rpartition("</think>")
        calls = _calls_in(rest)
        message = {**message, "role": "assistant", "content": spelt}
        if not calls:
            notices.append((Notice.CALL_AS_TEXT, ""))
        else:
            del message["content"]
            last = len(messages) - 1
            if messages and messages[last]["role"] == "assistant" and (last in learned) == wanted and not tag:
                message = messages.pop()
                spelt = "\n".join(filter(None, [spelt_calls.get(last) or str(message.get("content", "")), spelt]))
            elif tag:
                message["content"] = reasoning + tag
            message["tool_calls"] = [*message.get("tool_calls", ()), *calls]
            spelt_calls[len(messages)] = spelt
    if message["role"] == "assistant" and wanted:
        learned.add(len(messages))
    messages.append(message)


def _calls_in(text: str) -> list[dict[str, Any]]:
    """Reads a function turn: a call or a list of calls as JSON, perhaps between tags. Other text gives none."""
    values = [decoded(piece) for piece in _CALL_TAG.split(text) if piece.strip()]
    calls = [call for value in values for call in (value if isinstance(value, list) else [value])]
    if not all(isinstance(call, dict) and isinstance(function_of(call).get("name"), str) for call in calls):
        return []
    return [_tool_call({"type": "function", "function": function_of(call)}, 0) for call in calls]


def _tool_call(call: Any, number: int) -> dict[str, Any]:
    """OpenAI keeps the arguments as JSON text, and most templates expect them decoded."""
    call = decoded(call)
    if not isinstance(call, dict) or not isinstance(function_of(call).get("name"), str):
        raise BadRecord(f"message {number} has a tool call with no name: {described(call)}. Name its function.")
    function = function_of(call)
    text = function.get("arguments")
    values = decoded(text)
    if not isinstance(text, str) or not isinstance(values, dict):
        return call
    arguments = _DecodedArguments(values)
    arguments.text = text
    changed = {**function, "arguments": arguments}
    return changed if function is call else {**call, "function": changed}


def _has_stray_nulls(conversation: Conversation) -> bool:
    """Says whether a call has a null that its tool does not declare, as in a file that was once Parquet."""
    for message in conversation.messages:
        for function in map(function_of, message.get("tool_calls", ())):
            arguments = function.get("arguments")
            if type(arguments) is dict and None in arguments.values():
                declared = _declared_arguments(function["name"], conversation.arguments.get("tools", []))
                if any(value is None and not declared.get(name) for name, value in arguments.items()):
                    return True
    return False


def _declared_arguments(name: str, tools: list[dict[str, Any]]) -> dict[str, Any]:
    for function in map(function_of, tools):
        parameters = function.get("parameters")
        if function.get("name") == name and isinstance(parameters, dict):
            properties = parameters.get("properties")
            return properties if isinstance(properties, dict) else parameters
    return {}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and part.get("type") not in REASONING_FIELDS


def text_of(content: Any, name: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, int | float) and not isinstance(content, bool):
        return str(content)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return "".join(part["text"] for part in content)
    refuse_media({"content": content}, name, takes_images=False)
    raise BadRecord(f"{name} must be text, not {described(content)}. Mend or remove the record.")

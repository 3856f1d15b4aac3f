"""Finds where a template puts each text of a conversation, by rendering a copy whose texts lie between markers.

A marker is all digits, so that it survives whatever escapes, quotes or changes the case of a text.
"""

import re
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from trainyard_plugins.data.prepare.chat.conversations import REASONING_FIELDS, Message, function_of
from trainyard_plugins.data.tokenizers import Span

_PREFIX = "730591846202"
_MARKER = re.compile(_PREFIX + "([0-9]{7})([01])")
_BLOCK, PROBE = 9_999_999, 9_999_998  # numbers that no text has
_THINK_TAG = re.compile("(</?think>)")
_LEADING_TAG, _TRAILING_TAG = re.compile(r"<[^\s<>]+>\s*"), re.compile(r"<[^\s<>]+>\Z")
_NOT_TEXT = ("role", "type", "id", "tool_call_id")
Kind = Literal["input", "answer", "reasoning", "call"]


def between_markers(text: str, number: int) -> str:
    return f"{_PREFIX}{number:07}0{text}{_PREFIX}{number:07}1"


BLOCK_START, BLOCK_END = between_markers(" ", _BLOCK).split()


class Part(NamedTuple):
    """One text of a message. An input is any text that the assistant did not write. A call's text is its name."""

    message: int
    kind: Kind
    text: str


class Point(NamedTuple):
    """Where a part starts or ends in the rendered text."""

    position: int
    part: int
    ends: bool


class MarkedText(NamedTuple):
    text: str
    points: list[Point]
    blocks: list[Span]  # the template's generation blocks

    def after(self, part: int, ends: bool = True) -> str | None:
        """Returns the text that follows the last such point, if there is one."""
        positions = [point.position for point in self.points if (point.part, point.ends) == (part, ends)]
        return self.text[positions[-1] :] if positions else None


class MarkedMessages:
    def __init__(self, messages: list[Message], by_arguments: bool = False) -> None:
        """A call is marked at its name or, for a template that prints no name, at its first argument."""
        self.parts, self._by_arguments = list[Part](), by_arguments
        self.messages = [self._message(index, message) for index, message in enumerate(messages)]

    def locate(self, rendered: str) -> MarkedText:
        """Takes the markers out of a rendering. Where the assistant's text is repeated, the first place counts."""
        first, *rest = _MARKER.split(rendered)
        pieces = [first, *rest[2::3]]
        points, edges, seen = list[Point](), list[int](), set[tuple[int, bool]]()
        for position, digits, side in zip(accumulate(map(len, pieces)), rest[::3], rest[1::3], strict=False):
            number, ends = int(digits), side == "1"
            if number == _BLOCK:
                edges.append(position)
            elif number == PROBE or (number < len(self.parts) and self.parts[number].kind == "input"):
                points.append(Point(position, number, ends))
            elif number < len(self.parts) and (number, ends) not in seen:
                points.append(Point(position, number, ends))
                seen.add((number, ends))
        return MarkedText("".join(pieces), points, list(zip(edges[::2], edges[1::2], strict=False)))

    def _message(self, index: int, message: Message) -> Message:
        marked, by_assistant = dict(message), message["role"] == "assistant"
        count = len(self.parts)
        if "content" in message:
            marked["content"] = self._value(message["content"], index, "answer" if by_assistant else "input")
        if by_assistant:
            traces = dict[str, Any]()  # one trace may be given under several names
            for name in (*REASONING_FIELDS, "tool_plan"):
                if message.get(name):
                    trace = str(message[name])
                    marked[name] = traces.get(trace) or self._value(message[name], index, "reasoning")
                    traces[trace] = marked[name]
            if message.get("tool_calls"):
                marked["tool_calls"] = [self._call(call, index) for call in message["tool_calls"]]
            if message.get("tool_responses"):
                marked["tool_responses"] = self._value(message["tool_responses"], index, "input")
            if message.get("function_calls"):
                marked["function_calls"] = self._value(message["function_calls"], index, "call")
        if len(self.parts) == count and "content" not in message:  # its text is in a field that only a template knows
            unknown = {name: value for name, value in message.items() if name != "name"}
            return marked | self._value(unknown, index, "answer" if by_assistant else "input")
        return marked

    def _call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        function = function_of(call)
        marked, arguments = dict(function), function.get("arguments")
        if self._by_arguments and arguments and isinstance(arguments, str):
            marked["arguments"] = self._text(arguments, index, "call")
        elif self._by_arguments and arguments and isinstance(arguments, dict):
            (key, value), *rest = arguments.items()
            if isinstance(value, str) and value.strip():
                marked["arguments"] = {key: self._text(value, index, "call"), **dict(rest)}
            else:
                marked["arguments"] = {self._text(str(key), index, "call"): value, **dict(rest)}
        else:
            marked["name"] = self._text(function["name"], index, "call")
        return marked if function is call else {**call, "function": marked}

    def _value(self, value: Any, index: int, kind: Kind) -> Any:
        if isinstance(value, str):
            return self._answer(value, index) if kind == "answer" else self._text(value, index, kind)
        if isinstance(value, list):
            return [self._value(item, index, kind) for item in value]
        if isinstance(value, dict):
            if kind == "answer" and value.get("type") in REASONING_FIELDS:
                kind = "reasoning"
            return {name: v if name in _NOT_TEXT else self._value(v, index, kind) for name, v in value.items()}
        return value

    def _answer(self, text: str, index: int) -> str:
        """Marks the reasoning within an answer on its own, as templates cut answers at these tags."""
        reasoning, tag, answer = text.rpartition("</think>")
        if not tag:
            opening = "<think>" if text.startswith("<think>") else ""
            return opening + self._text(text.removeprefix(opening), index, "answer")
        pieces = _THINK_TAG.split(reasoning)
        pieces[::2] = [self._text(piece, index, "reasoning") for piece in pieces[::2]]
        return "".join(pieces) + tag + self._text(answer, index, "answer")

    def _text(self, text: str, index: int, kind: Kind) -> str:
        """Leaves outside the markers what a template may trim or test for: white space, and an input's outer tags."""
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        if kind == "input" and text.startswith("<", start):
            leading, trailing = _LEADING_TAG.match(text, start), _TRAILING_TAG.search(text, start, end)
            if leading and trailing and leading.end() < trailing.start():
                start, end = leading.end(), len(text[: trailing.start()].rstrip())
        if start >= end:
            return text
        self.parts.append(Part(index, kind, text[start:end]))
        return text[:start] + between_markers(text[start:end], len(self.parts) - 1) + text[end:]

"""Renders a conversation once, and works out what of the text is learned and what the template left out."""

import json
from bisect import bisect_right
from collections.abc import Collection, Iterator
from operator import itemgetter
from typing import Any

from trainyard_plugins.data.prepare.chat.alignment import aligned
from trainyard_plugins.data.prepare.chat.conversations import Message, function_of
from trainyard_plugins.data.prepare.chat.markers import MarkedMessages, MarkedText, Part
from trainyard_plugins.data.prepare.chat.template import ChatTemplate
from trainyard_plugins.data.prepare.chat.turns import Memory, Turn, TurnFinder
from trainyard_plugins.data.prepare.records import checked_text
from trainyard_plugins.data.prepare.special_tokens import SpecialTokens
from trainyard_plugins.data.tokenizers import Span


class Rendering:
    def __init__(
        self,
        template: ChatTemplate,
        special: SpecialTokens,
        memory: Memory,
        messages: list[Message],
        arguments: dict[str, Any],
    ) -> None:
        self.text = checked_text(template.render(messages, arguments))
        marked, located = _marked_layout(template, messages, arguments)
        located = aligned(located, self.text)
        self.messages, self.parts, self._blocks = messages, marked.parts, located.blocks
        self.shown = {marked.parts[point.part].message for point in located.points}  # messages with a text in it
        self.inputs, self._places, starts = list[Span](), dict[int, Span](), dict[int, int]()
        for position, part, ends in located.points:
            if not ends:
                starts[part] = position
            elif part in starts:
                self._places[part] = (starts.pop(part), position)
                if self.parts[part].kind == "input":
                    self.inputs.append(self._places[part])
        turns = TurnFinder(template, special, memory, marked, arguments, located).turns()
        limits = [turn.start for turn in turns[1:]] + [len(self.text)]
        self.turns = [self._with_its_block(turn, limit) for turn, limit in zip(turns, limits, strict=False)]
        self.rendered_length = len(self.text)  # of the text that is the template's own
        if turns and not turns[-1].stop and turns[-1].message == len(messages) - 1 and special.end:
            last = self.turns.pop()  # the model must still learn to stop
            self.text, self.rendered_length = self.text[: last.end] + special.end, last.end
            self.turns.append(last._replace(end=len(self.text), stop=special.end))

    def _with_its_block(self, turn: Turn, limit: int) -> Turn:
        """Extends a turn that has no stop token to the end of its generation block."""
        place = bisect_right(self._blocks, turn.end, key=itemgetter(0))
        if turn.stop or not place:
            return turn
        return turn._replace(end=max(turn.end, min(self._blocks[place - 1][1], limit)))

    def learned_spans(self, turn: Turn) -> list[Span]:
        """Returns a turn whole or, in a template with generation blocks, what they hold of it and its stop token."""
        if not self._blocks:
            return [(turn.start, turn.end)]
        spans = list[Span]()
        for place in range(bisect_right(self._blocks, turn.start, key=itemgetter(1)), len(self._blocks)):
            start, end = self._blocks[place]
            if start >= turn.end:
                break
            if spans and spans[-1][1] == start:
                start = spans.pop()[0]
            spans.append((max(start, turn.start), min(end, turn.end)))
        if spans and spans[-1][1] < turn.end:
            stop = turn.end - len(turn.stop)
            spans.append((stop if self.text[spans[-1][1] : stop].strip() else spans[-1][1], turn.end))
        return spans

    def unlearned(self, messages: Collection[int]) -> Iterator[Part]:
        """Yields the texts of these assistant messages that the learned spans do not hold whole."""
        spans = {index: list[Span]() for index in messages}
        for turn in self.turns:
            if turn.message in spans:
                spans[turn.message] += self.learned_spans(turn)
        for number, part in enumerate(self.parts):
            if part.kind != "input" and part.message in spans and not self._holds(number, spans[part.message]):
                yield part

    def _holds(self, number: int, spans: list[Span]) -> bool:
        if number not in self._places:
            return False
        (start, end), part = self._places[number], self.parts[number]
        if not any(first <= start and end <= last for first, last in spans):
            return False
        if part.kind == "call":
            return _shows_arguments(self.messages[part.message], part.text, self.text[spans[0][0] : spans[-1][1]])
        # A template may escape a text or change its white space, and neither loses anything.
        return end - start >= len(part.text) or _letters(self.text[start:end]) >= _letters(part.text)


def _marked_layout(
    template: ChatTemplate, messages: list[Message], arguments: dict[str, Any]
) -> tuple[MarkedMessages, MarkedText]:
    def attempt(by_arguments: bool) -> tuple[MarkedMessages, MarkedText]:
        marked = MarkedMessages(messages, by_arguments)
        return marked, marked.locate(template.render(marked.messages, arguments, mark_blocks=True))

    marked, located = attempt(by_arguments=False)
    calls = {number for number, part in enumerate(marked.parts) if part.kind == "call"}
    if calls and calls.isdisjoint(point.part for point in located.points) and "arguments" in template.source(arguments):
        return attempt(by_arguments=True)
    return marked, located


def _letters(text: str) -> int:
    return sum(map(len, text.split()))


def _shows_arguments(message: Message, name: str, text: str) -> bool:
    for function in map(function_of, message.get("tool_calls", ())):
        if function["name"] == name and isinstance(function.get("arguments"), dict):
            for key, value in function["arguments"].items():
                if key not in text and json.dumps(key) not in text and str(value) not in text:
                    return False
    return True

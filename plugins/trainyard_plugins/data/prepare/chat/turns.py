"""Finds where the assistant's turns start and stop in a rendered conversation.

A turn starts where the generation prompt for it ends. It stops at the token that the template puts after it whether
or not the conversation goes on. Both are asked of the template, and the answers are remembered.
"""

import re
from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any, NamedTuple, TypeVar

from trainyard_plugins.data.prepare.chat.alignment import common_length
from trainyard_plugins.data.prepare.chat.conversations import Message
from trainyard_plugins.data.prepare.chat.markers import PROBE, MarkedMessages, MarkedText, Point, between_markers
from trainyard_plugins.data.prepare.chat.template import ChatTemplate, TemplateRefuses
from trainyard_plugins.data.prepare.special_tokens import SpecialTokens

_MOST_REMEMBERED = 4096
_LONGEST_REMEMBERED_GAP = 1000
_MOST_MESSAGES_IN_A_PROBE = 32
_FIRST_WORD = re.compile(r"\s*(<[^<>]*>|\S+)")
T = TypeVar("T")


class Turn(NamedTuple):
    """What the assistant writes in one go. A message has two if the template puts a tool's result inside it."""

    message: int
    start: int
    end: int  # past the stop token
    stop: str  # empty if nothing ends the turn; it may be a tag that is no token of this tokenizer


class _Endings(NamedTuple):
    """What a template puts after a plain answer."""

    at_the_end: str
    before_a_question: str
    stops: frozenset[str]
    is_open: bool  # nothing closes an answer, so the next message's first token has to stop it
    always_prompts: bool  # the generation prompt follows even when it is not asked for


class Memory:
    """Remembers what a template did, within a bound."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def recall(self, question: Hashable, find_out: Callable[[], T]) -> T:
        if question not in self._known:
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            answer = self._known[question] = find_out()
            return answer
        return self._known[question]


class TurnFinder:
    """Finds the turns of one conversation."""

    def __init__(
        self,
        template: ChatTemplate,
        special: SpecialTokens,
        memory: Memory,
        marked: MarkedMessages,
        arguments: dict[str, Any],
        located: MarkedText,
    ) -> None:
        self.template, self.special, self.memory = template, special, memory
        self.marked, self.arguments, self.located = marked, arguments, located
        self.messages, self.source = marked.messages, template.source(arguments)
        self.takes_parts = isinstance(self.messages[0].get("content"), list)
        self.settings = (self.source, self.takes_parts, switches_in(arguments))

    def turns(self) -> list[Turn]:
        text, points, parts = self.located.text, self.located.points, self.marked.parts

        def author(place: int) -> int | None:
            part = parts[points[place].part]
            return None if part.kind == "input" else part.message

        turns = list[Turn]()
        for index, run in groupby(range(len(points)), author):
            if index is None:
                continue
            places = list(run)
            first, last = points[places[0]], points[places[-1]]
            before = points[places[0] - 1] if places[0] else None
            following = points[places[-1] + 1] if places[-1] + 1 < len(points) else None
            floor = before.position if before else 0
            start = floor + self._start(index, before, text[floor : first.position])
            gap = text[last.position : following.position if following else None]
            if parts[last.part].kind == "call":
                length, stop = self._end_of_call(index, last, gap)
            else:
                length, stop = self._end_of_text(gap, following)
            turns.append(Turn(index, max(start, turns[-1].end if turns else 0), last.position + length, stop))
        return turns

    def _start(self, index: int, before: Point | None, gap: str) -> int:
        """Returns how much of the gap before a turn's first text belongs to the prompt."""
        if len(gap) > _LONGEST_REMEMBERED_GAP:
            return self._prompt_length(index, before, gap)
        roles = tuple(message["role"] for message in self.messages[max(index - 1, 0) : index])
        question = ("start", self.settings, roles, before and self.marked.parts[before.part].message < index, gap)
        return self.memory.recall(question, lambda: self._prompt_length(index, before, gap))

    def _prompt_length(self, index: int, before: Point | None, gap: str) -> int:
        def after_the_last_text(located: MarkedText | None) -> str | None:
            return located and (located.after(before.part, before.ends) if before else located.text)

        history = self._history(index)
        prompt = after_the_last_text(self._probe(history, prompt=True)) if history else None
        length = common_length(prompt or "", gap)
        if prompt is None or length < len(prompt):
            length = self._past_the_cue(gap, length) or (len(gap) if prompt is None else length)
            opener = _FIRST_WORD.match(self._cue())
            if self.located.blocks and opener and opener[0] in gap[:length]:
                # The turn does not go on from its prompt, so its generation block says where it starts.
                length = gap.rindex(opener[0], 0, length) + opener.end()
        has_prompt = "add_generation_prompt" in self.source or self._endings().always_prompts
        if not has_prompt and not self.located.blocks:
            # With no prompt to go by, the heading that every answer gets is taken for one.
            answered = self._probe([*history, self._message("assistant")])
            heading = after_the_last_text(answered)
            if answered and heading:
                heading = heading.removesuffix(answered.after(PROBE, ends=False) or "")
                if heading[length:].strip():
                    length = max(length, common_length(heading, gap))
        cut = [tag.start() for tag in self.special.tags(gap) if tag.start() < length < tag.end()]
        return cut[0] if cut else length

    def _cue(self) -> str:
        """Returns what the generation prompt adds to a question."""
        question = [self._message("user")]
        bare, prompted = self._probe(question), self._probe(question, prompt=True)
        if not bare or not prompted:
            return ""
        shared = common_length(bare.text, prompted.text)
        starts = [tag.start() for tag in self.special.tags(prompted.text) if tag.start() < shared < tag.end()]
        return prompted.text[min([shared, *starts]) :]

    def _past_the_cue(self, gap: str, agreed: int) -> int | None:
        """Finds where the cue ends in a gap that differs from the prompt, perhaps before the cue begins."""
        cue = self._cue()
        first_word = _FIRST_WORD.match(cue)
        for size in range(len(cue), first_word.end() - 1 if first_word else len(cue), -1):
            found = gap.find(cue[:size], max(agreed - size, 0))
            if found >= 0:
                return found + size
        return None

    def _end_of_text(self, gap: str, following: Point | None) -> tuple[int, str]:
        """Returns how much of the gap after an answer the assistant writes, and its stop token."""
        endings, tags = self._endings(), self.special.tags(gap)
        known = [tag for tag in tags if tag[0] in endings.stops]
        direct = [tag for tag in _next_to(tags, gap, 0) if self.special.is_token(tag[0]) and tag[0] != "</think>"]
        is_last = following is None
        if endings.is_open:
            stops = direct + known
        elif following and self.marked.parts[following.part].kind != "input":
            stops = known  # any other token opens the assistant's next message
        else:
            stops = known + direct
        if stops:
            return stops[0].end(), stops[0][0]
        usual = endings.at_the_end if is_last else endings.before_a_question
        return (len(gap) - len(usual) if gap.endswith(usual) and (usual or is_last) else 0), ""

    def _end_of_call(self, index: int, name: Point, gap: str) -> tuple[int, str]:
        """Does the same for the gap after a call's name, which holds its arguments."""
        tokens = [tag for tag in self.special.tags(gap) if self.special.is_token(tag[0])]

        def place_of_the_stop() -> int | None:
            end, stop = self._ask_where_a_call_ends(index, name, gap)
            return next((place for place, tag in enumerate(tokens) if stop and tag.end() == end), None)

        roles = tuple(message["role"] for message in self.messages[index + 1 : index + 2])
        place = self.memory.recall(("call", self.settings, roles, *(tag[0] for tag in tokens)), place_of_the_stop)
        if place is None:
            return self._ask_where_a_call_ends(index, name, gap)
        return tokens[place].end(), tokens[place][0]

    def _ask_where_a_call_ends(self, index: int, name: Point, gap: str) -> tuple[int, str]:
        message = {field: value for field, value in self.messages[index].items() if field != "tool_responses"}
        if self._answer_ends.get(index, 0) > name.position:  # the template puts the words after the call's result
            message["content"] = ""
        ended = self._probe([*self._history(index), message])
        ending = ended and ended.after(name.part)
        shared = len(gap) if ending is None else common_length(ending, gap)
        endings, tags = self._endings(), self.special.tags(gap)
        inside = [tag for tag in tags if tag.end() <= shared]
        closing = [tag for tag in inside[-1:] if not gap[tag.end() : shared].strip(" \n<|[")]
        direct = _next_to(tags, gap, shared)
        if endings.is_open:
            stops = [tag for tag in direct if self.special.is_token(tag[0]) or tag[0] in endings.stops]
        else:
            stops = [tag for tag in (*closing, *direct) if tag[0] in endings.stops]
            known = [tag for tag in inside[::-1] if tag[0] in endings.stops]
            overshoots = ending is None or endings.always_prompts  # what is shared then reaches into the next turn
            stops += known + closing + direct if overshoots else closing + direct + known
        return (stops[0].end(), stops[0][0]) if stops else (len(gap[:shared].rstrip()), "")

    def _endings(self) -> _Endings:
        return self.memory.recall(("endings", self.settings), self._ask_for_endings)

    def _ask_for_endings(self) -> _Endings:
        answered = [*(self._opening or [self._message("user")]), self._message("assistant")]
        ended, going_on = self._probe(answered), self._probe([*answered, self._message("user")])
        last = (ended and ended.after(PROBE)) or ""
        edges = [point.position for point in going_on.points if point.part == PROBE][-4:] if going_on else []
        middle = going_on.text[edges[1] : edges[2]] if going_on and len(edges) == 4 else last
        shared, last_tags = common_length(last, middle), self.special.tags(last)
        closers = [tag[0] for tag in last_tags if tag.end() <= shared]
        closers = [tag for tag in closers if self.special.is_token(tag)] or closers
        if self.special.end in closers:
            stops = [self.special.end]
        elif ended and closers:
            # Some templates open another turn after the last answer, with the token that opens the first.
            openers = _leading(self.special.tags(ended.text), ended.text)
            stops = (list(takewhile(lambda tag: tag not in openers, closers)) or closers)[-1:]
        else:
            direct = _next_to(last_tags, last, shared) + _next_to(self.special.tags(middle), middle, shared)
            stops = [tag[0] for tag in direct] + [tag[0] for tag in last_tags if tag[0] == self.special.end]
        past_the_stop = last.partition(stops[0])[2] if stops else ""
        always_prompts = past_the_stop.strip() not in ("", self.special.end)
        return _Endings(last, middle, frozenset(stops), ended is not None and not last_tags, always_prompts)

    @cached_property
    def _answer_ends(self) -> dict[int, int]:
        placed = [(self.marked.parts[point.part], point.position) for point in self.located.points]
        return {part.message: position for part, position in placed if part.kind == "answer"}

    @cached_property
    def _opening(self) -> list[Message]:
        roles = [message["role"] for message in self.messages]
        return self.messages[: roles.index("assistant")]

    def _history(self, index: int) -> list[Message]:
        """Returns the messages before one. A long history loses its middle, or the work would grow as a square."""
        if index <= _MOST_MESSAGES_IN_A_PROBE:
            return self.messages[:index]
        for previous in range(index - 1, -1, -1):
            if self.messages[previous]["role"] == "assistant":
                return self._opening + self.messages[previous:index]
        return self.messages[:index]

    def _message(self, role: str) -> Message:
        text = between_markers("Hello.", PROBE)
        return {"role": role, "content": [{"type": "text", "text": text}] if self.takes_parts else text}

    def _probe(self, messages: list[Message], prompt: bool = False) -> MarkedText | None:
        try:
            return self.marked.locate(self.template.render(messages, self.arguments, prompt))
        except TemplateRefuses:
            return None


def switches_in(arguments: dict[str, Any]) -> Hashable:
    """Returns what may change the form of a turn among a record's template arguments. Long ones are only content."""
    return tuple(
        (name, value if isinstance(value, int | str) and len(str(value)) < 32 else bool(value))
        for name, value in arguments.items()
    )


def _next_to(tags: list[re.Match[str]], text: str, position: int) -> list[re.Match[str]]:
    """Returns the tag that covers a position or follows it after white space, if there is one."""
    following = [tag for tag in tags if tag.end() > position]
    return [tag for tag in following[:1] if not text[position : tag.start()].strip()]


def _leading(tags: list[re.Match[str]], text: str) -> set[str]:
    """Returns the tags that a text starts with."""
    found, position = set[str](), 0
    for tag in tags:
        if text[position : tag.start()].strip():
            break
        found.add(tag[0])
        position = tag.end()
    return found

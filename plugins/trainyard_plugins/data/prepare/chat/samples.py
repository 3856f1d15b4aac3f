"""Makes the samples of a conversation, and notes what the user should know about them."""

import json
import re
import shlex
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from trainyard.config.sections.data import Data
from trainyard.errors import Refused
from trainyard.plan.data import Notice
from trainyard_plugins.data.prepare.chat.built_in import ALPACA_INPUT
from trainyard_plugins.data.prepare.chat.conversations import (
    Conversation,
    Message,
    conversation_of,
    function_of,
    without_system,
)
from trainyard_plugins.data.prepare.chat.forms import forms_of, in_doubt
from trainyard_plugins.data.prepare.chat.markers import Part
from trainyard_plugins.data.prepare.chat.rendering import Rendering
from trainyard_plugins.data.prepare.chat.template import ChatTemplate, TemplateRefuses
from trainyard_plugins.data.prepare.chat.turns import Memory, Turn, switches_in
from trainyard_plugins.data.prepare.records import Notices
from trainyard_plugins.data.prepare.special_tokens import SpecialTokens
from trainyard_plugins.data.tokenizers import Span, Tokenizer

_DROPPED = {"answer": Notice.DROPPED_ANSWER, "reasoning": Notice.DROPPED_REASONING, "call": Notice.DROPPED_CALL}
_TOOL_ROLES = ("tool", "function", "ipython")
_LONGEST_HISTORY = 32  # messages. Beyond it a turn is judged by its neighbours, or the work would grow as a square
_STAND_IN = "StandInForNoAnswer"
_REASONED = [
    {"role": "user", "content": "Why?"},
    {"role": "assistant", "content": "Because.", "reasoning_content": "Let me think."},
]


class Sample(NamedTuple):
    text: str
    learned: list[Span]  # in characters
    inputs: list[Span]  # the texts of the system, the user and the tools
    images: Sequence[Any] = ()
    place: str = ""  # of its record


class SampleMaker:
    def __init__(self, data: Data, tokenizer: Tokenizer) -> None:
        self._data, self._tokenizer, self._template = data, tokenizer, ChatTemplate(data, tokenizer)
        self._special, self._memory, self._stops = SpecialTokens(tokenizer), Memory(), set[str]()

    def with_template(self, source: str | None) -> "SampleMaker":
        """Both count their stop tokens together."""
        if source is None:
            return self
        other = SampleMaker(self._data, self._tokenizer)
        other._template.chosen, other._stops = source, self._stops
        return other

    def samples(self, record: Any, notices: Notices, render: Callable[..., list[Sample]]) -> list[Sample]:
        """`render` takes the conversation, the images beside it and the notices."""
        fields = self._with_input_in_prompt(record) if isinstance(record, dict) else {"messages": record}
        conversation = conversation_of(fields if isinstance(record, dict) else record, notices)
        if not self._data.keep_system:
            conversation = without_system(conversation)
        if self._data.learn == "as_in_trl" and _is_plain_pair(fields) and not fields.get("images"):
            return [self._without_template(*conversation.messages)] if conversation.learned else []
        samples = render(conversation, fields.get("images"), notices)
        if self._data.learn == "answers" or any(sample.images for sample in samples):  # which a rule then refuses
            return samples
        skips_prompt = self._data.learn == "as_in_trl" and "messages" not in fields
        return [
            Sample(sample.text, [(sample.learned[0][0] if skips_prompt else 0, len(sample.text))], [])
            for sample in samples
        ]

    def _with_input_in_prompt(self, fields: dict[str, Any]) -> dict[str, Any]:
        usual = ALPACA_INPUT if self._data.chat_template == "alpaca" else None
        separator = {"newline": "\n", "none": ""}.get(self._data.input_separator, usual)
        parts = [fields.get("prompt"), fields.get("input")]
        texts = [part for part in parts if isinstance(part, str) and part.strip()]
        if separator is None or texts != parts:
            return fields
        return fields | {"prompt": separator.join(texts), "input": None}

    def _without_template(self, prompt: Message, answer: Message) -> Sample:
        named = self._tokenizer.named_tokens
        start, end = named.get("bos_token", "") if self._tokenizer.opening else "", named.get("eos_token", "")
        head = start + prompt["content"]
        text = head + answer["content"].removesuffix(end) + end
        self._stops.update(filter(None, [end]))
        return Sample(text, [(len(head), len(text))], [(0, len(head))])

    def of_conversation(self, given: Conversation, notices: Notices) -> list[Sample]:
        if not given.learned:
            return []
        conversation, whole = self._in_a_form_that_fits(given)
        notices += self._about_the_record(conversation, whole)
        learned = conversation.learned & {part.message for part in whole.parts if part.kind != "input"}
        samples = []
        for rendering, messages in self._split(conversation, whole, learned):
            turns = [turn for turn in rendering.turns if turn.message in messages]
            notices += self._about_the_turns(conversation, rendering, messages, turns)
            spans = [span for turn in turns for span in rendering.learned_spans(turn)]
            if spans:
                samples.append(Sample(rendering.text, spans, rendering.inputs))
        return samples

    def of_empty_answer(self, given: Conversation, notices: Notices) -> list[Sample]:
        """Returns a sample that counts the stop token alone. A stand-in shows where the answer would be."""
        last = len(given.messages) - 1
        if last not in given.learned or str(given.messages[last].get("content")).strip():
            return []
        filled = [*given.messages[:last], given.messages[last] | {"content": _STAND_IN}]
        samples = self.of_conversation(given._replace(messages=filled), notices)
        if not samples or (at := samples[0].text.rfind(_STAND_IN)) < 0:
            return []
        text, learned, inputs, *_ = samples[0]

        def moved(spans: list[Span]) -> list[Span]:
            return [(start - len(_STAND_IN) * (start > at), end - len(_STAND_IN) * (end > at)) for start, end in spans]

        return [Sample(text[:at] + text[at + len(_STAND_IN) :], moved(learned), moved(inputs))]

    def prompt_text(self, given: Conversation, notices: Notices) -> str:
        """Renders up to where the answer begins. A stand-in for it shows what the template drops, and what ends it."""
        answer = {"role": "assistant", "content": _STAND_IN}
        answered = given._replace(messages=[*given.messages, answer], learned={len(given.messages)})
        conversation, whole = self._in_a_form_that_fits(answered)
        notices += self._about_the_record(conversation, whole)
        self._stops.update(turn.stop for turn in whole.turns[-1:] if turn.stop and self._special.is_token(turn.stop))
        return self._template.render(conversation.messages[:-1], conversation.arguments, prompt=True)

    def stop_tokens(self) -> list[int]:
        """Returns the tokens that ended the turns so far, but for any that also ends the reasoning within a turn."""
        stops = set(self._stops)
        with suppress(TemplateRefuses, Refused):
            rendering = self._render(_REASONED, {})
            for turn in rendering.turns:
                within = rendering.text[turn.start : turn.end - len(turn.stop)]
                stops -= {tag[0] for tag in self._special.tags(within)} - {turn.stop}
        return sorted(self._special.ids[stop] for stop in stops or self._stops)

    def _render(self, messages: list[Message], arguments: dict[str, Any]) -> Rendering:
        return Rendering(self._template, self._special, self._memory, messages, arguments)

    def _in_a_form_that_fits(self, given: Conversation) -> tuple[Conversation, Rendering]:
        """Takes the record as it is, unless the template refuses it or misreads a message that has another form."""
        doubtful, rendered, errors = in_doubt(given), [], []
        for form in forms_of(given):
            try:
                rendering = self._render(form.messages, form.arguments)
            except TemplateRefuses as error:
                errors.append(error)
                continue
            printed = sum(_is_printed_raw(form.messages[index], rendering) for index in doubtful)
            misread = printed + len((doubtful & {part.message for part in rendering.parts}) - rendering.shown)
            if not misread:
                return form, rendering
            rendered.append((misread, form, rendering))
        if not rendered:
            raise errors[0]
        return min(rendered, key=lambda attempt: attempt[0])[1:]

    def _split(
        self, conversation: Conversation, whole: Rendering, learned: set[int]
    ) -> list[tuple[Rendering, set[int]]]:
        """Returns renderings, each with the messages that are learned from it. Each message is learned once."""
        if not self._data.split_turns:
            return [(whole, learned)]
        shares = [(whole, set[int]())]
        for index in sorted(learned, reverse=True):
            later = shares[-1][0]
            is_earlier = index < len(later.messages) - 1
            in_question = is_earlier and not self._surely_stays(index, conversation, later)
            alone = self._ending_with(index, conversation) if in_question else None
            if alone and _is_rewritten(index, alone, later):
                shares.append((alone, set()))
            shares[-1][1].add(index)
        return shares[::-1]

    def _surely_stays(self, index: int, conversation: Conversation, later: Rendering) -> bool:
        """Settles most turns with a plain rendering, where finding their place takes several."""
        if not any(turn.stop for turn in later.turns if turn.message == index) or any(later.unlearned([index])):
            return False
        messages, arguments = later.messages, conversation.arguments
        try:
            if index <= _LONGEST_HISTORY:
                return later.text.startswith(self._template.render(messages[: index + 1], arguments))
            ended, going_on = _around(index, messages)
            return self._template.render(going_on, arguments).startswith(self._template.render(ended, arguments))
        except TemplateRefuses:
            return False

    def _ending_with(self, index: int, conversation: Conversation) -> Rendering | None:
        try:
            return self._render(conversation.messages[: index + 1], conversation.arguments)
        except TemplateRefuses:
            return None

    def _about_the_record(self, conversation: Conversation, whole: Rendering) -> Iterator[tuple[Notice, str]]:
        messages, learned, arguments, spelt_calls = conversation
        for index in sorted({part.message for part in whole.parts if part.kind == "input"} - whole.shown):
            if index < max(learned):
                role = messages[index]["role"]
                yield Notice.DROPPED_TOOL if role in _TOOL_ROLES else Notice.DROPPED_INPUT, f"a {role} message"
        for name, notice in (("tools", Notice.DROPPED_TOOL), ("documents", Notice.DROPPED_INPUT)):
            if name in arguments and name not in self._template.source(arguments):
                yield notice, f"the field {name}"
        if any(message["role"] != "tool" and _is_printed_raw(message, whole) for message in messages):
            yield Notice.UNREAD_FIELD, "the type of a content part"
        for index in learned.intersection(spelt_calls):
            if "tool_calls" not in messages[index]:
                yield Notice.CALL_AS_TEXT, ""
        texts = [str(message["content"]) for message in messages if "content" in message]
        texts += [part.text for part in whole.parts if part.kind == "reasoning"]
        texts += [str(function_of(call)) for message in messages for call in message.get("tool_calls", ())]
        token = self._special.first_in("\n".join(texts))
        if token:
            yield Notice.SPECIAL_TOKEN, token

    def _about_the_turns(
        self, conversation: Conversation, rendering: Rendering, messages: set[int], turns: list[Turn]
    ) -> Iterator[tuple[Notice, str]]:
        for turn in turns:
            if not turn.stop:
                if not self._goes_on(turn, rendering):
                    yield Notice.NO_STOP, ""
            elif self._special.is_token(turn.stop):
                self._stops.add(turn.stop)
            else:
                raise self._not_one_token(turn.stop, conversation)
        for part in rendering.unlearned(messages):
            stripped = not self._data.split_turns and self._is_kept_at_the_end(part, conversation)
            yield Notice.STRIPPED if stripped else _DROPPED[part.kind], ""

    @staticmethod
    def _goes_on(turn: Turn, rendering: Rendering) -> bool:
        """Says whether the template joins this turn to the next one, so that it needs no stop token."""
        place = bisect_left(rendering.turns, turn.end, key=lambda other: other.start)
        return place < len(rendering.turns) and rendering.turns[place].start == turn.end

    def _is_kept_at_the_end(self, part: Part, conversation: Conversation) -> bool:
        """Says whether the template would keep a text that it dropped, if its message were the last."""

        def ask() -> bool:
            alone = self._ending_with(part.message, conversation)
            return alone is not None and part not in alone.unlearned([part.message])

        if part.message == len(conversation.messages) - 1:
            return False
        message, arguments = conversation.messages[part.message], conversation.arguments
        shape = (*message, len(message.get("tool_calls", ())), "</think>" in str(message.get("content")))
        return self._memory.recall(("kept", part.kind, shape, switches_in(arguments)), ask)

    def _not_one_token(self, stop: str, conversation: Conversation) -> Refused:
        tags = [tag[0] for tag in self._special.tags(self._template.source(conversation.arguments))]
        controls = [tag for tag in tags if re.fullmatch(r"<\W\w+\W>", tag) and not self._special.is_token(tag)]
        added = list(dict.fromkeys([*self._data.added_tokens, stop, *controls]))
        fix = shlex.quote(f"data.added_tokens={json.dumps(added, ensure_ascii=False, separators=(',', ':'))}")
        return Refused(
            f"The chat template ends the assistant's turn with {stop}, which is not one token of the tokenizer "
            f"{self._tokenizer.name}, so generation could not stop at it. Name a template that was made for this "
            f"tokenizer in data.chat_template, or add the tokens: {fix}"
        )


def _around(index: int, messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Returns a short conversation that ends with this turn, and one that goes on to the last question."""
    roles = [message["role"] for message in messages]
    before = [place for place in range(index) if roles[place] == "assistant"]
    ended = messages[: before[0]] + messages[before[-1] : index + 1] if before else messages[: index + 1]
    next_answer = next((place for place in range(index + 1, len(roles)) if roles[place] == "assistant"), len(roles))
    questions = [place for place in range(next_answer, len(roles)) if roles[place] == "user"]
    last_exchange = messages[questions[-1] : questions[-1] + 2] if questions else []
    return ended, ended + messages[index + 1 : next_answer + 1] + last_exchange


def _is_plain_pair(fields: dict[str, Any]) -> bool:
    are_texts = all(isinstance(fields.get(role), str) for role in ("prompt", "answer"))
    return are_texts and not any(map(fields.get, ("messages", "system", "history", "tools")))


def _is_printed_raw(message: Message, rendering: Rendering) -> bool:
    """Says whether a template that expects a text has printed a list of parts as Python does."""
    content = message.get("content")
    return isinstance(content, list) and str(content) in rendering.text


def _is_rewritten(index: int, alone: Rendering, later: Rendering) -> bool:
    """Says whether a message, or what comes before it, reads otherwise once the conversation has gone on."""
    own = [turn for turn in alone.turns if turn.message == index]
    if not own:
        return False
    stops_later = any(turn.stop for turn in later.turns if turn.message == index)
    is_learned_later = not any(later.unlearned([index])) or any(alone.unlearned([index]))
    same = later.text.startswith(alone.text[: min(own[-1].end, alone.rendered_length)])
    return not (same and stops_later and is_learned_later)

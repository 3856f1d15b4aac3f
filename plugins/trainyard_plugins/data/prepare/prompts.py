"""Turns records into prompts: their tokens, and a note with what the rewards are given."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from trainyard.config.sections.data import Data
from trainyard.plan.data import Notice, RecordCounts
from trainyard_plugins.data.prepare.chat.conversations import Conversation, as_turns, conversation_of, text_of
from trainyard_plugins.data.prepare.chat.loss_marks import refuse_media
from trainyard_plugins.data.prepare.chat.samples import SampleMaker
from trainyard_plugins.data.prepare.documents import converted, started, tokenizer_batches
from trainyard_plugins.data.prepare.packing import Prompt
from trainyard_plugins.data.prepare.prompt_fields import Asked
from trainyard_plugins.data.prepare.records import MAIN_FIELDS, Notices, Record, checked_text
from trainyard_plugins.data.rows import WORD
from trainyard_plugins.data.tokenizers import Tokenizer


class _Rendered(NamedTuple):
    text: str
    note: dict[str, Any]
    place: str = ""


class Prompts:
    def __init__(self, data: Data, tokenizer: Tokenizer) -> None:
        self._data, self._tokenizer = data, tokenizer
        self._sampler = SampleMaker(replace(data, split_turns=False), tokenizer)
        self._has_rendered = False
        self.columns: dict[str, None] = {}

    def stop_tokens(self) -> list[int]:
        return self._sampler.stop_tokens() if self._has_rendered else []

    def __call__(self, records: Iterable[Record], counts: RecordCounts) -> Iterator[Prompt]:
        opening = self._tokenizer.opening
        for batch in tokenizer_batches(converted(self._render, records, counts)):
            for rendered, tokens in zip(batch, self._tokenizer.encode([one.text for one in batch]), strict=True):
                if isinstance(rendered.note["prompt"], str) and tokens[: len(opening)].tolist() != opening:
                    tokens = np.concatenate([np.array(opening, WORD), tokens])
                yield Prompt(started(tokens), rendered.note, rendered.place)

    def _render(self, asked: Asked, notices: Notices) -> list[_Rendered]:
        roles, columns = asked.roles, dict(asked.columns)
        turns = as_turns(roles["prompt"])
        if turns is None:
            texts = [text_of(roles.get(role), f"the {role}") for role in ("prompt", "input")]
            text = checked_text("\n\n".join(text for text in texts if text.strip()))
            is_bare = asked.prompt_field == "prompt" and not any(map(roles.get, roles.keys() - {"prompt", "input"}))
            if text and is_bare and not self._data.as_chat:
                notices.append((Notice.TEXT_PROMPT, ""))
                return [self._noted(text, text, columns)]
            turns = [{"role": "user", "content": text}] if text else []
        beside = {role: value for role, value in roles.items() if role not in ("prompt", "input")}
        conversation = conversation_of(beside | {"messages": turns}, notices) if turns else None
        if not conversation or not any(message["role"] != "assistant" for message in conversation.messages):
            return []
        for number, message in enumerate(conversation.messages, 1):
            refuse_media(message, f"message {number}", takes_images=False)
        messages, begun = list(conversation.messages), ""
        if messages[-1]["role"] == "assistant" and asked.prompt_field in MAIN_FIELDS["chat"]:
            columns.setdefault("answer", messages.pop().get("content"))  # a whole chat: the model answers anew
        elif messages[-1]["role"] == "assistant":
            begun = text_of(messages[-1].get("content"), "the answer's beginning")
        before = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        self._has_rendered = True
        text = self._sampler.prompt_text(Conversation(before, set(), conversation.arguments, {}), notices)
        return [self._noted(checked_text(text + begun), messages, columns)]

    def _noted(self, text: str, prompt: Any, columns: dict[str, Any]) -> _Rendered:
        self.columns |= dict.fromkeys(columns)
        return _Rendered(text, {"prompt": prompt, "columns": columns})

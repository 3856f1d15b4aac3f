"""Turns preference records into two documents each, the chosen one first, which stay together in one row."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from trainyard.config.sections.data import Data
from trainyard.plan.data import Notice, RecordCounts
from trainyard_plugins.data.prepare.chat.pairs import TextPair, pair_of
from trainyard_plugins.data.prepare.chat.samples import Sample
from trainyard_plugins.data.prepare.documents import converted, sample_words, started, tokenizer_batches
from trainyard_plugins.data.prepare.image_sources import ImageSources
from trainyard_plugins.data.prepare.images import ChatSamples
from trainyard_plugins.data.prepare.packing import Pair
from trainyard_plugins.data.prepare.records import Notices, Record
from trainyard_plugins.data.prepare.special_tokens import SpecialTokens
from trainyard_plugins.data.rows import COUNTED, WORD
from trainyard_plugins.data.tokenizers import Tokenizer


class _Rendered(NamedTuple):
    text: str  # of one side, by which batches are measured
    samples: list[Sample]  # both sides, if they went through the chat template
    plain: TextPair | None
    place: str = ""


class Pairs:
    def __init__(self, data: Data, tokenizer: Tokenizer, images: ImageSources) -> None:
        self._tokenizer, self._special = tokenizer, SpecialTokens(tokenizer)
        self._chats = ChatSamples(replace(data, split_turns=False), tokenizer, images)
        self._has_rendered = False
        self.pad_token = tokenizer.added_tokens.get(tokenizer.named_tokens.get("pad_token", self._special.end))

    def stop_tokens(self) -> list[int]:
        return self._chats.of_texts.stop_tokens() if self._has_rendered else []

    def __call__(self, records: Iterable[Record], counts: RecordCounts) -> Iterator[Pair]:
        for batch in tokenizer_batches(converted(self._render, self._chats.following(records), counts)):
            samples = [sample for pair in batch for sample in pair.samples]
            of_chats = iter(self._chats.with_image_tokens(samples, sample_words(samples, self._tokenizer)))
            plain = [pair.plain for pair in batch if pair.plain]
            texts = [prompt + answer for prompt, *answers in plain for answer in ("", *answers)]
            of_texts = iter(self._tokenizer.encode(texts))
            for pair in batch:
                if pair.plain:
                    chosen, rejected = self._text_pair(pair.plain, next(of_texts), [next(of_texts), next(of_texts)])
                    yield Pair(chosen, rejected, place=pair.place)
                else:
                    (chosen, first), (rejected, second) = next(of_chats), next(of_chats)
                    yield Pair(chosen, rejected, (first, second), pair.place)

    def _render(self, value: Any, notices: Notices) -> list[_Rendered]:
        pair = pair_of(value, notices)
        if pair is None:
            return []
        if isinstance(pair, TextPair):
            token = self._special.first_in("\n".join(text.removesuffix(self._special.end) for text in pair))
            if token:
                notices.append((Notice.SPECIAL_TOKEN, token))
            return [_Rendered(pair.prompt + pair.chosen, [], pair)] if any(pair) else []
        self._has_rendered = True
        sides = (self._chats.samples(side, value.get("images"), notices, allows_empty=True) for side in pair)
        samples = [sample for side in sides for sample in side]
        notices[:] = dict.fromkeys(notices)  # both sides have the prompt
        if len(samples) < 2:
            return []
        return [_Rendered(samples[0].text, list(map(_counted_to_the_end, samples)), None)]

    def _text_pair(self, pair: TextPair, prompt: np.ndarray, sides: list[np.ndarray]) -> list[np.ndarray]:
        """A token that joins the prompt to an answer is the answer's. With no prompt, the common start is one."""
        opening, closing = self._tokenizer.opening, self._tokenizer.closing
        before = [] if sides[0][: len(opening)].tolist() == opening else opening
        shared = min(_common_length(prompt if pair.prompt else sides[0], side) for side in sides) + len(before)
        documents = []
        for side in sides:
            after = [] if side[-1:].tolist() == closing else closing
            documents.append(np.concatenate([np.array(before, WORD), side, np.array(after, WORD)]))
        shared = min(shared, *(len(words) - 1 for words in documents))
        for words in documents:
            words[shared:] |= COUNTED
        return [started(words) if len(words) else words for words in documents]


def _common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length


def _counted_to_the_end(sample: Sample) -> Sample:
    """What the template puts after the last stop token is part of the answer, as in other trainers."""
    start, end = sample.learned[-1]
    if any(later >= end for later, _ in sample.inputs):
        return sample
    return sample._replace(learned=[*sample.learned[:-1], (start, len(sample.text))])

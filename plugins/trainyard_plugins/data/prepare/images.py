"""Chats with images: rendered with the processor's template, and tokenised by the processor itself."""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from trainyard.config.sections.data import Data
from trainyard.errors import Refused, first_line
from trainyard.host.cores import usable_cores
from trainyard.plan.data import Notice
from trainyard_plugins.data.images.decoding import BadImage, decode
from trainyard_plugins.data.prepare.chat.conversations import Conversation
from trainyard_plugins.data.prepare.chat.image_parts import MARK, with_image_parts
from trainyard_plugins.data.prepare.chat.samples import Sample, SampleMaker
from trainyard_plugins.data.prepare.image_sources import Found, ImageSources
from trainyard_plugins.data.prepare.packing import Seen
from trainyard_plugins.data.prepare.records import BadRecord, Notices, Record
from trainyard_plugins.data.rows import COUNTED, STARTS, TOKEN, WORD
from trainyard_plugins.data.tokenizers import Tokenizer

if TYPE_CHECKING:
    from trainyard_plugins.data.images.processor import Processor

MOST_THREADS = 16


class ChatSamples:
    """Makes the samples of any chat. Nothing is loaded for images until a record has one."""

    def __init__(self, data: Data, tokenizer: Tokenizer, sources: ImageSources) -> None:
        self.data, self.tokenizer, self.sources = data, tokenizer, sources
        self.of_texts = SampleMaker(data, tokenizer)
        self._record: Record
        self._stray_mark: Refused | None = None

    @cached_property
    def _processor(self) -> "Processor":
        from trainyard_plugins.data.images.processor import Processor  # it imports torch

        try:
            processor = Processor(self.tokenizer.name, self.data.max_pixels, self.data.added_tokens)
        except Refused as error:
            raise BadRecord(f"this record has an image. {error}") from error
        settings = {name: value for name, value in processor.settings.items() if name.startswith("image_")}
        settings.pop("image_processor_type", None)
        self.sources.signature = zlib.crc32(json.dumps(settings, sort_keys=True, default=str).encode())
        return processor

    @cached_property
    def _of_images(self) -> SampleMaker:
        return self.of_texts.with_template(None if self.data.chat_template else self._processor.template)

    def following(self, records: Iterable[Record]) -> Iterator[Record]:
        """Records must pass through here, as an image's path starts at its record's file."""
        for self._record in records:
            yield self._record
        if self.sources.are_used and self._stray_mark:
            raise self._stray_mark

    def samples(self, given: Conversation, beside: Any, notices: Notices, allows_empty: bool = False) -> list[Sample]:
        conversation, sources = with_image_parts(given, beside)
        maker = self._of_images if sources else self.of_texts
        samples = maker.of_empty_answer(conversation, notices) if allows_empty else []
        samples = samples or maker.of_conversation(conversation, notices)
        if not sources:
            self._note_stray_mark(conversation, notices)
            return samples
        mark = self._processor.mark
        images = [self.sources.find(source, self._record) for source in sources]
        counts = [sample.text.count(mark) for sample in samples]
        if (
            counts
            and counts[-1] != len(images)
            and (counts[-1] > len(images) or not self.data.split_turns or len(counts) == 1)
        ):
            raise BadRecord(
                f"the chat template gives {counts[-1]} place(s) to its {len(images)} image(s). Take any {mark} out of "
                "its texts, or name a template that shows images in data.chat_template."
            )
        # What follows the last answer is not learned, and its images would have no tokens.
        return [one._replace(images=images[: one.text.count(mark, 0, one.learned[-1][1])]) for one in samples]

    def _note_stray_mark(self, conversation: Conversation, notices: Notices) -> None:
        """In data without images it is a text like any other."""
        if self._stray_mark is None:
            special = (found for notice, found in notices if notice is Notice.SPECIAL_TOKEN and "image" in found)
            texts = (str(message.get("content")) for message in conversation.messages if message["role"] == "user")
            if mark := next(special, None) or (any(MARK in text for text in texts) and MARK):
                self._stray_mark = self._record.refusal(
                    f"this record has {mark}, and no image. Add it, or remove that."
                )

    def with_image_tokens(
        self, samples: Sequence[Sample], words: Iterable[np.ndarray]
    ) -> list[tuple[np.ndarray, Seen]]:
        """`words` are those of the samples' texts, in which each image is one mark."""
        if not any(sample.images for sample in samples):
            return [(own, Seen()) for own in words]
        with ThreadPoolExecutor(min(MOST_THREADS, usable_cores())) as threads:
            return list(threads.map(self._expanded, samples, words))

    def _expanded(self, sample: Sample, words: np.ndarray) -> tuple[np.ndarray, Seen]:
        if not sample.images:
            return words, Seen()
        processor, place = self._processor, sample.images[0].place
        images, text = list(map(self._decoded, sample.images)), sample.text
        if text.count(processor.mark) > len(images):
            text, words = text[: sample.learned[-1][1]], words[: np.flatnonzero(words & COUNTED)[-1] + 1]
        try:
            made = processor([text], [images])
        except Exception as error:  # each family checks an image in its own way
            raise Refused(
                f"{place}: the processor refuses an image: {first_line(error)}. Mend or remove it."
            ) from error
        expanded = _with_answers_of(words, made["input_ids"][0].numpy().astype(WORD), place)
        after_images = len(expanded) - (
            len(words) - _after_last_mark(words, self.tokenizer.added_tokens.get(processor.mark))
        )
        values = sum(value.numel() for name, value in made.items() if name.startswith("pixel_values"))
        return expanded, Seen(tuple(sample.images), values, after_images + 1)

    def _decoded(self, image: Found) -> Any:
        try:
            return decode(self.sources.content(image))
        except BadImage as error:
            raise Refused(f"{image.place}: {image.name} {error}") from None


def _after_last_mark(words: np.ndarray, mark: int | None) -> int:
    places = np.flatnonzero(words & TOKEN == mark)
    return int(places[-1]) + 1 if len(places) else len(words)


def _with_answers_of(words: np.ndarray, tokens: np.ndarray, place: str) -> np.ndarray:
    """Marks what counts in `words`. An answer that stands there for the nth time does so among the tokens too."""
    before, after = ("".join(map(chr, some.tolist())) for some in (words & TOKEN, tokens))
    edges = np.flatnonzero(np.diff(words & COUNTED != 0, prepend=False, append=False)).tolist()
    for start, end in list(pairwise(edges))[::2]:
        own, found = (_places(text, before[start:end]) for text in (before, after))
        if len(own) != len(found):
            raise Refused(f"{place}: the processor and the tokenizer cut an answer into unlike tokens. Name one model.")
        first = found[own.index(start)]
        tokens[first : first + end - start] |= COUNTED
    tokens[0] = tokens[0] & TOKEN | STARTS
    return tokens


def _places(text: str, part: str) -> list[int]:
    places = [text.find(part)]
    while places[-1] >= 0:
        places.append(text.find(part, places[-1] + 1))
    return places[:-1]

"""Turns records into documents of flagged tokens, for each kind of data."""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from trainyard.config.sections.data import Data
from trainyard.plan.data import Notice, RecordCounts
from trainyard_plugins.data.prepare.image_sources import ImageSources
from trainyard_plugins.data.prepare.packing import Segment
from trainyard_plugins.data.prepare.readers.plain import PASSAGE_CHARACTERS, Part, passages
from trainyard_plugins.data.prepare.records import TOKEN_MASKS, BadRecord, Notices, Record, checked_text, described
from trainyard_plugins.data.prepare.special_tokens import SpecialTokens
from trainyard_plugins.data.rows import COUNTED, STARTS, TOKEN, WORD
from trainyard_plugins.data.tokenizers import Tokenizer

if TYPE_CHECKING:
    from trainyard_plugins.data.prepare.chat.samples import Sample

# Enough text to keep a tokenizer's threads busy. Its own records take some hundred bytes a token.
BATCH_CHARACTERS = 1 << 19
BATCH_TEXTS = 1024
T = TypeVar("T", bound=Sequence[Any])
Documents = Callable[[Iterable[Record], RecordCounts], Iterator[Segment]]


def documents_of(data: Data, tokenizer: Tokenizer, images: ImageSources) -> Documents:
    if data.kind == "chat":
        return Conversations(data, tokenizer, images)
    if data.keeps_texts_whole:
        return partial(_whole_texts, tokenizer)
    return partial(_pre_tokenised if data.kind == "tokens" else _texts, tokenizer)


def converted(
    convert: Callable[[Any, Notices], Iterable[T]], records: Iterable[Record], counts: RecordCounts
) -> Iterator[T]:
    """Counts the records and what is noticed in them, and names the place of one that cannot be converted.

    A result whose last field is `place` gets its record's.
    """
    for record in records:
        counts.records += record.value.first if isinstance(record.value, Part) else 1
        notices: Notices = [(record.notice, "")] if record.notice else []
        try:
            results = list(convert(record.value, notices))
        except BadRecord as error:
            raise record.refusal(error) from None
        except RecursionError:
            raise record.refusal("this record is nested too deeply. Remove it.") from None
        counts.skipped += not results
        for notice, found in notices:
            counts.note(notice, found, record.place)
        for result in results:
            yield result._make((*result[:-1], record.place)) if hasattr(result, "place") else result  # type: ignore[attr-defined]


def tokenizer_batches(items: Iterable[T]) -> Iterator[list[T]]:
    """Groups items into batches for the tokenizer. Each item's first element is its text."""
    batch, size = list[T](), 0
    for item in items:
        batch.append(item)
        size += len(item[0])
        if size >= BATCH_CHARACTERS or len(batch) >= BATCH_TEXTS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def started(words: np.ndarray) -> np.ndarray:
    """Marks the first token as a start. It is not learned, as what comes before it is another document."""
    words[0] = words[0] & TOKEN | STARTS
    return words


def _texts(tokenizer: Tokenizer, records: Iterable[Record], counts: RecordCounts) -> Iterator[Segment]:
    special = SpecialTokens(tokenizer)
    for batch in text_batches(special, records, counts):
        yield from (Segment(words, divisible=True) for words in text_words(tokenizer, special, batch))


def _whole_texts(tokenizer: Tokenizer, records: Iterable[Record], counts: RecordCounts) -> Iterator[Segment]:
    parts: list[np.ndarray] = []
    for segment in _texts(tokenizer, records, counts):
        if parts and segment.words[0] & STARTS:
            yield Segment(np.concatenate(parts), divisible=False)
            parts = []
        parts.append(segment.words)
    if parts:
        yield Segment(np.concatenate(parts), divisible=False)


def text_batches(special: SpecialTokens, records: Iterable[Record], counts: RecordCounts) -> Iterator[list[Part]]:
    def noticed_parts(value: Any, notices: Notices) -> Iterator[Part]:
        for part in parts(value):
            token = special.first_in(part.content)
            if token and not notices:
                notices.append((Notice.SPECIAL_TOKEN, token))
            yield part

    def parts(value: Any) -> Iterable[Part]:
        if isinstance(value, Part):
            return [] if value.first and value.last and not value.content.strip() else [value]
        text = value["text"] if isinstance(value, dict) else value
        if not isinstance(text, str | None):
            raise BadRecord(f"{described(text)} is not text. Mend the record, or name another in data.fields.text.")
        if not text or checked_text(text).isspace():
            return []
        return [Part(text, True, True)] if len(text) <= PASSAGE_CHARACTERS else passages(io.StringIO(text))

    return tokenizer_batches(converted(noticed_parts, records, counts))


def text_words(tokenizer: Tokenizer, special: SpecialTokens, batch: Sequence[Part]) -> Iterator[np.ndarray]:
    opening, closing, nothing = (np.array(ids, WORD) for ids in (tokenizer.opening, tokenizer.closing, []))
    for part, tokens in zip(batch, tokenizer.encode([part.content for part in batch]), strict=True):
        # Text that was rendered beforehand has these tokens already.
        opens = part.first and len(opening) and tokens[: len(opening)].tolist() != tokenizer.opening
        closes = part.last and not (special.end and part.content.rstrip().endswith(special.end))
        words = np.concatenate([opening if opens else nothing, tokens, closing if closes else nothing])
        if len(words):
            words |= COUNTED
            yield started(words) if part.first else words


class Conversations:
    def __init__(self, data: Data, tokenizer: Tokenizer, images: ImageSources) -> None:
        from trainyard_plugins.data.prepare.images import ChatSamples  # jinja2 is slow to import

        self._tokenizer, self._chats = tokenizer, ChatSamples(data, tokenizer, images)
        self.stop_tokens = self._chats.of_texts.stop_tokens

    def __call__(self, records: Iterable[Record], counts: RecordCounts) -> Iterator[Segment]:
        chats = self._chats

        def samples_of(value: Any, notices: Notices) -> "list[Sample]":
            samples = chats.of_texts.samples(value, notices, chats.samples)
            counts.split_off += max(len(samples) - 1, 0)
            return samples

        for batch in tokenizer_batches(converted(samples_of, chats.following(records), counts)):
            made = chats.with_image_tokens(batch, sample_words(batch, self._tokenizer))
            for sample, (words, seen) in zip(batch, made, strict=True):
                yield Segment(words, divisible=False, seen=seen, place=sample.place)


def sample_words(samples: "Sequence[Sample]", tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    texts, spans = [sample.text for sample in samples], [sample.learned + sample.inputs for sample in samples]
    for sample, (tokens, touched) in zip(samples, tokenizer.encode_with_spans(texts, spans), strict=True):
        words = tokens.astype(WORD)
        for start, end in touched[: len(sample.learned)]:
            words[start:end] |= COUNTED
        for start, end in touched[len(sample.learned) :]:  # one token may reach from a question into an answer
            words[start:end] &= TOKEN
        yield started(words)


def _whole_numbers(value: Any, name: str) -> np.ndarray:
    with suppress(ValueError, RecursionError):
        numbers = np.asarray(json.loads(value) if isinstance(value, str) else value)
        kinds = "iub" if name in TOKEN_MASKS else "iu"
        if numbers.ndim == 1 and (numbers.dtype.kind in kinds or len(numbers) == 0):
            return numbers.astype(np.int64)
    raise BadRecord(f"{name} must be a list of whole numbers, not {described(value)}. For text, use data=text.")


def _pre_tokenised(tokenizer: Tokenizer, records: Iterable[Record], counts: RecordCounts) -> Iterator[Segment]:
    """`labels` is as in transformers: the tokens again, unshifted, with -100 for those that do not count."""
    # `bytes` also stands for no tokenizer at all. The resolver then compares the tokens with the model.
    vocab = int(TOKEN) if tokenizer.name == "bytes" else tokenizer.vocab

    def pieces(value: Any, notices: Notices) -> list[Segment]:
        fields = value if isinstance(value, dict) else {}
        if isinstance(value, Part):
            content = value.content
        elif fields:
            content = fields["tokens"]
        else:
            content = value
        tokens = _whole_numbers(content, "the tokens")
        names = ("labels", "attention_mask", *TOKEN_MASKS)
        beside = {name: _whole_numbers(fields[name], name) for name in names if fields.get(name) is not None}
        for name, numbers in beside.items():
            if len(numbers) != len(tokens):
                raise BadRecord(f"there are {len(tokens)} tokens and {len(numbers)} {name}. Give one for each token.")
        for name in beside.keys() & TOKEN_MASKS:
            beside["labels"] = np.where(beside[name] != 0, beside.get("labels", tokens), -100)
        real = beside["attention_mask"] != 0 if "attention_mask" in beside else slice(None)
        tokens, labels = tokens[real], beside.get("labels", tokens)[real]
        if len(tokens) == 0:
            return []
        outside = tokens[(tokens < 0) | (tokens >= vocab)]
        if len(outside):
            raise BadRecord(
                f"token {outside[0]} is not in the vocabulary of {tokenizer.name}. "
                "Name the tokenizer that made the file in data.tokenizer."
            )
        if np.any((labels != tokens) & (labels != -100)):
            raise BadRecord("each label must be its own token, or -100. Do not shift them.")
        counts.largest_token = max(counts.largest_token, int(tokens.max()))
        words = tokens.astype(WORD)
        words[labels >= 0] |= COUNTED
        goes_on = isinstance(value, Part) and not value.first
        return [Segment(words if goes_on else started(words), divisible="labels" not in beside)]

    return converted(pieces, records, counts)

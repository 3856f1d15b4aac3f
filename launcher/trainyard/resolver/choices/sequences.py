"""The length of a sequence."""

import math
from collections.abc import Iterator

from trainyard.plan.data import Lengths
from trainyard.plan.data_files import file_format
from trainyard.resolver.choices.earlier import PARENTS, RUNS_OWN
from trainyard.resolver.choices.task import FEWEST_TOKENS
from trainyard.resolver.draft import Draft, Underivable, with_choices

UNIT = 64  # every usual cp, tp and kernel divides it
PACKED, LONGEST_TEXT = 2048, 4096  # what short records are packed into, and where a text flows on into the next row
ROWS_OF_SHORT_RECORDS, ROWS_OF_TEXT = 256, 16  # that a longer sequence must leave, to make batches of
UNREAD_RECORD = 1024
COMPLETION = "rollout.max_tokens"
UNREAD = "a guess, until the data is read"
MEASURED_TEXT_BYTES = 64 << 20  # more than this fills the longest sequences anyway


def awaits_lengths(draft: Draft) -> bool:
    """Says whether data.seq_len is only a guess, which measuring the records will settle."""
    return draft.validated.chosen.get("data.seq_len") not in (None, RUNS_OWN, PARENTS) and _is_unmeasured(draft)


def _is_unmeasured(draft: Draft) -> bool:
    return draft.config.data.kind != "sample" and not draft.facts.data.lengths and not _is_long_text(draft)


def _is_long_text(draft: Draft) -> bool:
    data, found = draft.config.data, draft.facts.data
    if found.total_bytes <= MEASURED_TEXT_BYTES or data.max_records or not data.packing:
        return False
    is_bare = all(file_format(file) in ("npy", "bin") for file in (*found.files, *found.held_out_files))
    return data.kind == "text" or (data.kind == "tokens" and is_bare and not data.dataset)


def sequence_options(draft: Draft) -> Iterator[Draft]:
    """Yields the best length, and then shorter ones that lose nothing of a record, for want of memory."""
    if not draft.is_open("data.seq_len"):
        yield draft
        return
    try:
        best, least, reason = _lengths(draft)
    except Underivable:
        best, least, reason = draft.config.data.seq_len, UNIT, UNREAD
    lengths = [best]
    while lengths[-1] // 2 > least:
        lengths.append(lengths[-1] // 2)
    for length in dict.fromkeys(_shareable(draft, length) for length in (*lengths, min(least, best))):
        yield with_choices(draft, {"data.seq_len": length}, reason)
        reason = reason if reason == UNREAD else "a longer one fits in no layout, or the data does not fill it"


def _lengths(draft: Draft) -> tuple[int, int, str]:
    """Returns the best length, the least that will do, and the reason."""
    data = draft.config.data
    if not data.is_built_in:
        return data.seq_len, data.seq_len, "your dataset has its own"
    if data.kind == "sample":
        return data.seq_len, UNIT, "for the sample text"
    is_text = data.kind in ("text", "tokens")
    if _is_long_text(draft):
        lengths = Lengths(int(draft.expected_tokens), [], LONGEST_TEXT)
    elif draft.facts.data.lengths:
        lengths = draft.facts.data.lengths
    else:
        tokens = int(draft.expected_tokens)
        lengths = Lengths(tokens, [], LONGEST_TEXT) if is_text else Lengths(tokens, [UNREAD_RECORD], 0)
        return _best(draft, lengths)[0], UNIT, UNREAD
    best, reason = _best(draft, lengths)
    must_hold = lengths.whole[-1] if lengths.whole and data.overlong == "refuse" else 0
    return best, max(must_hold, UNIT), reason


def _best(draft: Draft, lengths: Lengths) -> tuple[int, str]:
    data, context = draft.config.data, draft.context_length
    whole = lengths.whole
    if context and data.has_prompts:  # the completion needs room too
        context = max(1, context - (FEWEST_TOKENS if draft.is_open(COMPLETION) else draft.config[COMPLETION]))
    if context and data.overlong == "drop":
        whole = [length for length in whole if length <= context]
    if not whole and draft.config.model.is_custom:
        return data.seq_len, "the context of a model of your own is not known"
    text = min(lengths.longest_text, LONGEST_TEXT, lengths.tokens // ROWS_OF_TEXT)
    packs = data.packing and not data.has_prompts
    packed = min(PACKED, power_of_two(lengths.tokens / ROWS_OF_SHORT_RECORDS)) if packs else 0
    best = max(*whole[-1:], text, packed, 1 if data.has_prompts else UNIT)
    if context and best >= context:
        return context, "the model's context"
    if whole:
        return best, f"it holds the longest record, of {whole[-1]:,} tokens"
    return best, "for the length and the amount of the text"


def power_of_two(at_most: float) -> int:
    return 1 << max(0, int(at_most).bit_length() - 1)


def _shareable(draft: Draft, length: int) -> int:
    """Rounds up, within the context, to what the ranks that the user has put on one sequence can share."""
    parallel = draft.config.parallel
    parts = parallel.cp * (parallel.tp if parallel.splits_stream else 1)
    unit = math.lcm(UNIT, parts)
    rounded = length if draft.config.data.has_prompts else math.ceil(length / unit) * unit
    context = draft.context_length
    return rounded if not context or rounded <= context else context // parts * parts or context

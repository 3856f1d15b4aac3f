"""Moves what the markers found onto the true text, where they changed what a template did."""

import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import accumulate, pairwise
from typing import NamedTuple

from trainyard_plugins.data.prepare.chat.markers import MarkedText, Point

_SHORTEST_ANCHOR = 24  # a shorter text may be found where it only happens to stand


class _Stretch(NamedTuple):
    """Characters that the marked rendering and the true text share."""

    start: int
    end: int
    true_start: int


def common_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 - these are not paths


def aligned(located: MarkedText, text: str) -> MarkedText:
    if located.text == text:
        return located
    shared = list(_shared(located, text))

    def moved(position: int, ends: bool) -> int:
        """A start goes with the character after it, and an end with the one before it."""
        if ends:
            start, _, true_start = shared[bisect_left(shared, position, key=lambda stretch: stretch.end)]
            return true_start + max(position - start, 0)
        start, end, true_start = shared[bisect_right(shared, position, key=lambda stretch: stretch.start) - 1]
        return true_start + min(position, end) - start

    points, was, now = list[Point](), 0, 0
    for point in located.points:
        between = located.text[was : point.position]
        is_unchanged = point.ends and text.startswith(between, now)
        now = now + len(between) if is_unchanged else max(now, moved(point.position, point.ends))
        points.append(point._replace(position=now))
        was = point.position
    return MarkedText(text, points, [(moved(start, False), moved(end, True)) for start, end in located.blocks])


def _shared(located: MarkedText, text: str) -> Iterator[_Stretch]:
    """Finds the messages' longer texts first, as comparing word by word is slow."""
    was, now = 0, 0
    for first, second in pairwise(located.points):
        anchor = located.text[first.position : second.position]
        found = text.find(anchor, now) if second.ends and len(anchor) >= _SHORTEST_ANCHOR else -1
        if found >= 0:
            yield from _by_words(located.text[was : first.position], text[now:found], was, now)
            yield _Stretch(first.position, second.position, found)
            was, now = second.position, found + len(anchor)
    yield from _by_words(located.text[was:], text[now:], was, now)


def _by_words(marked: str, true: str, offset: int, true_offset: int) -> Iterator[_Stretch]:
    head = common_length(marked, true)
    tail = common_length(marked[head:][::-1], true[head:][::-1])
    old, new = (re.findall(r"\w+|\W", whole[head : len(whole) - tail]) for whole in (marked, true))
    old_at = list(accumulate(map(len, old), initial=offset + head))
    new_at = list(accumulate(map(len, new), initial=true_offset + head))
    yield _Stretch(offset, offset + head, true_offset)
    for first, true_first, size in SequenceMatcher(None, old, new).get_matching_blocks()[:-1]:
        yield _Stretch(old_at[first], old_at[first + size], new_at[true_first])
    yield _Stretch(old_at[-1], old_at[-1] + tail, new_at[-1])

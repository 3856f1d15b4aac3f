"""The phases of a run's mixture. What a resumed run or a branch has behind it stays as it was."""

import math
from collections.abc import Sequence
from dataclasses import replace

from trainyard.config.sections.data import Data
from trainyard.plan.course import Course, Phase
from trainyard.resolver.draft import Draft, Underivable


def course_of(draft: Draft) -> Course:
    origin, run, size = draft.origin, draft.facts.run, draft.global_size
    if not (draft.prepared and draft.config.data.in_place):
        return origin
    if origin.phases and not run.branch and run.plan["steps"] == draft.steps:
        return origin
    now = origin.position_of(run.next_batch, size) if run.plan else 0
    timeline = [
        (origin.position + origin.learned_by(round(at * draft.steps), size) - origin.learned, weights)
        for at, weights in _mixtures(draft)
    ]
    weights = [weights for start, weights in timeline if start <= now or weights is timeline[0][1]][-1]
    phases = [phase for phase in origin.phases if phase.start <= now]
    if not (phases and phases[-1].weights == weights and sources_in_parent(draft) == list(range(len(weights)))):
        before = origin.phase_at(now).places_at(now) if phases else []
        places = [0 if number is None else before[number] for number in sources_in_parent(draft)]
        phases = [*([] if run.branch else phases), Phase(now, weights, places)]
    for start, weights in timeline[1:]:
        if start > now:
            phases.append(Phase(start, weights, phases[-1].places_at(start)))
    return replace(origin, epoch=draft.samples, phases=phases)


def _mixtures(draft: Draft) -> list[tuple[float, list[float]]]:
    """Returns the weights, each with the share of the run from which it holds."""
    assert draft.prepared
    data, rows = draft.config.data, [float(rows) for rows, _ in draft.prepared.sources]
    if len(rows) == 1:
        return [(0.0, [1.0])]
    mixtures = [(0.0, list(data.weights) or rows), *((phase["at"], list(phase["weights"])) for phase in data.phases)]
    if any(len(weights) != len(rows) or not any(weights) for _, weights in mixtures):  # which a rule refuses
        raise Underivable
    return mixtures


def sources_in_parent(draft: Draft) -> list[int | None]:
    """Returns the number that each source had before, if it was there. A source is known by its tokens."""
    assert draft.prepared
    earlier = [digest for _, digest in (draft.facts.run.plan.get("data") or {}).get("sources", ())]
    numbers: list[int | None] = []
    for _, digest in draft.prepared.sources:
        numbers.append(next((n for n, other in enumerate(earlier) if other == digest and n not in numbers), None))
    return numbers


def passes_by_source(draft: Draft) -> list[float]:
    """Returns how often the run, with any that it branched from, will have seen each source at its end."""
    course = course_of(draft)
    if not (draft.prepared and course.phases and draft.prepared.samples):
        raise Underivable
    end = course.position + course.learned_by(draft.steps, draft.global_size) - course.learned
    places = course.phase_at(end).places_at(end)
    return [place / rows for place, (rows, _) in zip(places, draft.prepared.sources, strict=True)]


def source_shares(data: Data, by_size: Sequence[float]) -> list[float]:
    """Returns each source's share of a whole run."""
    mixtures = [(0.0, data.weights or by_size), *((phase["at"], phase["weights"]) for phase in data.phases)]
    if any(len(weights) != len(by_size) or not any(weights) for _, weights in mixtures):
        raise Underivable
    ends = [*(at for at, _ in mixtures[1:]), 1.0]
    return [
        sum((end - at) * weights[number] / sum(weights) for (at, weights), end in zip(mixtures, ends, strict=True))
        for number in range(len(by_size))
    ]


def guessed_passes(draft: Draft) -> tuple[list[float], list[int]]:
    """Returns the passes and the tokens of each source, going by the size of its files."""
    found = draft.facts.data
    if not (found.source_bytes and all(found.source_bytes)):
        raise Underivable
    tokens = [math.ceil(draft.expected_tokens * size / found.total_bytes) for size in found.source_bytes]
    shares = source_shares(draft.config.data, tokens)
    return [draft.tokens * share / size for share, size in zip(shares, tokens, strict=True)], tokens

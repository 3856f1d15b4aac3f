"""Mixtures, and their phases."""

from collections.abc import Iterator
from itertools import pairwise

from trainyard.resolver.course import passes_by_source
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import WARNING, Problem
from trainyard.resolver.rules.rule import rule

MOST_PASSES = 40  # of a source. Past this, repeating it has been found to teach next to nothing


@rule("data-weights", keys=("data.path", "data.weights", "data.phases"))
def data_weights(draft: Draft) -> Iterator[Problem]:
    """A mixture, and each of its phases, has one weight for each source. Not all are 0."""
    data = draft.config.data
    named = [("data.weights", data.weights)] if data.weights else []
    named += [("data.phases", phase["weights"]) for phase in data.phases]
    for name, weights in named if draft.facts.data.sources and data.entries else ():
        if len(weights) != len(data.entries):
            kind = "data set" if data.datasets else "path"
            message = f"There are {len(weights)} weight(s) for {len(data.entries)} {kind}(s). Give one for each {kind}."
            yield Problem(message, keys=(name,))
            return
        if not any(weights):
            yield Problem("All weights are 0, so there would be nothing to learn from.", keys=(name,))
            return


@rule("data-phases", keys=("data.phases", "data.in_place"))
def data_phases(draft: Draft) -> Iterator[Problem]:
    """Each phase begins at a later share of the run than the one before, and before the run's end."""
    data = draft.config.data
    if any(first >= second for first, second in pairwise([*(phase["at"] for phase in data.phases), 1])):
        yield Problem(
            "Each `at` is a share of the run, below 1 and above the one before, as in [{at:0.9,weights:[1,5]}]."
        )
    elif not data.in_place and (data.phases or 0 in data.weights or len(data.datasets) > 1):
        message = "Phases, a weight of 0 and a list of data sets need an order for each source."
        yield Problem(message, [{"data.in_place": True}])


@rule("values-by-source", keys=("data.dataset",))
def values_by_source(draft: Draft) -> Iterator[Problem]:
    """A key that says how to read a source has one value for all of them, or one for each."""
    config, count = draft.config, draft.config.data.source_count
    for name in ("data.subset", "data.revision", "data.split", "data.eval_split", "data.max_tokens"):
        if isinstance(config[name], tuple) and len(config[name]) not in (1, count) and config.has_effect(name):
            yield Problem(
                f"{name} has {len(config[name])} values for {count} source(s). Give one, or one for each.", keys=(name,)
            )


@rule("source-repeats", keys=("data.weights",), severity=WARNING)
def source_repeats(draft: Draft) -> Iterator[Problem]:
    """A small source with a large weight is learned by heart. One that was read only in part need not repeat at all."""
    data = draft.config.data
    is_cut = data.max_tokens is not None and draft.was_chosen("data.max_tokens")
    if data.source_count == 1 and not is_cut:
        return
    for entry, passes, counts in zip(data.entries, passes_by_source(draft), draft.facts.data.counts, strict=False):
        if is_cut and counts.has_more and passes > 1:
            yield Problem(
                f"{entry} is seen {passes:.3g} times, though it has more than data.max_tokens. A new run or a branch "
                "with a higher limit reads on.",
                keys=("data.max_tokens",),
            )
        elif passes > MOST_PASSES * max(1, draft.epochs):
            yield Problem(f"{entry} is seen {passes:,.0f} times. Lower its weight, or shorten the run.")

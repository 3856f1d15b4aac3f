"""The best layouts of a job, each with the overrides that lead to it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

from trainyard.config.overrides import format_changes, merge_overrides
from trainyard.config.settings import COMMAND_LINE
from trainyard.errors import Refused
from trainyard.launch.dry_run import dry_run
from trainyard.planner.fewest_gpus import MOST_NODES, fewest_gpus
from trainyard.planner.table import Listed
from trainyard.resolver.checker import Checker
from trainyard.resolver.draft import Draft
from trainyard.resolver.estimates.room import device_room
from trainyard.resolver.findings import Finding
from trainyard.resolver.layouts.search import OFFLOAD_KEYS, SEARCHED_KEYS, Layout, Values, find_layouts
from trainyard.resolver.resolve import Resolution

# What is learned, as far as it is chosen with an eye on the layout.
_HELD = ("batch.global_size", "data.seq_len", "precision.dtype", "precision.main_grad")


class FailsTheCheck(Exception):
    """These overrides fail the check for another reason than their layout."""

    def __init__(self, overrides: list[str]) -> None:
        self.overrides = overrides


def _resolve(checker: Checker, overrides: list[str]) -> Resolution:
    resolution = checker.resolve(overrides)
    if resolution.draft.validated.invalid or resolution.draft.validated.unknown_keys:
        raise FailsTheCheck(overrides)
    return resolution


def _pinned(draft: Draft) -> list[str]:
    return [
        name
        for name in (*SEARCHED_KEYS, *OFFLOAD_KEYS)
        if name in draft.validated.given and draft.validated.settings.origin(name) is COMMAND_LINE
    ]


def on_fewest_gpus(checker: Checker, overrides: list[str]) -> list[str]:
    resolution = _resolve(checker, overrides)
    draft = resolution.draft
    if device_room(draft) is None:
        raise Refused("--fewest-gpus needs the memory of a GPU. Set cluster.gpu.")
    if _fails_in_any_layout(resolution):
        raise FailsTheCheck(overrides)
    size = fewest_gpus(draft, _pinned(draft))
    if size is None:
        raise Refused(f"The job fits on no cluster of up to {MOST_NODES:,} such nodes. {_remedies(draft)}")
    return merge_overrides(overrides, format_changes(size))


def best_layouts(checker: Checker, overrides: list[str], top: int, to_measure: bool) -> tuple[Draft, list[Listed]]:
    resolution = _resolve(checker, overrides)
    draft = resolution.draft
    found = find_layouts(draft, _pinned(draft))
    fastest = next(found, None)
    if fastest is None:
        if _fails_in_any_layout(resolution):
            raise FailsTheCheck(overrides)
        raise Refused(_why_none(draft))
    # What is wrong with the fastest is not its layout, so it is wrong with all.
    first, on_fastest = _reached(checker, overrides, draft, fastest)
    if on_fastest.errors if to_measure else _errors(on_fastest):
        is_wrong_as_typed = _fails_in_any_layout(resolution)
        raise FailsTheCheck(overrides if is_wrong_as_typed else merge_overrides(overrides, first.overrides))
    # The lengths of its documents may change the order, and its size the batch.
    has_layout = not resolution.errors
    if _has_read_data(
        checker, overrides if has_layout else merge_overrides(overrides, first.overrides), draft, to_measure
    ):
        return best_layouts(checker, overrides, top, to_measure)
    others = islice(_best_of_each(chain([fastest], found)), 1, None)
    reached = (_reached(checker, overrides, draft, layout) for layout in others)
    passing = (listed for listed, resolved in reached if not _errors(resolved))
    return draft, [first, *islice(passing, top - 1)]


def _reached(checker: Checker, overrides: list[str], draft: Draft, layout: Layout) -> tuple[Listed, Resolution]:
    """Names the keys in which the layout differs, and then each that would be chosen otherwise beside them."""
    wanted = {name: draft.config[name] for name in _HELD if draft.was_chosen(name)} | layout.values
    changes: Values = {}
    unreached = layout.changes_from(draft)
    while True:
        changes |= unreached
        if changes.get("sharding.group_size", 0) is None and layout.work.sharding.stage == 3:
            changes["sharding.group_size"] = layout.work.degrees.reducing  # null would leave it to be chosen
        words = format_changes(
            {name: value for name, value in changes.items() if value is not None or draft.was_set(name)}
        )
        resolution = checker.resolve(merge_overrides(overrides, words))
        config = resolution.draft.config
        unreached = {name: value for name, value in wanted.items() if config[name] != value and name not in changes}
        if not unreached:
            return Listed(layout, words), resolution


def _has_read_data(checker: Checker, overrides: list[str], draft: Draft, to_measure: bool) -> bool:
    """Prepares the user's data where `check` would or, before a measurement, where `train` would."""
    if draft.facts.data.prepared or draft.config.data.kind == "sample":
        return False
    if to_measure:
        from trainyard.launch.start import check_and_prepare  # which takes as long to import as the rest of a check

        report = check_and_prepare(checker, overrides)
    else:
        report = dry_run(checker, overrides)
    if report.plan is None:
        raise Refused(report.causes)
    return report.plan.data is not None


def _errors(resolution: Resolution) -> list[Finding]:
    """The sample text only stands in for the user's data, so its length rules out no layout."""
    stands_in = resolution.draft.config.data.kind == "sample"
    return [error for error in resolution.errors if not (stands_in and error.rule == "enough-data")]


def _fails_in_any_layout(resolution: Resolution) -> bool:
    layout_keys = {*SEARCHED_KEYS, *OFFLOAD_KEYS}
    return any(error.rule != "disk-space" and layout_keys.isdisjoint(error.keys) for error in _errors(resolution))


def _best_of_each(layouts: Iterable[Layout]) -> Iterator[Layout]:
    """Of layouts with the same degrees and stage, the fastest."""
    seen = set()
    for layout in layouts:
        identity = (replace(layout.work.degrees, replicas=1), layout.work.sharding.stage)
        if identity not in seen:
            seen.add(identity)
            yield layout


def _remedies(draft: Draft, *more: str) -> str:
    pinned = _pinned(draft)
    remedies = [f"leave {', '.join(pinned)} to the search"] if pinned else []
    if draft.config.precision.dtype == "fp32":
        remedies.append("choose precision=bf16")
    return f"You could {', '.join([*remedies, *more, 'shorten data.seq_len'])}, or change batch.global_size."


def _why_none(draft: Draft) -> str:
    hint = " `trainyard plan --fewest-gpus` finds how many GPUs it needs." if device_room(draft) else ""
    return (
        f"No valid layout of {draft.world_size} rank(s) both fits in memory and divides the global batch of "
        f"{draft.global_size}. {_remedies(draft, 'add ranks')}{hint}"
    )

import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

from trainyard.cli import check
from trainyard.cli.options import add_config_options, command_words, make_checker, print_json
from trainyard.cli.plan_table import Listed, layout_json, table
from trainyard.config.overrides import format_changes, merge_overrides
from trainyard.config.settings import COMMAND_LINE
from trainyard.errors import Refused
from trainyard.launch.dry_run import dry_run
from trainyard.resolver.checker import Checker
from trainyard.resolver.draft import Draft, Underivable
from trainyard.resolver.estimates.hardware import assumed_hardware
from trainyard.resolver.estimates.room import device_room
from trainyard.resolver.estimates.step_time import limit_of
from trainyard.resolver.fewest_gpus import MOST_NODES, fewest_gpus
from trainyard.resolver.findings import Finding
from trainyard.resolver.layouts import OFFLOAD_KEYS, SEARCHED_KEYS, Layout, Values, find_layouts
from trainyard.resolver.render import documents_assumed
from trainyard.resolver.resolve import Resolution

LISTED, MEASURED, STEPS = 10, 4, 9
# What is learned, as far as it is chosen with an eye on the layout.
_HELD = ("batch.global_size", "data.seq_len", "precision.dtype", "precision.main_grad")


class _Failed(Exception):
    """These overrides fail the check for another reason than their layout."""

    def __init__(self, overrides: list[str]) -> None:
        self.overrides = overrides


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 10**6:
        raise ArgumentTypeError(f"{text} is not a whole number from 1 to 999999")
    return int(text)


def configure(parser: ArgumentParser) -> None:
    add_config_options(parser)
    parser.add_argument(
        "--top", type=_positive, metavar="N", help=f"how many layouts to list ({LISTED}), or to measure ({MEASURED})"
    )
    parser.add_argument("--network-gbit", type=_positive, metavar="N", help="the same as cluster.network_gbit=N")
    parser.add_argument("--fewest-gpus", action="store_true", help="plan for the fewest GPUs on which the job fits")
    parser.add_argument("--measure", action="store_true", help="run the best layouts, and rank them by their real time")
    parser.add_argument("--steps", type=_positive, metavar="N", help=f"with --measure: steps of each run ({STEPS})")


def run(arguments: Namespace) -> int:
    if arguments.cfg:
        return check.run(arguments)
    if arguments.steps and not (arguments.measure and arguments.steps >= 3):
        raise Refused("--steps needs --measure, and at least 3 steps: the first third only warm up.")
    arguments.steps = arguments.steps or STEPS
    checker, overrides = make_checker(arguments, launching=arguments.measure), arguments.overrides
    if arguments.network_gbit:
        overrides = merge_overrides(overrides, [f"cluster.network_gbit={arguments.network_gbit}"])
    try:
        if arguments.fewest_gpus:
            overrides = _on_fewest_gpus(checker, overrides)
        draft, listed = _best_layouts(checker, overrides, arguments)
    except _Failed as failure:
        check.show(checker.check(failure.overrides), arguments)
        return 2
    except Underivable:
        if checker.resolve(overrides).errors:
            check.show(checker.check(overrides), arguments)
            return 2
        raise Refused(
            "Layouts cannot be ranked, as the model's size is not known. `trainyard check` says why."
        ) from None
    if arguments.measure:
        from trainyard.cli.plan_measure import measure_layouts  # which imports numpy and the clusters

        return measure_layouts(listed, draft, overrides, arguments)
    _show(listed, draft, overrides, arguments)
    return 0


def _resolve(checker: Checker, overrides: list[str]) -> Resolution:
    resolution = checker.resolve(overrides)
    if resolution.draft.validated.invalid or resolution.draft.validated.unknown_keys:
        raise _Failed(overrides)
    return resolution


def _pinned(draft: Draft) -> list[str]:
    return [
        name
        for name in (*SEARCHED_KEYS, *OFFLOAD_KEYS)
        if name in draft.validated.given and draft.validated.settings.origin(name) is COMMAND_LINE
    ]


def _on_fewest_gpus(checker: Checker, overrides: list[str]) -> list[str]:
    resolution = _resolve(checker, overrides)
    draft = resolution.draft
    if device_room(draft) is None:
        raise Refused("--fewest-gpus needs the memory of a GPU. Set cluster.gpu.")
    if any(map(_is_beyond_layout, _errors(resolution))):
        raise _Failed(overrides)
    size = fewest_gpus(draft, _pinned(draft))
    if size is None:
        raise Refused(f"The job fits on no cluster of up to {MOST_NODES:,} such nodes. {_remedies(draft)}")
    return merge_overrides(overrides, format_changes(size))


def _best_layouts(checker: Checker, overrides: list[str], arguments: Namespace) -> tuple[Draft, list[Listed]]:
    resolution = _resolve(checker, overrides)
    draft = resolution.draft
    found = find_layouts(draft, _pinned(draft))
    fastest = next(found, None)
    if fastest is None:
        if any(map(_is_beyond_layout, _errors(resolution))):
            raise _Failed(overrides)
        raise Refused(_why_none(draft))
    # What is wrong with the fastest is not its layout, so it is wrong with all.
    first, on_fastest = _reached(checker, overrides, draft, fastest)
    if on_fastest.errors if arguments.measure else _errors(on_fastest):
        is_wrong_as_typed = any(map(_is_beyond_layout, _errors(resolution)))
        raise _Failed(overrides if is_wrong_as_typed else merge_overrides(overrides, first.overrides))
    # The lengths of its documents may change the order, and its size the batch.
    has_layout = not resolution.errors
    if _has_read_data(
        checker, overrides if has_layout else merge_overrides(overrides, first.overrides), draft, arguments
    ):
        return _best_layouts(checker, overrides, arguments)
    others = islice(_best_of_each(chain([fastest], found)), 1, None)
    reached = (_reached(checker, overrides, draft, layout) for layout in others)
    passing = (listed for listed, resolved in reached if not _errors(resolved))
    return draft, [first, *islice(passing, (arguments.top or (MEASURED if arguments.measure else LISTED)) - 1)]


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


def _has_read_data(checker: Checker, overrides: list[str], draft: Draft, arguments: Namespace) -> bool:
    """Prepares the user's data where `check` would or, before a measurement, where `train` would."""
    if draft.facts.data.prepared or draft.config.data.kind == "sample":
        return False
    if arguments.measure:
        from trainyard.launch.start import check_and_prepare  # which takes as long to import as the rest of a check

        report = check_and_prepare(checker, overrides)
    else:
        report = dry_run(checker, overrides)
    if report.plan is None:
        raise Refused(" ".join(f"{error.message} ({error.rule})" for error in report.errors))
    return report.plan.data is not None


def _errors(resolution: Resolution) -> list[Finding]:
    """The sample text only stands in for the user's data, so its length rules out no layout."""
    stands_in = resolution.draft.config.data.kind == "sample"
    return [error for error in resolution.errors if not (stands_in and error.rule == "enough-data")]


def _is_beyond_layout(error: Finding) -> bool:
    return error.rule != "disk-space" and {*SEARCHED_KEYS, *OFFLOAD_KEYS}.isdisjoint(error.keys)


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


def _show(listed: list[Listed], draft: Draft, overrides: list[str], arguments: Namespace) -> None:
    hardware = assumed_hardware(draft)
    if arguments.json:
        cluster = {"nodes": draft.config.cluster.nodes, "procs_per_node": draft.procs_per_node}
        layouts = list(map(layout_json, listed))
        if arguments.fewest_gpus:  # so that the overrides alone lead there
            size = format_changes({f"cluster.{name}": value for name, value in cluster.items()})
            size += format_changes({"batch.global_size": draft.global_size})
            layouts = [each | {"overrides": merge_overrides(size, each["overrides"])} for each in layouts]
        print_json({"ok": True, "times_are_estimates_for": hardware.gpu.name, **cluster, "layouts": layouts})
        return
    fewest = ", the fewest that will do" if arguments.fewest_gpus else ""
    print(f"Layouts that fit {draft.world_size} x {hardware.gpu.name}{fewest}, ", end="")
    print(f"with a global batch of {draft.global_size}:\n")
    print("\n".join(table(listed, [{"limited by": limit_of(each.layout.time._asdict())} for each in listed])))
    found = draft.facts.data
    if draft.config.data.kind == "sample" and (found.most_tokens or 0) <= draft.config.data.seq_len:
        print("\nThe sample text does not fill one sequence, so add your own data to the command below.")
    if found.cache_folder and not found.prepared and draft.config.data.kind != "sample":
        print("\nYour data is unread. After `trainyard data`, the times follow the lengths of its documents.")
    basis = f"{hardware.calibration.runs} measured run(s)" if hardware.calibration else "a cost model"
    command = shlex.join(
        ["trainyard", "check", *command_words(arguments)[2:], *merge_overrides(overrides, listed[0].overrides)]
    )
    print(f"\nTimes are estimates from {basis}, for {documents_assumed(draft)}. The fastest:\n\n  {command}")

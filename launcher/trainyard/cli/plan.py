import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from trainyard.cli import check
from trainyard.cli.options import add_config_options, command_words, make_checker, print_json
from trainyard.config.overrides import format_changes, merge_overrides
from trainyard.errors import Refused
from trainyard.planner.ranking import FailsTheCheck, best_layouts, on_fewest_gpus
from trainyard.planner.table import Listed, layout_json, table
from trainyard.resolver.draft import Draft, Underivable
from trainyard.resolver.estimates.hardware import assumed_hardware
from trainyard.resolver.estimates.step_time import limit_of
from trainyard.resolver.render import documents_assumed

LISTED, MEASURED, STEPS = 10, 4, 9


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
            overrides = on_fewest_gpus(checker, overrides)
        top = arguments.top or (MEASURED if arguments.measure else LISTED)
        draft, listed = best_layouts(checker, overrides, top, arguments.measure)
    except FailsTheCheck as failure:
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
    print(table(listed, [{"limited by": limit_of(each.layout.time._asdict())} for each in listed]))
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

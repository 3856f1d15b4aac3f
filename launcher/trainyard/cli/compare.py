from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from trainyard.cli.options import add_json_option, print_json
from trainyard.errors import Refused
from trainyard.history import comparing
from trainyard.units import format_metric, format_table, printable


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="two or more; each is held against the first")
    parser.add_argument(
        "--tolerance", type=float, default=1e-3, metavar="SHARE", help="by which losses part; default: 0.001"
    )
    add_json_option(parser)


def run(arguments: Namespace) -> int:
    if len(arguments.runs) < 2:
        raise Refused("Name two runs or more. `trainyard status` shows one.")
    if not 0 <= arguments.tolerance < 1:
        raise Refused(f"--tolerance is a share from 0 to 1, not {arguments.tolerance:g}.")
    runs = comparing.open_runs(arguments.runs)
    names = list(map(printable, comparing.short_names(runs)))
    tables = {
        "keys": comparing.key_differences(runs),
        "data": comparing.data_differences(runs),
        "software": comparing.software_differences(runs),
        "metrics": comparing.metrics_of(runs),
    }
    partings = [comparing.parting(runs[0], other, arguments.tolerance) for other in runs[1:]]
    if arguments.json:
        print_json({"ok": True, "runs": [run.path for run in runs], **tables, "partings": list(map(asdict, partings))})
        return 0
    rows = [["", *names]]
    for title, table in tables.items():
        rows.append([title if table else f"{title}: the same", *[""] * len(runs)])
        rows += [
            [f"  {name}", *(printable(format_metric(name, value)) for value in values)]
            for name, values in table.items()
        ]
    print(*format_table(rows), "", sep="\n")
    for name, found in zip(names[1:], partings, strict=True):
        print(f"{names[0]} and {name} {_told(found)}.")
    return 0


def _told(found: comparing.Parting) -> str:
    if not found.common_steps:
        return "have no step in common"
    if found.losses is None:
        how = f"within the tolerance, and differ from step {found.differs_at} on" if found.differs_at else "exactly"
        return f"have the same loss in all {found.common_steps:,} common steps, {how}"
    losses = " and ".join("no number" if loss is None else f"{loss:.6g}" for loss in found.losses)
    earlier = f". They differ a little from step {found.differs_at} on" if found.differs_at != found.step else ""
    return f"part at step {found.step}, with losses of {losses}{earlier}"

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from trainyard.cli.options import add_json_option, print_json
from trainyard.history.listing import Row, list_jobs, usual_values
from trainyard.runs.folder import RunFolder
from trainyard.units import format_bytes, format_table, printable

MOST_KEYS, LONGEST_VALUE = 6, 40


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default=".", metavar="DIR", help="default: this one")
    add_json_option(parser)


def run(arguments: Namespace) -> int:
    rows, top = list_jobs(arguments.folder), RunFolder(arguments.folder).path
    if arguments.json:
        print_json({"ok": True, "runs": list(map(asdict, rows))})
        return 0
    if not rows:
        print(f"There is no run or sweep under {printable(arguments.folder)}.")
        return 0
    usual, table = usual_values(rows), [["run", "state", "progress", "loss", "held out", "tokens/s", "size", "keys"]]
    for row in rows:
        own = {name: value for name, value in row.keys.items() if row.kind == "sweep" or usual.get(name) != value}
        table.append([printable(str(row.dir.relative_to(top))), *_figures(row), _keys(own, MOST_KEYS)])
    print(*format_table(table), sep="\n")
    if usual:
        print(f"\nWhere a row does not say otherwise: {_keys(usual, len(usual))}")
    return 0


def _figures(row: Row) -> list[str]:
    progress = f"{row.step}/{row.steps}{' points' if row.kind == 'sweep' else ''}" if row.steps else ""
    losses = ["" if loss is None else f"{loss:.4f}" for loss in (row.loss, row.eval_loss)]
    speed = f"{row.tokens_per_second:,.0f}" if row.tokens_per_second else ""
    return [row.state, progress, *losses, speed, format_bytes(row.bytes)]


def _keys(values: dict[str, str], most: int) -> str:
    words = [
        f"{name}={value if len(value) <= LONGEST_VALUE else '...' + value[3 - LONGEST_VALUE :]}"
        for name, value in values.items()
    ]
    return printable(" ".join(words[:most])) + (f" and {len(words) - most} more" if words[most:] else "")

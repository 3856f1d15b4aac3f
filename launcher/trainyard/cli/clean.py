import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from trainyard.cli.options import add_json_option, print_json
from trainyard.history.cleaning import find_spare, remove
from trainyard.units import format_bytes, format_table, printable


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", default=".", metavar="DIR", help="a run, or a folder of them; default: this one"
    )
    parser.add_argument("--yes", action="store_true", help="remove what is shown")
    add_json_option(parser)


def run(arguments: Namespace) -> int:
    spare = find_spare(arguments.folder)
    if spare and not arguments.json:
        print(
            *format_table([[one.kind, format_bytes(one.bytes), printable(str(one.path))] for one in spare]),
            "",
            sep="\n",
            flush=True,
        )
    reasons = remove(spare) if arguments.yes else []
    for reason in reasons:
        print(f"warning: {printable(reason)}", file=sys.stderr)
    freed = sum(one.bytes for one in spare if not one.path.exists())
    if arguments.json:
        print_json({"ok": not reasons, "spare": list(map(asdict, spare)), "freed_bytes": freed})
    elif not spare:
        print("There is nothing to remove.")
    elif arguments.yes:
        print(f"Freed {format_bytes(freed)}.")
    else:
        print(
            f"Nothing was removed. The same command with --yes frees {format_bytes(sum(one.bytes for one in spare))}."
        )
    return 1 if reasons else 0

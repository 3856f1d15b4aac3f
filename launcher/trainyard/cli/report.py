from argparse import ArgumentParser, Namespace
from pathlib import Path

from trainyard.cli.options import add_json_option, print_json
from trainyard.errors import Refused
from trainyard.history.comparing import open_runs
from trainyard.history.run_page import MOST_RUNS, run_page
from trainyard.runs.folder import holds_sweep
from trainyard.storage import write_atomically
from trainyard.sweeps.folder import SweepFolder
from trainyard.sweeps.page import results_page
from trainyard.sweeps.results import collect


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="one or more runs, or a sweep")
    parser.add_argument("--out", "-o", type=Path, metavar="FILE", help="default: in the folder that is named first")
    add_json_option(parser)


def run(arguments: Namespace) -> int:
    if len(arguments.runs) > MOST_RUNS:
        raise Refused(f"A page holds up to {MOST_RUNS} runs, and these are {len(arguments.runs)}. Name fewer.")
    if arguments.out and arguments.out.suffix not in (".html", ".htm"):
        raise Refused(f"--out {arguments.out}: name a file that ends in .html.")
    if len(arguments.runs) == 1 and holds_sweep(arguments.runs[0]):
        sweep = SweepFolder(arguments.runs[0])
        text, out = results_page(collect(sweep)), arguments.out or sweep.html
    else:
        runs = open_runs(arguments.runs)
        text, out = run_page(runs), arguments.out or runs[0].report.with_stem("comparison" if runs[1:] else "report")
    try:
        write_atomically(out, text)
    except OSError as error:
        raise Refused(f"{out} cannot be written: {error.strerror}. Name another file in --out.") from error
    if arguments.json:
        print_json({"ok": True, "file": out.absolute()})
    else:
        print(f"Wrote {out}")
    return 0

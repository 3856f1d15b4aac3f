import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

import yaml

from trainyard.cli.options import add_json_option, print_json
from trainyard.errors import Refused
from trainyard.importer import import_config
from trainyard.importer.result import Outcome
from trainyard.units import printable


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="a YAML of Axolotl, LLaMA-Factory or TRL, or a DeepSpeed JSON"
    )
    parser.add_argument("--task", choices=["sft", "dpo", "reward"], help="the TRL command that the file is for")
    add_json_option(parser)
    parser.epilog = "example:\n  trainyard import qlora.yml > mine.yaml\n  trainyard check mine.yaml"


def run(arguments: Namespace) -> int:
    imported = import_config(arguments.file, arguments.task)
    remarks = sorted(imported.remarks, key=lambda remark: (list(Outcome).index(remark.outcome), remark.key))
    keys = dict.fromkeys(remark.key.partition(".")[0] for remark in imported.refusals)
    error = f"{arguments.file} would be another job here, by {', '.join(keys)}. Change or remove those keys."
    if arguments.json:
        outcome = {"ok": False, "error": error} if keys else {"ok": True, "config": imported.config()}
        print_json({**outcome, "tool": imported.tool, "remarks": list(map(asdict, remarks))})
        return Refused.exit_code if keys else 0
    if not keys:
        print(f"# Imported from {imported.tool}. Name this file after `trainyard check` or `trainyard train`.")
        print(yaml.safe_dump(imported.config(), sort_keys=False), end="", flush=True)
    for remark in remarks if not keys else imported.refusals:
        print(printable(f"{remark.outcome:9} {remark.key}: {remark.message}"), file=sys.stderr)
    if keys:
        raise Refused(printable(error))
    return 0

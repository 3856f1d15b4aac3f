import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

import yaml

from trainyard.cli.options import add_json_option, print_json
from trainyard.importer import import_deepspeed
from trainyard.importer.translation import Outcome


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a DeepSpeed JSON config")
    add_json_option(parser)
    parser.epilog = (
        "example:\n  trainyard import ds_config.json > mine.yaml\n  trainyard check --config-dir . --config-name mine"
    )


def run(arguments: Namespace) -> int:
    translation = import_deepspeed(arguments.file)
    remarks = sorted(translation.remarks, key=lambda remark: (list(Outcome).index(remark.outcome), remark.key))
    if arguments.json:
        print_json({"ok": True, "config": translation.config(), "remarks": list(map(asdict, remarks))})
        return 0
    print("# Imported from a DeepSpeed config. Use it with --config-dir and --config-name.")
    print(yaml.safe_dump(translation.config(), sort_keys=False), end="", flush=True)
    for remark in remarks:
        print(f"{remark.outcome:9} {remark.key}: {remark.message}", file=sys.stderr)
    return 0

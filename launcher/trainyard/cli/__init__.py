"""The command line. Each command is a module with `configure(parser)` and `run(arguments)`."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from trainyard.errors import TrainyardError, did_you_mean
from trainyard.versions import installed

# Name -> (module, summary). Only the chosen one is imported.
COMMANDS = {
    "train": ("train", "check, launch and train; the same run.dir again resumes"),
    "check": ("check", "the dry-run: findings and the plan; starts nothing"),
    "plan": ("plan", "valid layouts for this model and cluster, ranked, each as overrides"),
    "verify": ("verify", "a few steps of this config against one plain process"),
    "sweep": ("sweep", "many runs, from Hydra's sweep grammar; --dry-run only checks them"),
    "status": ("status", "how a run or a sweep stands"),
    "logs": ("logs", "the logs of a run or a sweep"),
    "cancel": ("cancel", "stops a run or a sweep, with a checkpoint"),
    "data": ("data", "prepares the data and shows what the model will see"),
    "export": ("export", "a run's weights as a Hugging Face folder"),
    "import": ("import_json", "a DeepSpeed JSON as a config of ours"),
    "explain": ("explain", "a rule or a key; with neither, the list of them"),
    "doctor": ("doctor", "checks this machine: versions, compiler, kernels, devices, an all-reduce"),
    "completion": ("completion", "a completion script for your shell"),
    "schema": ("schema", "the JSON Schema of config files, for editors"),
}
INTERRUPTED = 130


def _overview() -> str:
    from trainyard.cli.options import groups_and_examples

    commands = "\n".join(f"  {name:11} {summary}" for name, (_, summary) in COMMANDS.items())
    return (
        "usage: trainyard COMMAND [OVERRIDES]\n\n"
        "A config that passes the check trains. One that cannot is refused at once, with the fix.\n\n"
        f"commands:\n{commands}\n\n{groups_and_examples()}"
    )


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "help", "--version"):
        print(f"trainyard {installed('trainyard')}" if name == "--version" else _overview())
        return 0
    if name not in COMMANDS:
        hint = f" Did you mean `trainyard train {name}`?" if "=" in name else did_you_mean(name, COMMANDS)
        print(f"error: there is no command {name}.{hint} See `trainyard --help`.", file=sys.stderr)
        return 2
    module, summary = COMMANDS[name]
    command = import_module(f"trainyard.cli.{module}")
    parser = argparse.ArgumentParser(
        f"trainyard {name}", description=summary, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.set_defaults(command=name, wants_help=not {"-h", "--help"}.isdisjoint(rest))
    command.configure(parser)
    arguments = parser.parse_intermixed_args(rest)
    try:
        return command.run(arguments)
    except TrainyardError as error:
        if getattr(arguments, "json", False):
            print(json.dumps({"ok": False, "error": str(error)}))
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as in `trainyard check | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1

"""Runs the command that the arguments name, and turns its errors into a message and an exit code."""

import argparse
import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from importlib import import_module

from trainyard.errors import TrainyardError, did_you_mean
from trainyard.redaction import redact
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
    "list": ("list_runs", "the runs and sweeps under a folder, and the keys in which they differ"),
    "compare": ("compare", "what differed between runs, their metrics, and where their losses part"),
    "report": ("report", "one page of curves for a run, or for several"),
    "data": ("data", "prepares the data and shows what the model will see"),
    "eval": ("evaluate", "the held-out metrics of a run or a model, with no training"),
    "export": ("export", "a run's weights as a Hugging Face folder"),
    "clean": ("clean", "shows old checkpoints and unused caches; --yes removes them"),
    "import": ("import_config", "a config of Axolotl, LLaMA-Factory, TRL or DeepSpeed as one of ours"),
    "explain": ("explain", "a rule or a key; with neither, the list of them"),
    "doctor": ("doctor", "checks this machine: versions, compiler, kernels, devices, an all-reduce"),
    "completion": ("completion", "a completion script for your shell"),
    "schema": ("schema", "the JSON Schema of config files, for editors"),
}


def _overview() -> str:
    from trainyard.cli.options import groups_and_examples

    commands = "\n".join(f"  {name:11} {summary}" for name, (_, summary) in COMMANDS.items())
    return (
        "usage: trainyard COMMAND [OVERRIDES]\n\n"
        "A config that passes the check trains. One that cannot is refused at once, with the fix.\n\n"
        f"commands:\n{commands}\n\n{groups_and_examples()}"
    )


def quieten_libraries() -> None:
    """The ranks' logs keep what libraries say. PYTHONWARNINGS=default shows it here too."""
    if not sys.warnoptions:
        logging.disable(logging.WARNING)
        warnings.showwarning = lambda *_, **__: None  # a filter would not last, as libraries add their own


def load_command(words: Sequence[str]) -> Callable[[], int]:
    """Imports what the command needs, and returns the function that runs it."""
    name, *rest = list(words) or ["--help"]
    if name in ("-h", "--help", "help", "--version"):
        print(f"trainyard {installed('trainyard')}" if name == "--version" else _overview())
        return lambda: 0
    if name not in COMMANDS:
        hint = f" Did you mean `trainyard train {name}`?" if "=" in name else did_you_mean(name, COMMANDS)
        print(redact(f"error: there is no command {name}.{hint} See `trainyard --help`."), file=sys.stderr)
        return lambda: 2
    module, summary = COMMANDS[name]
    command = import_module(f"trainyard.cli.{module}")
    parser = argparse.ArgumentParser(
        f"trainyard {name}", description=summary, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.set_defaults(command=name, wants_help=not {"-h", "--help"}.isdisjoint(rest))
    command.configure(parser)
    return partial(_run, command.run, parser.parse_intermixed_args(rest))


def _run(command: Callable[[argparse.Namespace], int], arguments: argparse.Namespace) -> int:
    try:
        with _reading_first_word(arguments):
            exit_code = command(arguments)
    except TrainyardError as error:
        with suppress(OSError):
            if getattr(arguments, "json", False):
                print(json.dumps({"ok": False, "error": str(error)}))
            print(f"error: {error}", file=sys.stderr)
        exit_code = error.exit_code
    except BrokenPipeError:  # as in `trainyard check | head`
        exit_code = 1
    lost_output = _drop_unwritable_output()
    # The work of these two is the run, whose exit code stands.
    return exit_code or int(lost_output and arguments.command not in ("train", "sweep"))


def _reading_first_word(arguments: argparse.Namespace) -> AbstractContextManager[None]:
    if arguments.command == "eval" or not getattr(arguments, "overrides", None):
        return nullcontext()
    from trainyard.cli.first_word import with_first_word

    return with_first_word(arguments)


def _drop_unwritable_output() -> bool:
    """Says whether there was any. Python would try once more at exit, complain, and exit with a code of its own."""
    dropped = False
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            dropped = True
    return dropped

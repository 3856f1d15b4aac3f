"""A command's first word may be a YAML file or a run's folder, in place of --config-dir and --config-name."""

import glob
import os
import shlex
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainyard.cli.evaluated_run import PATH_KEYS, from_here
from trainyard.config.overrides import format_changes, merge_overrides, override_name, run_dir_override
from trainyard.config.settings import flatten
from trainyard.config.tree import SUFFIXES
from trainyard.config.yaml_file import read_yaml
from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.resolver.choices.earlier import LENGTH_KEYS
from trainyard.runs.folder import RunFolder, holds_sweep


@contextmanager
def with_first_word(arguments: Namespace) -> Iterator[None]:
    word, *typed = arguments.overrides or [""]
    path = RunFolder(word).path if word and "://" not in word else None
    is_path = path and (os.path.exists(path) if "=" in word or word.startswith("~") else True)  # noqa: PTH110
    if not (path and is_path):
        yield
        return
    if arguments.config_name != "config":
        raise Refused(f"{word} and --config-name each name the config. Leave one of them out.")
    arguments.first_word, arguments.typed_dirs = word, arguments.config_dir
    arguments.config_dir = [str(Path(folder).expanduser().absolute()) for folder in arguments.config_dir]
    if path.suffix in SUFFIXES and os.path.isfile(path):  # noqa: PTH113
        arguments.config_dir.insert(0, str(path.parent))
        arguments.config_name, arguments.overrides = path.name, merge_overrides(_beside(path), typed)
        yield
        return
    plan = _plan_in(RunFolder(path), word)
    arguments.config_dir.insert(0, str(path))
    named = set(map(override_name, typed))
    others = {name: None for name in LENGTH_KEYS[1:] if plan.config[name] and named & {*LENGTH_KEYS} - {name}}
    arguments.overrides = merge_overrides([run_dir_override(path), *format_changes(others)], map(from_here, typed))
    with plan.in_working_dir():
        yield


def _plan_in(run: RunFolder, word: str) -> Plan:
    if os.path.isdir(run.path) and holds_sweep(run.path):  # noqa: PTH112
        raise Refused(f"{word} holds a sweep. Go on with its `trainyard sweep` command, or name one of its points.")
    if not (os.path.isfile(run.plan) and run.config.is_file()):  # noqa: PTH113
        raise Refused(f"{word} is no YAML file, no run's folder, and no override, which is written key=value.")
    return Plan.load(run.plan, to_launch=False)


def _beside(file: Path) -> list[str]:
    """Returns overrides for the file's paths that are not found from here, but from the file's own folder."""
    from trainyard.importer.peers import tool_of  # here, or every command with an override would load the importers

    content = read_yaml(file).content
    if tool := tool_of(content):
        raise Refused(
            f"{file.name} is {tool}'s. Bring it over with: trainyard import {shlex.quote(str(file))} > mine.yaml"
        )

    def found(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(found, value))
        is_beside = isinstance(value, str) and not _exists(value, Path()) and _exists(value, file.parent)
        return str(file.parent / value) if is_beside else value

    paths = {name: value for name, value in flatten(content) if name in PATH_KEYS and name != "run.dir"}
    return format_changes({name: found(value) for name, value in paths.items() if found(value) != value})


def _exists(pattern: str, folder: Path) -> bool:
    return any(glob.iglob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207

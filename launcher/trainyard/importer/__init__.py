"""Turns another tool's config into one of ours, and accounts for every key of it."""

from pathlib import Path

from trainyard.config.tree import SUFFIXES
from trainyard.config.yaml_file import read_yaml
from trainyard.errors import Refused
from trainyard.importer.deepspeed import import_deepspeed
from trainyard.importer.peers import import_job, tool_of
from trainyard.importer.result import Imported


def import_config(path: Path, task: str | None = None) -> Imported:
    """`task` names TRL's command, which its files do not."""
    try:
        content = read_yaml(path).content
    except Refused:
        if path.suffix in SUFFIXES:
            raise
        content = {}  # DeepSpeed's JSON may have comments
    tool = tool_of(content)
    if task and tool != "TRL":
        raise Refused(f"--task is for TRL's files, and {path} is not one. Leave it out.")
    if tool:
        return import_job(path, content, tool, task)
    if path.suffix in SUFFIXES:
        raise Refused(
            f"{path} is no training job of Axolotl, which has base_model, or of LLaMA-Factory or TRL, which have "
            "model_name_or_path and a data set. A DeepSpeed config must be JSON."
        )
    return import_deepspeed(path)

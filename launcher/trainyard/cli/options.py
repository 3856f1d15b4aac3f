"""The options that every command with a config shares."""

import json
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Hydra and the resolver are most of the time of a command that reads no config
    from trainyard.resolver.checker import Checker

EXAMPLES = """examples:
  trainyard train precision=bf16 cluster.procs_per_node=2 sharding.stage=2
  trainyard train model=hf model.path=distilbert/distilgpt2 data=text data.path=book.txt
  trainyard check model=llama3_8b precision=bf16 sharding.stage=3 cluster.gpu=h100_80gb cluster.procs_per_node=8"""


def groups_and_examples() -> str:
    from trainyard.config.tree import ConfigTree

    tree = ConfigTree([], "config")
    groups = "\n".join(f"  {group:11} {', '.join(tree.get_group_options(group))}" for group in tree.groups())
    return f"groups (choose with group=option; set any key with key=value):\n{groups}\n\n{EXAMPLES}"


def add_json_option(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON alone on standard output")


def add_job_options(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder of a run, a sweep, or one of its points")
    for name in ("context", "namespace"):
        parser.add_argument(f"--{name}", help=f"the cluster.{name} of a job that another machine submitted")
    add_json_option(parser)


def add_config_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="OVERRIDE",
        help="key=value, group=option, +key=value or ~key. The first may be a YAML file or a run's folder",
    )
    parser.add_argument(
        "--config-dir", "-cd", action="append", default=[], metavar="DIR", help="your own conf folder, on top of ours"
    )
    parser.add_argument("--config-name", "-cn", default="config", metavar="NAME", help="the primary config")
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the composed config, and do nothing else")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: resolve interpolations too")
    add_json_option(parser)
    if parser.get_default("wants_help"):
        parser.epilog = groups_and_examples()


def make_checker(arguments: Namespace, launching: bool = False) -> "Checker":
    from trainyard.resolver.checker import Checker

    return Checker(arguments.config_dir, arguments.config_name, launching)


def command_words(arguments: Namespace) -> list[str]:
    """Returns the user's command without its overrides, to build the next one on."""
    if "first_word" in arguments:
        folders = [word for folder in arguments.typed_dirs for word in ("--config-dir", folder)]
        return ["trainyard", arguments.command, arguments.first_word, *folders]
    folders = [word for folder in arguments.config_dir for word in ("--config-dir", folder)]
    name = ["--config-name", arguments.config_name] if arguments.config_name != "config" else []
    return ["trainyard", arguments.command, *folders, *name]


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2, default=str), flush=True)

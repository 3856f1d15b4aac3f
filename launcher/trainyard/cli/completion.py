"""The script asks this command for candidates, so it knows your own conf folder and never goes out of date."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin

from trainyard.cli.dispatch import COMMANDS
from trainyard.config.schema import KEYS
from trainyard.config.tree import ConfigTree
from trainyard.errors import Refused
from trainyard.resolver.catalogue import CHOICES
from trainyard.resolver.rules.built_in import RULES

SCRIPTS = {
    "bash": r"""_trainyard() {
    local line=${COMP_LINE:0:COMP_POINT} IFS=$'\n'
    COMPREPLY=($(trainyard completion --line="$line" 2>/dev/null))
    # Bash breaks words at =, and replaces only what follows it.
    [[ ${line##* } == *=* && $COMP_WORDBREAKS == *=* ]] && COMPREPLY=("${COMPREPLY[@]#*=}")
    [[ ${#COMPREPLY[@]} == 1 && $COMPREPLY != *= ]] && COMPREPLY[0]+=" "
    return 0
}
complete -o nospace -o default -F _trainyard trainyard""",
    "zsh": r"""_trainyard() {
    local -a found
    found=(${(f)"$(trainyard completion --line="${(j: :)words[1,CURRENT-1]} $PREFIX" 2>/dev/null)"})
    if (( ! $#found )); then
        compset -P '*='
        _files
        return
    fi
    compadd -Q -S '' -- ${(M)found:#*=}
    compadd -Q -- ${found:#*=}
}
compdef _trainyard trainyard""",
    "fish": r"""complete -c trainyard -a '(trainyard completion --line=(commandline -cp) 2>/dev/null)'""",
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("shell", nargs="?", choices=list(SCRIPTS), default="bash")
    parser.add_argument("--line", help=SUPPRESS)
    parser.epilog = (
        'bash:  eval "$(trainyard completion bash)"\n'
        'zsh:   eval "$(trainyard completion zsh)"\n'
        "fish:  trainyard completion fish | source"
    )


def run(arguments: Namespace) -> int:
    lines = [SCRIPTS[arguments.shell]] if arguments.line is None else candidates(arguments.line)
    for line in lines:
        print(line)
    return 0


def candidates(line: str) -> list[str]:
    """Returns the completions of the line's last word. If there are none, the shell offers files."""
    before = line.split()
    word = before.pop() if line and not line[-1].isspace() else ""
    return sorted({option for option in _options(before[1:], word) if option.startswith(word)})


def _options(before: list[str], word: str) -> list[str]:
    if not before:
        return list(COMMANDS)
    if before[0] not in COMMANDS:
        return []
    parser = ArgumentParser()
    import_module(f"trainyard.cli.{COMMANDS[before[0]][0]}").configure(parser)
    actions = [action for action in parser._actions if action.help != SUPPRESS]
    if word.startswith("-"):
        return [flag for action in actions for flag in action.option_strings if flag.startswith("--")]
    for action in actions:
        if before[-1] in action.option_strings and action.nargs != 0:
            return list(map(str, action.choices or ()))
    if before[0] == "explain":
        return [*KEYS, *(rule.name for rule in RULES)]
    if any(action.dest == "overrides" for action in actions):
        return _overrides(before, word)
    return [str(choice) for action in actions if not action.option_strings for choice in action.choices or ()]


def _overrides(before: list[str], word: str) -> list[str]:
    try:
        folders = [Path(value).expanduser() for flag, value in pairwise(before) if flag in ("--config-dir", "-cd")]
        tree = ConfigTree(folders, "config")
    except (Refused, RuntimeError):
        tree = ConfigTree([], "config")
    name, equals, _ = word.partition("=")
    if not equals:
        return [f"{known}=" for known in (*tree.groups(), *KEYS)]
    values = tree.get_group_options(name) if name in tree.groups() else _values(name)
    return [f"{name}={value}" for value in values]


def _values(name: str) -> list[str]:
    if name not in KEYS or KEYS[name].is_open:
        return []
    kind = KEYS[name].type
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return ["true", "false"] if kind is bool else CHOICES.get(name, [])

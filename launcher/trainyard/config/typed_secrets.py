"""Refuses a secret that is written out. It would go wherever the config goes, and so is stopped before all else."""

import re
import shlex
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from trainyard.config.settings import flatten
from trainyard.errors import Refused
from trainyard.redaction import UNLIKE_A_WORD, UNMISTAKABLE, has_shape_of_secret, names_a_secret, secret_variables

_REFERENCE = re.compile(r"\$\{(oc\.env:\s*\w+\s*(,\s*(null|''|\"\")\s*)?|[\w.]+)\}")
_ASSIGNMENT = re.compile(r"""(?P<name>[A-Za-z_][\w-]*)=["']?(?P<value>[^\s"',;&]*)""")
_OPTION = re.compile(r"""(?:--|\bset )(?P<name>[A-Za-z][\w-]*) +["']?(?P<value>[^\s"'-][^\s"']*)""")
_LOGIN = re.compile(r"\bwandb login +(--\S+ +)*[\"']?\w{20,}")
_SWITCHES = ("", "0", "1", "true", "false", "yes", "no", "none", "null", "???")


def refuse_secrets(values: Iterable[tuple[str, Any, object]]) -> None:
    """Each of `values` is a key, its value and the place where it was written."""
    in_environment = secret_variables()
    for name, value, place in values:
        if variable := variable_for_secret(name, value, in_environment):
            raise Refused(
                f"{name} ({place}) holds a secret, which would be stored with the run and shown to its tracker. "
                f"Export it as {variable}, and {_safe_form(name, variable)}"
            )


def variable_for_secret(name: str, value: Any, in_environment: Mapping[str, str]) -> str | None:
    """Returns the variable that should hold it, if the value has a secret."""
    if isinstance(value, Mapping):
        found = (variable_for_secret(inner, item, in_environment) for inner, item in flatten(value, f"{name}."))
    elif isinstance(value, list | tuple):
        found = (variable_for_secret(name, item, in_environment) for item in value)
    elif isinstance(value, str | int):
        text = str(value)
        return next((known for known, secret in in_environment.items() if secret in text), None) or _by_form(name, text)
    else:
        return None
    return next(filter(None, found), None)


@lru_cache(maxsize=4096)
def _by_form(name: str, written: str) -> str | None:
    leaf, text = name.rpartition(".")[2], _REFERENCE.sub("$", written)
    is_variables_key = name.startswith("cluster.env.") and leaf.endswith("_KEY") and len(text) >= UNLIKE_A_WORD
    # A reference that is left has a default, which would be the secret.
    if text == written and (names_a_secret(leaf) or is_variables_key) and _is_written_out(leaf, text.lstrip("$")):
        return _as_variable(leaf)
    if name.startswith(("cluster.", "tracker.")) and name != "cluster.secrets":  # a prompt may be about passwords
        for found in (*_ASSIGNMENT.finditer(text), *_OPTION.finditer(text)):
            is_a_vaults_entry = found["name"] == "secret"  # as in gcloud's --secret=NAME
            if names_a_secret(found["name"]) and not is_a_vaults_entry and _is_written_out(*found.groups()):
                return _as_variable(found["name"])
        if _LOGIN.search(text):
            return "WANDB_API_KEY"
    return "MY_SECRET" if has_shape_of_secret(text) else None


def _is_written_out(name: str, value: str) -> bool:
    """A switch, a shell's variable, a command's output and a tokenizer's mark are not."""
    is_long_enough = len(value) >= UNMISTAKABLE or "pass" in name.lower()  # people choose those
    return is_long_enough and value.lower() not in _SWITCHES and not value.startswith(("$", "`", "\\$", "<", "["))


def _as_variable(name: str) -> str:
    return re.sub(r"\W", "_", name).upper()


def _safe_form(name: str, variable: str) -> str:
    reference = f"${{oc.env:{variable}}}"
    if name == "cluster.setup":
        as_variable = shlex.quote(f"cluster.env.{variable}={reference}")
        return f"write {reference} in its place, within single quotes. To only give it to the ranks, set {as_variable}"
    example = f", as in {shlex.quote(f'{name}={reference}')}" if name.startswith("cluster.env.") else ""
    return f"write {reference} in its place, within single quotes{example}"

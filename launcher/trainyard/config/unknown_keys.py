"""Finds what an unknown key was meant to be."""

import re
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from trainyard.config.interpolation import has_reference
from trainyard.config.schema import KEYS, SECTIONS, holds_text
from trainyard.config.settings import Settings
from trainyard.config.tree import BUILT_IN, RECIPES
from trainyard.config.values import BadValue, convert
from trainyard.errors import nearest
from trainyard.problems import Problem

_SURE = 0.75  # similarity; a key is rewritten on the strength of it
_CANDIDATES = 3
# What other launchers call our keys, where the spelling is no guide.
_OTHER_NAMES = {
    "learning_rate": "lr",
    "max_grad_norm": "max_norm",
    "gradient_accumulation_steps": "accumulation",
    "micro_batch_size": "micro_size",
    "global_batch_size": "global_size",
    "gradient_checkpointing": "recompute",
    "max_steps": "steps",
    "warmup_ratio": "warmup_fraction",
    "zero_stage": "stage",
}


def unknown_key(name: str, settings: Settings) -> Problem:
    remove = {f"~{name}": None}
    if name in SECTIONS:
        inner = [other for other in KEYS if other.startswith(name + ".")]
        shown = inner if len(inner) <= 6 else [*inner[:6], "..."]
        message = f"{name} is a section, and holds keys: {', '.join(shown)}."
        if not (BUILT_IN / name).is_dir():
            return Problem(message, [remove], keys=(name,))
        return Problem(
            f"{message} In a file, choose one of its options under `defaults`, as in `- override /{name}: OPTION`.",
            [{name: settings.as_typed(name)}, remove],
            keys=(name,),
        )
    if (item := re.match(r"(.+?)\.\d+(\.|$)", name)) and item[1] in KEYS:
        message = (
            f"{item[1]} has no such item, counting from 0. A longer list is set as a whole, as in '{item[1]}=[a,b]'."
        )
        return Problem(message, [remove], keys=(name,))
    if name.startswith("optimizer.groups."):
        example = "'optimizer.groups=[{pattern:embed,lr:1e-4}]'"
        return Problem(f"optimizer.groups is a list, and is set as a whole: {example}.", [remove], keys=(name,))
    candidates = _meant_keys(name)
    if not candidates:
        return Problem(f"There is no key {name}. `trainyard explain` lists the keys.", [remove], keys=(name,))
    values = {
        other: settings.as_typed(name) if other not in KEYS or holds_text(other) else settings.values[name]
        for other in candidates
    }
    match = next((other for other in candidates if not _misfit(other, values[other])), candidates[0])
    message = f"There is no key {name}. Did you mean {match}?"
    if misfit := _misfit(match, values[match]):
        fixes = [remove | {match: other} for other in misfit.instead]
        return Problem(f"{message} It must be {misfit}.", [*fixes, remove], keys=(name,))
    return Problem(message, [remove | {match: values[match]}, remove], keys=(name,))


def _misfit(name: str, value: Any) -> BadValue | None:
    if name in KEYS and not has_reference(value):
        try:
            convert(value, KEYS[name].type, KEYS[name].info)
        except BadValue as error:
            return error
    return None


@lru_cache(maxsize=256)
def _meant_keys(name: str) -> list[str]:
    """Lists the likeliest keys first. It matches part by part, as the whole names of one section all look alike."""
    section, _, leaf = name.rpartition(".")
    leaf = _OTHER_NAMES.get(leaf, leaf)
    sections = [other for other in SECTIONS if other]
    home = section and nearest(section, sections)
    inner = {other.removeprefix(f"{home}."): other for other in KEYS if other.startswith(f"{home}.")}
    same_leaf = [other for other in KEYS if other.rpartition(".")[2] == leaf]
    if leaf in inner:
        return [inner[leaf]]
    if len(same_leaf) == 1:
        return same_leaf
    if home:
        longer = [other for other in inner if other.startswith(f"{leaf}_")]
        return [inner[match] for match in (*get_close_matches(leaf.lower(), inner, _CANDIDATES), *longer)]
    # A name without a dot may be a mistyped group, whose option then names no key.
    groups = [] if section else [other for other in (*sections, RECIPES) if "." not in other]
    return get_close_matches(name[:100].lower(), [*KEYS, *groups], 1, _SURE)

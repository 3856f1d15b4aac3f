"""The keys that DeepSpeed reads, from the list that tools/deepspeed_keys.py writes."""

import json
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from trainyard.config.keys import LAYOUT, KeyInfo
from trainyard.config.values import LARGEST_WHOLE, convert
from trainyard.errors import nearest

KEY_LIST = Path(__file__).with_name("deepspeed_keys.json")
_TYPES = {"int": int, "float": float, "bool": bool, "str": str}


@cache
def known_keys() -> dict[str, dict[str, Any]]:
    return json.loads(KEY_LIST.read_text())["keys"]


def canonical(name: str) -> str:
    """Returns the one spelling that we use for a key. Stage 3's keys have two."""
    return known_keys().get(name, {}).get("same_as", name)


def describe_key(name: str) -> dict[str, Any] | None:
    """Returns the list's entry for this key or the block that it lies in, or None if DeepSpeed has no such key."""
    keys = known_keys()
    block = name.partition(".")[0]
    return keys.get(name, keys.get(block))


def is_block(name: str) -> bool:
    return any(other.startswith(name + ".") for other in known_keys())


@lru_cache(maxsize=256)
def meant_key(name: str) -> str | None:
    """Finds the known key nearest to an unknown one, part by part."""
    found = ""
    for part in name.split("."):
        if found[:-1] in known_keys():  # a block whose inside is not listed
            return found + name.split(".", found.count("."))[-1]
        inner = {key.removeprefix(found).partition(".")[0] for key in known_keys() if key.startswith(found)}
        reordered = (other for other in sorted(inner) if sorted(other.split("_")) == sorted(part.split("_")))
        match = next(reordered, None) or nearest(part[:100], inner)
        if match is None:
            return None
        found += match + "."
    return found[:-1] if found[:-1] in known_keys() else None


def typed_value(name: str, value: Any) -> Any:
    """Converts the value to DeepSpeed's type for this key, or raises BadValue."""
    entry = known_keys()[name]
    bounds = {"at_least": 0} | {bound: entry[bound] for bound in ("at_least", "above", "at_most") if bound in entry}
    if type(value) in (int, float) and value > LARGEST_WHOLE:  # 1e14 is how people write "no limit"
        value = LARGEST_WHOLE
    return convert(value, _TYPES[entry.get("type", "bool")], KeyInfo("", LAYOUT, None, False, **bounds))

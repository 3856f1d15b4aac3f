"""Overrides that reach into a list, as optimizer.betas.1=0.95 does."""

from typing import Any

from trainyard.config.schema import KEYS
from trainyard.config.settings import COMMAND_LINE, Settings

_REMOVED = object()


def change_in_list(settings: Settings, name: str, value: Any, spelling: Any, is_delete: bool) -> bool:
    """Returns False if the name leads to no item of a list."""
    parts = name.split(".")
    for end in (end for end in range(1, len(parts)) if parts[end].isdecimal()):
        key = ".".join(parts[:end])
        held = settings.values.get(key)
        typed = settings.spellings.get(key, held)
        if held is None and key in KEYS:
            held = typed = KEYS[key].default
        if isinstance(held, list | tuple):
            try:
                items, spelt = (
                    _changed(old, parts[end:], _REMOVED if is_delete else new)
                    for old, new in ((held, value), (typed, spelling))
                )
            except (LookupError, ValueError):
                return False
            settings.set(key, items, COMMAND_LINE, spelt)
            return True
    return False


def _changed(held: Any, path: list[str], new: Any) -> Any:
    if not path:
        return held | new if isinstance(held, dict) and isinstance(new, dict) else new
    copy: Any = list(held) if isinstance(held, list | tuple) else dict(held) if isinstance(held, dict) else {}
    place: Any = int(path[0]) if isinstance(copy, list) else path[0]
    if len(path) == 1 and new is _REMOVED:
        del copy[place]
    else:
        copy[place] = _changed(copy[place] if isinstance(copy, list) else copy.get(place), path[1:], new)
    return copy

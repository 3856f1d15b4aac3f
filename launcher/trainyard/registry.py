"""Plugins by entry point or import path. Each is imported only when it is chosen."""

import pkgutil
import traceback
from functools import cache
from importlib import metadata
from typing import Any

from trainyard.errors import Refused, did_you_mean

# For each key that chooses a plugin, its entry-point group.
PLUGIN_KEYS = {
    "model.kind": "models",
    "data.kind": "datasets",
    "task.kind": "tasks",
    "optimizer.kind": "optimizers",
    "tracker.kind": "trackers",
    "cluster.kind": "clusters",
}


@cache
def registered(group: str) -> dict[str, str]:
    """Returns the names and import paths in the entry-point group `trainyard.GROUP`."""
    return {point.name: point.value for point in metadata.entry_points(group=f"trainyard.{group}")}


def load_plugin(group: str, name: str, target: str | None = None) -> Any:
    """Imports the object that `target` names or, without one, the entry point `name`."""
    path = target or registered(group).get(name)
    if path is None:
        names = sorted(registered(group))
        raise Refused(
            f"No plugin named {name} is installed in trainyard.{group}.{did_you_mean(name, names)} "
            f"Installed: {', '.join(names) or 'none'}."
        )
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:
        raise Refused(
            f"The plugin {target or f'{name} ({path})'} could not be loaded: "
            f"{type(error).__name__}: {error}. Repair or reinstall its package."
        ) from error


def call_plugin(group: str, name: str, target: str | None, /, **arguments: Any) -> Any:
    """Makes an object of the user's. An error in their code is theirs to hear of, by name."""
    plugin = load_plugin(group, name, target)
    try:
        return plugin(**arguments)
    except Refused:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = "Check its args." if frame.filename == __file__ else f"See {frame.filename}:{frame.lineno}."
        raise Refused(f"The plugin {target or name} failed with {type(error).__name__}: {error}. {where}") from error

"""Trainyard decides a training run and launches it. Importing it never imports torch."""

TYPE_CHECKING = False  # typing takes milliseconds to import, in which Ctrl-C would give a traceback
if TYPE_CHECKING:
    from typing import Any

    from trainyard.api import check, sweep, train

__all__ = ["check", "sweep", "train"]


def __getattr__(name: str) -> "Any":
    # Workers and agents import this package too, and need none of Hydra.
    if name in __all__:
        from trainyard import api

        return getattr(api, name)
    raise AttributeError(f"module 'trainyard' has no attribute {name!r}")

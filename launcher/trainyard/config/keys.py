"""Defines what the schema records about each key."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainyard.config.schema import Config


class Role(StrEnum):
    """Decides which resumes are allowed, which fixes are preferred and which sweep points are the same."""

    LEARNING = "learning"  # changes the result
    LAYOUT = "layout"  # changes where or how the work is done
    OPERATIONAL = "operational"  # changes neither


LEARNING, LAYOUT, OPERATIONAL = Role


@dataclass(frozen=True)
class Needs:
    """States when a key has an effect. `text` completes "It needs ..."."""

    text: str
    holds: Callable[["Config"], object]


@dataclass(frozen=True)
class KeyInfo:
    doc: str
    role: Role
    needs: Needs | None = None
    is_chosen: bool = False  # by Trainyard, unless the user sets it
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None


def key(default: Any, doc: str, role: Role, needs: Needs | None = None, **bounds: float) -> Any:
    metadata = {"key": KeyInfo(doc, role, needs, False, **bounds)}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def chosen(plain: Any, doc: str, role: Role, needs: Needs | None = None, **bounds: float) -> Any:
    """Defines a key that Trainyard chooses. It holds `plain` until then, and wherever nothing speaks for another."""
    return field(default=plain, metadata={"key": KeyInfo(doc, role, needs, True, **bounds)})

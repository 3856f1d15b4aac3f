"""What an import gives: a config of ours, and what became of each key of the file."""

import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from trainyard.config.schema import KEYS
from trainyard.config.settings import nest
from trainyard.storage import as_stored


class Outcome(StrEnum):
    """Says what became of a key. Outcomes are shown in this order, so what needs a look comes last."""

    MAPPED = "mapped"
    PASSED = "passed"  # under the `deepspeed` escape hatch
    UNNEEDED = "unneeded"  # had no effect, or is what happens anyway
    AUTO = "auto"  # its value was not in the file
    ASSUMED = "assumed"  # absent from the file
    DROPPED = "dropped"
    CHANGED = "changed"  # the run will differ
    REFUSED = "refused"  # it would be another job without this


@dataclass(frozen=True)
class Remark:
    key: str
    outcome: Outcome
    message: str


class Imported:
    def __init__(self, path: Path, tool: str) -> None:
        self.path, self.tool = path, tool
        self.groups: dict[str, str] = {}
        self.values: dict[str, Any] = {}
        self.remarks: list[Remark] = []

    @property
    def refusals(self) -> list[Remark]:
        return [remark for remark in self.remarks if remark.outcome is Outcome.REFUSED]

    def config(self) -> dict[str, Any]:
        """Returns the result as the content of a primary config file."""
        order = {name: index for index, name in enumerate(KEYS)}
        names = sorted(self.values, key=lambda name: order.get(name, len(order)))
        plain = {name: _as_text(as_stored(self.values[name])) for name in names}
        return {"defaults": [*({group: option} for group, option in self.groups.items()), "_self_"], **nest(plain)}


def _as_text(value: Any) -> Any:
    """What was text in their file must not become an interpolation in ours."""
    if isinstance(value, list):
        return list(map(_as_text, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value

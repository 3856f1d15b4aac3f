"""One file on its way over: the keys that are still to be accounted for, and the config so far."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from trainyard.config.keys import LAYOUT, KeyInfo
from trainyard.config.overrides import format_changes
from trainyard.config.schema import KEYS
from trainyard.config.values import BadValue, convert
from trainyard.errors import did_you_mean
from trainyard.importer.result import Imported, Outcome, Remark
from trainyard.redaction import redact

Names = str | tuple[str, ...]
Table = Mapping[str, str]  # a message, and the keys that get it: regular expressions, with spaces between them
_ANY_VALUE = KeyInfo("", LAYOUT)


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    is_nested = isinstance(value, dict) or (isinstance(value, list) and all(isinstance(one, dict) for one in value))
    if is_nested and value:
        for inner, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{name}.{inner}")
    else:
        yield name, value


class Job(Imported):
    def __init__(self, path: Path, tool: str, content: Mapping[str, Any], task: str | None = None) -> None:
        super().__init__(path, tool)
        self.task, self.source = task, dict[str, Any]()
        self.pending: dict[str, None] = {}
        self.has_images = False
        self._asked: set[str] = set()
        for name, value in content.items():
            self.add(name, value)

    def add(self, name: str, value: Any) -> None:
        leaves = dict(_leaves(value, name))
        self.source |= leaves
        self.pending |= dict.fromkeys(leaves)

    def has(self, name: str) -> bool:
        self._asked.add(name)
        return self.source.get(name) not in (None, "", [], {})

    def entries(self, name: str) -> list[str]:
        """Returns the names of what lies directly below a key, such as datasets.0."""
        below = (key.removeprefix(f"{name}.").partition(".")[0] for key in self.source if key.startswith(f"{name}."))
        return [f"{name}.{inner}" for inner in dict.fromkeys(below)]

    def named(self, names: Names) -> str:
        """Returns the first of a key's names that the file uses."""
        names = (names,) if isinstance(names, str) else names
        return next(filter(self.has, names), names[0])

    def get(self, names: Names, kind: Any, default: Any = None) -> Any:
        name = self.named(names)
        try:
            return convert(self.source[name], kind, _ANY_VALUE) if self.has(name) else default
        except BadValue as error:
            self.refuse(name, f"it must be {error}")
            return default

    def words(self, names: Names) -> list[str]:
        """Reads a list, or a text with commas."""
        value = self.get(names, str | tuple[str, ...], ())
        return [word.strip() for word in (value.split(",") if isinstance(value, str) else value) if word.strip()]

    def remark(self, name: str, outcome: Outcome, message: str) -> None:
        self.pending.pop(name, None)
        if not any(refusal.key == name for refusal in self.refusals):
            self.remarks.append(Remark(name, outcome, redact(message)))

    def refuse(self, name: str, need: str) -> None:
        self.remark(name, Outcome.REFUSED, need)

    def put(self, names: Names, changes: Mapping[str, Any], differs: str = "", why: str = "") -> None:
        """Sets our keys and groups. `differs` says what is not as it was, and `why` what was assumed."""
        name, changes = self.named(names), {ours: value for ours, value in changes.items() if value is not None}
        for ours, value in changes.items():
            try:
                if ours in KEYS:
                    self.values[ours] = convert(value, KEYS[ours].type, KEYS[ours].info)
                else:
                    (self.values if "." in ours else self.groups)[ours] = value
            except BadValue as error:
                self.refuse(name, f"{ours} must be {error}")
        setting = " ".join(format_changes(changes))
        if differs:
            self.remark(name, Outcome.CHANGED, f"{setting}: {differs}".removeprefix(": "))
        elif self.has(name) and changes:
            self.remark(name, Outcome.MAPPED, f"{setting}, {why}" if why else setting)
        elif changes:
            self.remark(name, Outcome.ASSUMED, f"{setting}, {why or f'as in {self.tool}'}")
        elif name in self.pending:
            self.remark(name, Outcome.UNNEEDED, "that is what happens here")

    def carry(self, names: Names, ours: str, default: Any = None) -> Any:
        """Maps a key as it is. `default` is theirs."""
        value = self.get(names, KEYS[ours].type, default)
        self.put(names, {ours: value})
        return value

    def choose(self, names: Names, options: Mapping[Any, Mapping[str, Any]], default: Any, feature: str) -> Any:
        """Maps a key by its value, and refuses any other."""
        name = self.named(names)
        value = self.source[name] if self.has(name) else default
        if isinstance(value, str | int | None) and value in options:
            self.put(name, options[value])
            return value
        self.refuse(name, f"there is no {feature} {str(value)[:60]}")
        return None

    def dismiss(self, patterns: str, outcome: Outcome, message: str) -> None:
        """A pattern also covers what lies below the key."""
        pattern = re.compile(f"({'|'.join(patterns.split())})(\\..*)?", re.DOTALL)
        for name in list(filter(pattern.fullmatch, self.pending)):
            self.remark(name, outcome, message)

    def find(self, name: str) -> Path | None:
        """Their paths start where they were run: here, or in a folder that holds the file."""
        path = Path(name).expanduser() if name.startswith("~/") else Path(name)
        for base in (Path(), *self.path.absolute().parents):
            if os.path.exists(base / path):  # noqa: PTH110 - which raises for no name
                return (base / path).absolute()
        return None

    def finish(self, unneeded: Table, changed: Table, lacking: Table) -> None:
        """Accounts for the keys that are left. One that is unknown may change the job, so it is refused."""
        for message, patterns in unneeded.items():
            self.dismiss(patterns, Outcome.UNNEEDED, message)
        for name in list(self.pending):
            if self.source[name] in (None, False, "", [], {}):
                self.remark(name, Outcome.UNNEEDED, "it is off")
        for message, patterns in changed.items():
            self.dismiss(patterns, Outcome.CHANGED, message)
        for feature, patterns in lacking.items():
            self.dismiss(patterns, Outcome.REFUSED, f"it needs {feature}")
        for name in list(self.pending):
            if name in self._asked:
                self.remark(name, Outcome.UNNEEDED, "it has no effect in this job")
            else:
                self.refuse(name, f"nothing here stands for this key.{did_you_mean(name, self._asked)}".rstrip("."))

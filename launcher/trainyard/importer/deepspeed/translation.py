"""Tracks the keys that are still to be accounted for, the config so far, and what the user is told."""

from pathlib import Path
from typing import Any

from trainyard.config.keys import LAYOUT, KeyInfo
from trainyard.config.overrides import format_value
from trainyard.config.schema import KEYS
from trainyard.config.values import BadValue, convert
from trainyard.errors import Refused
from trainyard.importer.result import Imported, Outcome, Remark
from trainyard.resolver.deepspeed.known import canonical

OLD_NAMES = {
    "bfloat16.enabled": "bf16.enabled",
    "train_step_batch_size": "train_micro_batch_size_per_gpu",
    "zero_optimization.cpu_offload_params": "zero_optimization.cpu_offload_param",
    "tensor_parallel.tp.tp_size": "tensor_parallel.autotp_size",
}
_ANY_VALUE = KeyInfo("", LAYOUT, at_least=0)


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.lower() == "auto"


class Translation(Imported):
    def __init__(self, path: Path, source: dict[str, Any]) -> None:
        super().__init__(path, "DeepSpeed")
        self.stated: set[str] = set()  # our keys and groups whose values stand in the file
        self.pending: dict[str, Any] = {}
        self._written: dict[str, str] = {}
        for written, value in source.items():
            name = canonical(OLD_NAMES.get(written, written))
            if name in self.pending:
                raise Refused(f"{path}: {written} and {self._written[name]} are the same key. Keep one of them.")
            self.pending[name], self._written[name] = value, written
        self.source = dict(self.pending)

    def remark(self, name: str, outcome: Outcome, message: str) -> None:
        self.pending.pop(name, None)
        self.remarks.append(Remark(self._written.get(name, name), outcome, message))

    def dismiss(self, block: str, outcome: Outcome, message: str) -> None:
        """Gives one remark to each key of the block that is still to be accounted for."""
        for name in [name for name in self.pending if name == block or name.startswith(block + ".")]:
            self.remark(name, outcome, message)

    def is_absent(self, name: str) -> bool:
        return self.source.get(name) is None

    def read(self, name: str, kind: Any, ours: str, info: KeyInfo = _ANY_VALUE) -> Any:
        """Returns the value, or None if it is absent, "auto" or unusable. The caller remarks on a value."""
        value = self.source.get(name)
        if is_auto(value):
            self.remark(name, Outcome.AUTO, f"your script decided it. Set {ours}, or keep our default")
        elif value is not None:
            try:
                return convert(value, kind, info)
            except BadValue as error:
                self.remark(name, Outcome.DROPPED, f"must be {error}, not {format_value(value)[:40]}. Set {ours}")
        return None

    def write(self, name: str, ours: str, value: Any) -> None:
        """Sets `ours`, which is a key, or a group whose option is `value`."""
        if ours in KEYS:
            try:
                value = self.values[ours] = convert(value, KEYS[ours].type, KEYS[ours].info)
            except BadValue as error:
                self.remark(name, Outcome.DROPPED, f"{ours} must be {error}, not {format_value(value)[:40]}")
                return
        else:
            self.groups[ours] = value
        setting = f"{ours}={format_value(value)}"
        if self.is_absent(name):
            self.remark(name, Outcome.ASSUMED, f"{setting}, as DeepSpeed does without this key")
        else:
            self.stated.add(ours)
            self.remark(name, Outcome.MAPPED, setting)

    def carry(self, name: str, ours: str, default: Any = None) -> Any:
        """Maps a key as it is. `default` is DeepSpeed's, and is written unless ours is sure to be the same."""
        if not self.is_absent(name):
            value = self.read(name, KEYS[ours].type, ours, KEYS[ours].info)
            if value is not None:
                self.write(name, ours, value)
            return value
        if default is not None and (KEYS[ours].info.is_chosen or default != KEYS[ours].default):
            self.write(name, ours, default)
        return default

"""The result of a check, as the Python API returns it."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, is_dataclass
from typing import Any

from trainyard.config.schema import KEYS
from trainyard.config.settings import nest
from trainyard.plan import Plan
from trainyard.resolver.attention import attention_kernels
from trainyard.resolver.course import passes_by_source
from trainyard.resolver.deepspeed.config import deepspeed_config
from trainyard.resolver.draft import Draft, Underivable
from trainyard.resolver.estimates.memory import device_memory, host_memory
from trainyard.resolver.estimates.room import device_room
from trainyard.resolver.estimates.run_time import run_time
from trainyard.resolver.estimates.traffic import bubble, traffic_bytes
from trainyard.resolver.estimates.workload import Workload
from trainyard.resolver.findings import ERROR, WARNING, Finding

NOT_CHECKED = "Not checked:"  # how a finding starts when its rule could not tell


@dataclass
class Report:
    overrides: list[str]
    findings: list[Finding]
    draft: Draft | None = None  # None if the config could not even be read
    plan: Plan | None = None  # None after errors
    fix: list[str] = field(default_factory=list)  # appended to the command, repairs all but `left_to_user`
    left_to_user: list[Finding] = field(default_factory=list)
    repaired: list[str] = field(default_factory=list)  # the overrides with the fix worked in
    fix_changes: list[str] = field(default_factory=list)  # the learning keys that the fix changes

    @property
    def ok(self) -> bool:
        return not self.errors

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is ERROR]

    @property
    def causes(self) -> str:
        return " ".join(f"{error.message} ({error.rule})" for error in self.errors)

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is WARNING]

    @property
    def unchecked(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.message.startswith(NOT_CHECKED)]

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "findings": [finding.to_json() for finding in self.findings],
            "fix": [] if self.left_to_user else self.fix,
            "unchecked": [finding.rule for finding in self.unchecked],
            "plan": derived_values(self.draft) if self.draft else {},
        }


def _memory(draft: Draft) -> dict[str, int | None]:
    work = Workload.of(draft)
    host = host_memory(work)
    return device_memory(work).to_json() | {
        "device_bytes": device_room(draft),
        "host_bytes": host.training,
        "host_saving_bytes": host.saving,
    }


def chosen_in_effect(draft: Draft) -> dict[str, str]:
    """Returns the reason for each key that Trainyard chose, and that has an effect here."""
    chosen = draft.validated.chosen
    return {name: chosen[name] for name in KEYS if name in chosen and draft.config.has_effect(name)}


def config_in_force(draft: Draft) -> dict[str, Any]:
    """Returns the whole config as a tree, with what follows from other keys filled in."""
    values = {name: draft.validated.shown(name) for name in KEYS}
    derived = {
        "parallel.dp": lambda: draft.parallel.dp,
        "batch.global_size": lambda: draft.global_size,
        "batch.micro_size": lambda: draft.batch.micro_size,
        "batch.accumulation": lambda: draft.batch.accumulation,
        "train.steps": lambda: draft.steps,
        "schedule.warmup_steps": lambda: draft.warmup_steps,
        "cluster.procs_per_node": lambda: draft.procs_per_node,
    }
    for name in derived.keys() - draft.validated.references.keys():
        with suppress(Underivable):
            values[name] = derived[name]()
    # JSON has no NaN, which a refused value or the arguments of a plugin may hold.
    return json.loads(json.dumps(nest(values), default=str), parse_constant=str)


def derived_values(draft: Draft) -> dict[str, Any]:
    """The Plan for a reader. After errors, what could not be derived is None."""
    sources = {
        "config": lambda: config_in_force(draft),
        "chosen": lambda: chosen_in_effect(draft),
        "device": lambda: draft.device,
        "world_size": lambda: draft.world_size,
        "procs_per_node": lambda: draft.procs_per_node,
        "parallel": lambda: draft.parallel,
        "stage_layers": lambda: draft.stage_layers,
        "batch": lambda: draft.batch,
        "steps": lambda: draft.steps,
        "epochs": lambda: draft.epochs,
        "tokens": lambda: draft.tokens,
        "passes_by_source": lambda: passes_by_source(draft),
        "warmup_steps": lambda: draft.warmup_steps,
        "wait_for_reduction": lambda: draft.wait_for_reduction,
        "parameters": lambda: draft.shape.parameters,
        "route": lambda: draft.route,
        "attention": lambda: attention_kernels(draft),
        "memory": lambda: _memory(draft),
        "time": lambda: run_time(draft).to_json(),
        "traffic_bytes": lambda: traffic_bytes(Workload.of(draft)),
        "pipeline_bubble": lambda: bubble(Workload.of(draft)),
        "deepspeed": lambda: deepspeed_config(draft),
    }
    values: dict[str, Any] = dict.fromkeys(sources)
    for name, source in sources.items():
        with suppress(Underivable):
            value: Any = source()
            values[name] = asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
    return values

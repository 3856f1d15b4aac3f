"""The run that train.init_from names, and how a run's basis differs from what a config names now."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainyard.errors import Refused
from trainyard.migrations import migrated_plan
from trainyard.resolver.facts.earlier import verified_manifest
from trainyard.runs.basis import Basis, Named, Part
from trainyard.runs.checkpoints import Damaged
from trainyard.runs.folder import RunFolder
from trainyard.runs.starts import kept_starts, starting_layers
from trainyard.storage import read_json_if_intact


@dataclass(frozen=True, kw_only=True)
class InitialWeights:
    problem: str | None = None
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of its tensors, and of those that it rests on
    run: Path | None = None  # the folder that holds it
    plan: dict[str, Any] = field(default_factory=dict)  # of that run, as stored


def gather_initial_weights(source: str | None, resumed_run: str | None) -> InitialWeights:
    try:
        layers = starting_layers(source, resumed_run if resumed_run and kept_starts(Path(resumed_run)) else None)
        shapes = {name: shape for layer in layers[::-1] for name, shape in verified_manifest(layer)["shapes"].items()}
        if not layers:
            return InitialWeights()
        run = RunFolder(layers[0].parent.parent)
        plan = read_json_if_intact(run.plan)
    except Damaged as error:
        return InitialWeights(problem=f"{error} Restore it, or name an earlier checkpoint in train.init_from.")
    except (Refused, OSError, RuntimeError) as error:
        return InitialWeights(problem=str(error)[:500])
    return InitialWeights(shapes=shapes, run=run.path, plan=migrated_plan(plan) if plan else {})


@dataclass(frozen=True, kw_only=True)
class Changes:
    problem: str | None = None  # of the basis itself
    of: dict[Part, str] = field(default_factory=dict)
    recorded: frozenset[str] = frozenset()  # the parts that could be compared

    @property
    def of_model(self) -> str | None:
        return self.of.get("model") or self.of.get("weights")


def gather_changes(run: str | Path, named: Named) -> Changes:
    try:
        basis = Basis(run)
        parts: tuple[Part, ...] = ("model", "weights", "tokenizer", "template")
        found = {part: change for part in parts if (change := basis.change(part, named))}
    except (Refused, OSError) as error:
        return Changes(problem=str(error)[:500])
    return Changes(of=found, recorded=frozenset(part for part in parts if basis.record.get(part)))

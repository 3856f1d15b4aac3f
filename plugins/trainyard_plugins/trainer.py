"""One rank's model, data and engine, put together as the Plan says."""

import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from trainyard.errors import Refused
from trainyard.registry import load_plugin
from trainyard.resolver.plan import Plan
from trainyard.runs.checkpoints import find_checkpoint
from trainyard_plugins.boxes import Box, TensorSource
from trainyard_plugins.checkpoints.reader import BUFFER, Checkpoint, CheckpointSource, Damaged
from trainyard_plugins.checkpoints.resume import open_verified
from trainyard_plugins.checkpoints.writer import Snapshot, take_snapshot
from trainyard_plugins.data.order import micro_batches
from trainyard_plugins.engines.holdings import WEIGHT, fill
from trainyard_plugins.engines.scaler import ScalerState
from trainyard_plugins.mesh import build_mesh
from trainyard_plugins.models.blueprint import Blueprint
from trainyard_plugins.seeds import derive_seed
from trainyard_plugins.tasks import Batch


class Trainer:
    """Needs the process group. Its constructor and its methods are collectives."""

    def __init__(self, plan: Plan, resume: Checkpoint | None = None, notify: Callable[[str], None] = print) -> None:
        self.plan, self.mesh, config = plan, build_mesh(plan.parallel, plan.device), plan.config
        self.task = load_plugin("tasks", "causal_lm")()
        self.samples = load_plugin("datasets", config.data.kind)(plan)
        blueprint: Blueprint = load_plugin("models", config.model.kind)(plan, self.mesh)
        self.buffers = blueprint.buffers
        start = resume or self._initial_checkpoint()
        weights = self._weights(start, blueprint) if start else blueprint.source
        self.engine = load_plugin("engines", "deepspeed")(plan, self.mesh, blueprint, weights, notify)
        self.steps_done = 0
        self.stop_agreed = False
        for name, buffer in self.buffers.items():
            if start and name in start.shapes:
                buffer.copy_(start.read(BUFFER, name, Box.whole(buffer.shape)))
        if resume:
            self._restore(resume)

    def _initial_checkpoint(self) -> Checkpoint | None:
        if not (source := self.plan.config.train.init_from):
            return None
        path = find_checkpoint(Path(source).expanduser())
        try:
            return open_verified(path, self.mesh.host)
        except Damaged as error:
            raise Refused(f"{path} is damaged: {error}. Name an earlier checkpoint in train.init_from.") from error

    @staticmethod
    def _weights(checkpoint: Checkpoint, blueprint: Blueprint) -> TensorSource:
        for part in blueprint.placements.values():
            if (saved := checkpoint.shapes.get(part.name)) != part.full_shape:
                raise Refused(
                    f"{checkpoint.path} is of another model: {part.name} is {list(part.full_shape)} here, and "
                    f"{list(saved) if saved else 'absent'} there. Use that run's model keys."
                )
        return CheckpointSource(checkpoint, WEIGHT)

    def _restore(self, checkpoint: Checkpoint) -> None:
        step, progress = self.engine.step, checkpoint.progress
        for kind in step.state_names:
            fill(self.engine.holdings, kind, CheckpointSource(checkpoint, kind))
        self.steps_done, step.updates = progress["step"], progress["updates"]
        step.scaler.state = ScalerState(**progress["scaler"])

    def snapshot(self, copy: bool = False) -> Snapshot:
        """The step number is the data position and the random state too: both are derived from it."""
        step, mesh = self.engine.step, self.mesh
        progress = {"step": self.steps_done, "updates": step.updates, "scaler": asdict(step.scaler.state)}
        buffers = self.buffers if mesh.data.rank == mesh.tensor.rank == 0 else {}
        return take_snapshot(progress, self.engine.holdings, buffers, copy)

    def next_batches(self) -> tuple[list[Batch], int]:
        """This rank's micro-batches, and the count of the whole global batch."""
        plan, mesh = self.plan, self.mesh
        batches = micro_batches(self.samples, plan.config.train.seed, plan.batch, self.steps_done, mesh.data.rank)
        count = torch.tensor(sum(map(self.task.count, batches)), device=mesh.device)
        return batches, int(mesh.data.sum_(count))

    def step(self, stop: bool = False) -> dict[str, Any]:
        """One step, as its line of metrics. If any rank passes `stop`, all have `stop_agreed` afterwards."""
        started, mesh = time.perf_counter(), self.mesh
        batches, count = self.next_batches()
        torch.manual_seed(derive_seed(self.plan.config.train.seed, self.steps_done, mesh.data.rank, mesh.pipe.rank))
        record = asdict(self.engine.train_step(batches, count, stop))
        self.steps_done += 1
        self.stop_agreed = record.pop("stop")
        seconds = time.perf_counter() - started
        return {"step": self.steps_done, **record, "tokens_per_second": count / seconds, "step_seconds": seconds}

    def close(self) -> None:
        self.engine.close()

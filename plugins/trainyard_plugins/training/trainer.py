"""One rank's model, data and engine, put together as the Plan says."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from trainyard.plan import Plan
from trainyard.registry import load_plugin
from trainyard.runs.checkpoints import OPTIMIZER_PREFIX
from trainyard_plugins.base.batch import Batch
from trainyard_plugins.base.devices import allow_tf32
from trainyard_plugins.base.heartbeat import beat, long_work
from trainyard_plugins.base.mesh import build_mesh
from trainyard_plugins.base.seeds import seed_generators
from trainyard_plugins.checkpoints.reader import BUFFER, Checkpoint, CheckpointSource
from trainyard_plugins.checkpoints.sources import LayeredWeights
from trainyard_plugins.checkpoints.start import starting_checkpoints
from trainyard_plugins.checkpoints.writer import Snapshot, take_snapshot
from trainyard_plugins.data.custom import load_samples
from trainyard_plugins.data.loader import Loader
from trainyard_plugins.data.order import evaluation_rounds
from trainyard_plugins.data.pair_rows import PairRows
from trainyard_plugins.engines.autocast import Autocast
from trainyard_plugins.engines.protocol import Engine
from trainyard_plugins.models.build import build_blueprint
from trainyard_plugins.objectives.tasks import load_objective
from trainyard_plugins.state.slices import WEIGHT, fill, list_slices, load_weights
from trainyard_plugins.step.scaler import ScalerState
from trainyard_plugins.step.step import Step
from trainyard_plugins.training.course import Plateau, is_due
from trainyard_plugins.training.pair_metrics import pair_metrics, pair_rates, pair_sums
from trainyard_plugins.training.recent import Recent
from trainyard_plugins.training.reference import ReferencePass
from trainyard_plugins.training.sources import source_losses, source_sums


class Trainer:
    """Needs the process group. Its constructor and its methods are collectives."""

    def __init__(self, plan: Plan, resume: Checkpoint | None = None, notify: Callable[[str], None] = print) -> None:
        self.plan, self.mesh, config = plan, build_mesh(plan.parallel, plan.device), plan.config
        self.objective, self.samples = load_objective(config.task), load_samples(plan)
        self.loader = Loader(self.samples, plan, self.mesh)
        self.blueprint = blueprint = build_blueprint(plan, self.mesh)
        for warning in blueprint.warnings:
            notify(warning)
        self.checkpoints = checkpoints = starting_checkpoints(plan, blueprint, resume, self.mesh.host)
        weights = LayeredWeights(checkpoints, blueprint.source)
        allow_tf32(config.precision.tf32 and config.has_effect("precision.tf32"))
        self.autocast = Autocast(config.precision, self.mesh.device)
        self.engine: Engine = load_plugin("engines", "deepspeed")(plan, self.mesh, blueprint, weights, self.autocast)
        self.slices = list_slices(self.engine.state, blueprint.placements)
        self.optimizer = Step(plan, self.engine.state, self.slices, notify, blueprint.inner_matrices)
        load_weights(self.engine.state, self.slices, weights)
        self.buffers = blueprint.buffers
        self.steps_done = 0
        self.stop_agreed = False
        self.recent, self.plateau = Recent(), Plateau()
        self.seconds_alone = 0.0  # of the last step: outside the engine, and waiting for no other rank
        self._step_ended, self._has_stepped = time.perf_counter(), False
        self._load_buffers(checkpoints)
        if resume:
            self._restore(resume)
        self._lacks_reference = config.task.needs_reference

    def _load_buffers(self, checkpoints: Sequence[Checkpoint]) -> None:
        for checkpoint in reversed(checkpoints):
            for name in self.buffers.keys() & checkpoint.shapes.keys():
                self.buffers[name].copy_(checkpoint.read_whole(BUFFER, name))

    def prepare_reference(
        self,
        run: Path | None = None,
        say: Callable[[str], None] = lambda _: None,
        steps: int | None = None,
        wants_to_stop: Callable[[], bool] = bool,
    ) -> bool:
        """Gives DPO its reference, and keeps that in `run`. The first step or evaluation does it, if nobody has.

        With `steps`, it serves only so many of them. Returns False if it was stopped, and no step may follow.
        """
        if not self._lacks_reference:
            return True
        assert isinstance(self.samples, PairRows)
        resumes, train = self.steps_done > 0, self.plan.config.train
        skips = max(len(self.loader.skipped), train.max_rollbacks if train.on_spike == "rollback" else 0)
        batches = self.plan.steps + skips if steps is None else steps
        reference = ReferencePass(self.plan, self.mesh, self.samples, self.forward, run, resumes)
        is_complete = True
        if not resumes:
            is_complete = reference.complete(batches, say, wants_to_stop)
        elif reference.missing(batches):  # the run was extended
            self._load(starting_checkpoints(self.plan, self.blueprint, None, self.mesh.host))
            is_complete = reference.complete(batches, say, wants_to_stop)
            self._load(self.checkpoints)
        self._lacks_reference = not is_complete
        return is_complete

    def _load(self, checkpoints: Sequence[Checkpoint]) -> None:
        with long_work("loading weights"):
            load_weights(self.engine.state, self.slices, LayeredWeights(checkpoints, self.blueprint.source))
            self._load_buffers(checkpoints)

    def go_back(self, checkpoint: Checkpoint) -> None:
        """Takes the state of one of this run's checkpoints."""
        load_weights(self.engine.state, self.slices, CheckpointSource(checkpoint, WEIGHT))
        for name, buffer in self.buffers.items():
            buffer.copy_(checkpoint.read_whole(BUFFER, name))
        for optimizer in self.optimizer.torch_optimizers:
            optimizer.forget()
        self._restore(checkpoint)

    def _restore(self, checkpoint: Checkpoint) -> None:
        step, progress = self.optimizer, checkpoint.progress
        for updater in step.updaters:
            for kind in updater.state_names:
                fill([self.slices[index] for index in updater.places], kind, CheckpointSource(checkpoint, kind))
        self.steps_done, step.updates = progress["step"], progress["updates"]
        step.scaler.state = ScalerState(**progress["scaler"])
        self.recent, self.plateau = Recent(progress.get("recent")), Plateau(**progress.get("plateau", {}))
        if not self.has_held_out_of(progress):
            self.plateau = Plateau()
        self.loader.skipped = sorted({*self.loader.skipped, *progress.get("skipped_batches", ())})
        if step.updates:
            names = [name for name in checkpoint.shapes if name.startswith(OPTIMIZER_PREFIX)]
            for optimizer in step.torch_optimizers:
                optimizer.restore({name: checkpoint.read_whole(BUFFER, name) for name in names})

    def has_held_out_of(self, progress: dict[str, Any]) -> bool:
        """Says whether a checkpoint's held-out losses can be compared with this run's."""
        return progress.get("held_out") in (None, self.plan.data and self.plan.data.held_out_digest)

    def snapshot(self, copy: bool = False) -> Snapshot:
        """The step number is the data position and the random state too: both are derived from it."""
        step, mesh = self.optimizer, self.mesh
        progress = {"step": self.steps_done, "updates": step.updates, "scaler": asdict(step.scaler.state)}
        progress |= {"recent": self.recent.saved(), "skipped_batches": sorted(self.loader.skipped)}
        progress |= {"plateau": asdict(self.plateau), "held_out": self.plan.data and self.plan.data.held_out_digest}
        whole = dict(self.buffers)
        for optimizer in step.torch_optimizers:
            whole |= optimizer.whole_state()
        return take_snapshot(progress, self.slices, whole if mesh.data.rank == mesh.tensor.rank == 0 else {}, copy)

    def evaluate(self) -> float:
        """Returns the mean loss over all of the held-out data."""
        return self.held_out_metrics()["eval_loss"]

    def forward(self, batches: Sequence[Batch]) -> float:
        beat("evaluating")
        with self.blueprint.network.register_forward_pre_hook(lambda *_: beat("evaluating")):
            return self.engine.evaluate(batches)

    def held_out_metrics(self) -> dict[str, float]:
        samples, mesh = self.samples.held_out, self.mesh
        assert samples is not None
        self.prepare_reference()
        loss = count = 0.0
        of_pairs = pair_sums((), mesh)
        for rows, counts in evaluation_rounds(
            len(samples), self.plan.batch.micro_size, mesh.batch.size, mesh.batch.rank
        ):
            batches = [samples.batch(indices) for indices in rows]
            part = self.forward(batches)
            if counts and mesh.is_last_stage and mesh.reports_loss:
                loss, count = loss + part, count + sum(map(self.objective.count, batches))
                of_pairs += pair_sums(batches, mesh)
        loss, count = mesh.world.sum_(torch.tensor([loss, count], dtype=torch.float64, device=mesh.device)).tolist()
        loss /= max(count, 1)
        metrics = {"loss": loss, **self.objective.metrics(loss)}
        if self.plan.config.task.compares_pairs:
            metrics |= pair_metrics(mesh.world.sum_(of_pairs).tolist())
        return {f"eval_{name}": value for name, value in metrics.items()}

    @property
    def is_out_of_patience(self) -> bool:
        patience = self.plan.config.train.patience
        return patience is not None and self.plateau.evaluations >= patience

    def is_due(self, every: int, per_epoch: int) -> bool:
        """Says whether the step that has just ended is one of these."""
        return is_due(self.steps_done, every, per_epoch, self.plan.batch.global_size, len(self.samples))

    def on_any_rank(self, holds: bool) -> bool:
        """Asks between two steps. The wait for the others does not count towards `seconds_alone`."""
        asked = time.perf_counter()
        answer = bool(self.mesh.host_world.sum_(torch.tensor(int(holds))))
        self._step_ended += time.perf_counter() - asked
        return answer

    def next_batches(self) -> tuple[list[Batch], int]:
        """Returns this rank's micro-batches, and the count of the whole global batch."""
        batches = self.loader.batches(self.steps_done)
        count = torch.tensor(sum(map(self.objective.count, batches)))
        self.seconds_alone = time.perf_counter() - self._step_ended
        return batches, int(self.mesh.host_data.sum_(count)) // self.mesh.context.size

    def step(self, stop: bool = False) -> dict[str, Any]:
        """Takes a step, and returns its line of metrics. If any rank passes `stop`, all get `stop_agreed`."""
        self.prepare_reference()
        started, mesh, step = time.perf_counter(), self.mesh, self.steps_done + 1
        is_first = not self._has_stepped  # which builds kernels
        beat(f"loading the samples of step {step}", is_first)
        batches, count = self.next_batches()
        torch.manual_seed(seed_generators(self.plan.config.train.seed, self.steps_done, mesh.data.rank, mesh.pipe.rank))
        beat(f"in forward or backward of step {step}", is_first)
        loss_sum = self.engine.backward(batches, self.optimizer.loss_weight(count))
        beat(f"loading the samples of step {step + 1}", is_first)
        computed = time.perf_counter()
        self.loader.prefetch(step)
        self.seconds_alone += time.perf_counter() - computed
        beat(f"in the update of step {step}", is_first)
        sums = source_sums(batches, self.samples.sources, mesh) if self.samples.sources > 1 else None
        compares_pairs = self.plan.config.task.compares_pairs
        record = asdict(self.optimizer.run(loss_sum, count, stop, pair_sums(batches, mesh) if compares_pairs else sums))
        totals = record.pop("riders")
        record |= pair_metrics(totals) if compares_pairs else source_losses(totals)
        self.steps_done, self.stop_agreed, self._has_stepped = step, record.pop("stop"), True
        beat(f"between step {step} and the next")
        self._step_ended = time.perf_counter()
        seconds = self._step_ended - started
        rates = pair_rates(totals, seconds) if compares_pairs else {"tokens_per_second": count / seconds}
        return {"step": step, **record, **rates, "step_seconds": seconds}

    def close(self) -> None:
        self.engine.close()

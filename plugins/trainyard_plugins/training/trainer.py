"""One rank's model, data and engine, put together as the Plan says."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.registry import load_plugin
from trainyard.runs.checkpoints import OPTIMIZER_PREFIX
from trainyard_plugins.base.batch import Batch
from trainyard_plugins.base.clock import CLOCK
from trainyard_plugins.base.devices import allow_tf32
from trainyard_plugins.base.heartbeat import beat, long_work
from trainyard_plugins.base.mesh import build_mesh
from trainyard_plugins.base.seeds import seed_generators
from trainyard_plugins.checkpoints.reader import BUFFER, Checkpoint, CheckpointSource
from trainyard_plugins.checkpoints.sources import LayeredWeights
from trainyard_plugins.checkpoints.start import starting_checkpoints
from trainyard_plugins.checkpoints.writer import Snapshot, take_snapshot
from trainyard_plugins.data.custom import load_samples
from trainyard_plugins.data.source import Preparation, SourceContext
from trainyard_plugins.engines.autocast import Autocast
from trainyard_plugins.engines.protocol import Engine
from trainyard_plugins.models.build import build_blueprint
from trainyard_plugins.models.fusion import with_fusion
from trainyard_plugins.objectives.criterion import Criterion, Reader
from trainyard_plugins.objectives.objective import Objective
from trainyard_plugins.objectives.tasks import load_objective
from trainyard_plugins.state.live_weights import LiveWeights
from trainyard_plugins.state.slices import WEIGHT, fill, list_slices, load_weights
from trainyard_plugins.step.scaler import ScalerState
from trainyard_plugins.step.step import Step
from trainyard_plugins.training.early_stopping import EarlyStopping
from trainyard_plugins.training.generation.sampler import RankSampler
from trainyard_plugins.training.intervals import is_due
from trainyard_plugins.training.spike_detector import SpikeDetector


class Trainer:
    """Needs the process group. Its constructor and its methods are collectives."""

    def __init__(self, plan: Plan, resume: Checkpoint | None = None, notify: Callable[[str], None] = print) -> None:
        self.plan, self.mesh, config = plan, build_mesh(plan.parallel, plan.device), plan.config
        self.objective, self.samples = load_objective(config), load_samples(plan)
        self.criterion = Criterion(self.objective)
        allow_tf32(False)  # the model's routes are tried in full fp32, and NVIDIA's images start with TF32 on
        self.source = self.objective.batch_source(SourceContext(plan, self.mesh, self.samples, self.predict))
        blueprint = build_blueprint(plan, self.mesh, self.criterion)
        self.blueprint = blueprint = with_fusion(blueprint, plan, self.mesh.device)
        for warning in blueprint.warnings:
            notify(warning)
        self.checkpoints = checkpoints = starting_checkpoints(plan, blueprint, resume, self.mesh.host)
        weights = LayeredWeights(checkpoints, blueprint.source)
        allow_tf32(config.precision.tf32 and config.has_effect("precision.tf32"))
        self.autocast = Autocast(config.precision, self.mesh.device)
        engine = load_plugin("engines", "deepspeed")
        self.engine: Engine = engine(plan, self.mesh, blueprint, self.criterion, self.autocast, weights)
        self.slices = list_slices(self.engine.state, blueprint.placements)
        self.optimizer = Step(plan, self.engine.state, self.slices, notify, blueprint.hidden_matrices)
        load_weights(self.engine.state, self.slices, weights)
        self.buffers = blueprint.buffers
        self.sampler = RankSampler(plan, self.mesh, blueprint, self.engine, self.predict)
        self.steps_done = 0
        self.stop_agreed = self._is_prepared = False
        self.batches: list[Batch] = []  # this rank's, of the last step
        self.spikes, self.early_stopping = SpikeDetector(), EarlyStopping()
        self.seconds_alone = 0.0  # of the last step: outside the engine, and waiting for no other rank
        self._step_ended, self._has_stepped = time.perf_counter(), False
        self._load_buffers(checkpoints)
        if resume:
            self._restore(resume)

    def _load_buffers(self, checkpoints: Sequence[Checkpoint]) -> None:
        for checkpoint in reversed(checkpoints):
            for name in self.buffers.keys() & checkpoint.shapes.keys():
                self.buffers[name].copy_(checkpoint.read_whole(BUFFER, name))

    def prepare(
        self,
        run: Path | None = None,
        say: Callable[[str], None] = lambda _: None,
        steps: int | None = None,
        wants_to_stop: Callable[[], bool] = bool,
    ) -> bool:
        """Lets the batch source prepare, and keep what it finds in `run`. The first step does it, if nobody has.

        With `steps`, it serves only so many of them. Returns False if it was stopped, and no step may follow.
        """
        if not self._is_prepared:
            train = self.plan.config.train
            skips = max(len(self.source.skipped), train.max_rollbacks if train.on_spike == "rollback" else 0)
            preparation = Preparation(
                batches=self.plan.steps + skips if steps is None else steps,
                folder=run,
                resumes=self.steps_done > 0,
                starting_weights=self._starting_weights,
                say=say,
                wants_to_stop=wants_to_stop,
                sampler=self.sampler,
                weights=LiveWeights(self.engine.state, self.slices, self.buffers),
                shares_prompts=self.blueprint.attends_only,
            )
            self._is_prepared = self.source.prepare(preparation)
        return self._is_prepared

    @contextmanager
    def _starting_weights(self) -> Iterator[None]:
        if self._is_prepared or not self.plan.config.task.requires.reference:
            raise Refused("starting_weights() works only in a source's prepare, under Requirements(reference=True).")
        if self.steps_done:
            self._load(starting_checkpoints(self.plan, self.blueprint, None, self.mesh.host))
        yield
        if self.steps_done:
            self._load(self.checkpoints)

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
        self.spikes = SpikeDetector(progress.get("recent"))
        self.early_stopping = EarlyStopping(**progress.get("plateau", {}) if self.has_held_out_of(progress) else {})
        self.source.skip(progress.get("skipped_batches", ()))
        self.source.restore(progress.get("source", {}))
        if step.updates:
            names = [name for name in checkpoint.shapes if name.startswith(OPTIMIZER_PREFIX)]
            for optimizer in step.torch_optimizers:
                optimizer.restore({name: checkpoint.read_whole(BUFFER, name) for name in names})

    def has_held_out_of(self, progress: dict[str, Any]) -> bool:
        """Says whether a checkpoint's held-out losses can be compared with this run's."""
        return progress.get("held_out") in (None, self.plan.data and self.plan.data.held_out_digest)

    def snapshot(self, copy: bool = False) -> Snapshot:
        """The place in the samples' order and the random state are derived from the step number."""
        step, mesh = self.optimizer, self.mesh
        progress = {"step": self.steps_done, "updates": step.updates, "scaler": asdict(step.scaler.state)}
        progress |= {"recent": self.spikes.saved(), "skipped_batches": self.source.skipped}
        progress["source"] = json.loads(json.dumps(self.source.state()))  # a copy, as another thread writes it
        progress |= {
            "plateau": asdict(self.early_stopping),
            "held_out": self.plan.data and self.plan.data.held_out_digest,
        }
        whole = dict(self.buffers)
        for optimizer in step.torch_optimizers:
            whole |= optimizer.whole_state()
        return take_snapshot(progress, self.slices, whole if mesh.data.rank == mesh.tensor.rank == 0 else {}, copy)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        beat("evaluating")
        with self.blueprint.network.register_forward_pre_hook(lambda *_: beat("evaluating")):
            yield

    def predict(self, batches: Sequence[Batch], read: Reader, objective: Objective | None = None) -> list[Any]:
        """Returns what `read` makes of each prediction, on the host of every rank that has these micro-batches."""
        mesh = self.mesh
        with self._evaluating():
            results = tree_map_only(Tensor, Tensor.cpu, self.engine.predict(batches, read, objective or self.objective))
        if mesh.pipe.size > 1:
            results = mesh.host_world.gather(results)[-(mesh.world.size // mesh.pipe.size) :][mesh.place_in_stage]
        if len(results) != len(batches):
            raise Refused("The objective needs the model's predictions. Let the model's builder take `criterion`.")
        return results

    def _take_sums(self) -> Tensor:
        sums = self.criterion.take_sums(self.mesh.device)
        return sums if self.mesh.reports_loss else sums.zero_()

    def _summarize(self, sums: Sequence[float], count: float) -> dict[str, float]:
        return self.objective.summarize(dict(zip(self.objective.sum_names, sums, strict=True)), count)

    def held_out_metrics(self) -> dict[str, float]:
        samples, mesh = self.samples.held_out, self.mesh
        assert samples is not None
        self.prepare()
        totals = torch.zeros(2 + len(self.objective.sum_names), dtype=torch.float64, device=mesh.device)
        for batches, counts in self.source.held_out_rounds(samples):
            with self._evaluating():
                loss, sums = self.engine.evaluate(batches), self._take_sums()
            if counts and mesh.is_last_stage and mesh.reports_loss:
                totals += torch.cat([sums.new_tensor([loss, sum(map(self.objective.count, batches))]), sums])
        loss, count, *named = mesh.world.sum_(totals).tolist()
        loss /= max(count, 1)
        metrics = {
            "loss": loss,
            **self.objective.metrics(loss),
            **self._summarize(named, count),
            **self.source.metrics(),
        }
        return {f"eval_{name}": value for name, value in metrics.items()}

    @property
    def is_out_of_patience(self) -> bool:
        patience = self.plan.config.train.patience
        return patience is not None and self.early_stopping.evaluations >= patience

    def is_due(self, every: int, per_epoch: int) -> bool:
        """Says whether the step that has just ended is one of these."""
        course, size = self.plan.course, self.plan.batch.global_size
        learned = range(course.learned_by(self.steps_done - 1, size), course.learned_by(self.steps_done, size))
        return is_due(self.steps_done, every, per_epoch, learned, course.epoch or len(self.samples))

    def on_any_rank(self, holds: bool) -> bool:
        """Asks between two steps. The wait for the others does not count towards `seconds_alone`."""
        asked = time.perf_counter()
        answer = self.mesh.host_world.any(holds)
        self._step_ended += time.perf_counter() - asked
        return answer

    def next_batches(self) -> tuple[list[Batch], int, int]:
        """Returns this rank's micro-batches, and the count and the counted tokens of the whole global batch."""
        batches, objective = self.source.batches(self.steps_done), self.objective
        own = torch.tensor([sum(map(objective.count, batches)), sum(map(objective.counted_tokens, batches))])
        self.seconds_alone = time.perf_counter() - self._step_ended
        count, tokens = (int(total) // self.mesh.context.size for total in self.mesh.host_data.sum_(own))
        return batches, count, tokens

    def step(self, stop: bool = False) -> dict[str, Any]:
        """Takes a step, and returns its line of metrics. If any rank passes `stop`, all get `stop_agreed`."""
        self.prepare()
        started, step = time.perf_counter(), self.steps_done + 1
        with CLOCK.step(self.mesh.device):
            record, count, tokens = self._update(step, stop)
        own = self._summarize(record.pop("metric_sums"), count)
        if taken := own.keys() & {*record, "step"}:
            raise Refused(f"Every step reports {min(taken)} already. Give your objective's metric another name.")
        own |= self.source.metrics()
        self.steps_done, self.stop_agreed, self._has_stepped = step, record.pop("stop"), True
        beat(f"between step {step} and the next")
        self._step_ended = time.perf_counter()
        seconds = self._step_ended - started
        rates = {f"{self.objective.count_name}_per_second": count / seconds, "tokens_per_second": tokens / seconds}
        parts = {f"{name}_seconds": value for name, value in CLOCK.take().items()}
        return {"step": step, **record, **self._progress(), **own, **rates, "step_seconds": seconds, **parts}

    def _update(self, step: int, stop: bool) -> tuple[dict[str, Any], int, int]:
        mesh, is_first = self.mesh, not self._has_stepped  # which builds kernels
        beat(f"loading the samples of step {step}", is_first)
        with CLOCK.part("data"):
            self.batches, count, tokens = self.next_batches()
        torch.manual_seed(seed_generators(self.plan.config.train.seed, self.steps_done, mesh.data.rank, mesh.pipe.rank))
        beat(f"in forward or backward of step {step}", is_first)
        with CLOCK.part("backward"):  # the engine marks its forward passes
            loss_sum = self.engine.backward(self.batches, self.optimizer.loss_weight(count))
        beat(f"loading the samples of step {step + 1}", is_first)
        computed = time.perf_counter()
        with CLOCK.part("data"):
            self.source.prefetch(step)
        self.seconds_alone += time.perf_counter() - computed
        beat(f"in the update of step {step}", is_first)
        return asdict(self.optimizer.run(loss_sum, count, stop, self._take_sums())), count, tokens

    def _progress(self) -> dict[str, float]:
        plan = self.plan
        learned = plan.course.learned_by(self.steps_done, plan.batch.global_size)
        tokens = {"tokens": learned * plan.config.data.seq_len} if plan.data else {}
        return {**tokens, "epoch": learned / (plan.course.epoch or len(self.samples)), "time": time.time()}

    def close(self) -> None:
        self.source.close()
        self.engine.close()

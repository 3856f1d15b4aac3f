"""Steps the real engine on all ranks, and the reference on rank 0."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from trainyard.plan import Plan
from trainyard_plugins.base.batch import Batch
from trainyard_plugins.base.boxes import Box
from trainyard_plugins.base.seeds import derive_seed
from trainyard_plugins.data.source import BatchSource
from trainyard_plugins.state.slices import WEIGHT
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.verification.plain_models import switch_off_dropout
from trainyard_plugins.verification.plain_rollouts import plain_batches
from trainyard_plugins.verification.reference import Reference

MOST_SKIPS = 40  # enough for a dynamic scale to fall from 2**32


@dataclass(frozen=True)
class Measure:
    ours: float
    plain: float
    magnitude: float = 0.0  # of its terms, where it is a sum in which they cancel

    @property
    def error(self) -> float:
        if self.ours == self.plain:
            return 0.0
        size = self.magnitude or abs(self.plain)
        return abs(self.ours - self.plain) / size if size and math.isfinite(self.ours) else math.inf


@dataclass(frozen=True)
class ComparedStep:
    step: int
    loss: Measure
    norm: Measure
    change: Measure  # the length of this step's change to the weights
    distance: float  # between the two sets of weights, over the length of the reference's change
    muon_distance: float | None = None  # the same over the matrices that Muon takes, if any


def gather_weights(trainer: Trainer) -> dict[str, Tensor]:
    """Returns the fp32 masters of the whole model, on rank 0."""
    chosen = (owned for owned in trainer.slices if owned.is_chosen_copy)
    mine = [
        (held.placement.name, held.placement.full_shape, box.offset, part.to("cpu", copy=True))
        for held in chosen
        for box, part in held.boxes(WEIGHT)
    ]
    weights: dict[str, Tensor] = {}
    for name, full_shape, offset, values in itertools.chain(*trainer.mesh.host.gather(mine, to_first=True)):
        if name not in weights:
            weights[name] = torch.full(full_shape, math.nan)  # a gap must not pass
        weights[name][Box(offset, tuple(values.shape)).slices()] = values
    return weights


def distance(these: Mapping[str, Tensor], those: Mapping[str, Tensor]) -> float:
    squares: Iterable[float] = ((these[name].detach() - those[name]).double().square().sum().item() for name in those)
    return math.sqrt(sum(squares))


def batches_of_step(trainer: Trainer) -> list[Batch]:
    """A collective. What a source of the user's makes has no other definition, so the run's own batches are taken."""
    mesh, source = trainer.mesh, trainer.source
    if trainer.plan.config.data.has_prompts:
        return plain_batches(source.groups)  # type: ignore[attr-defined]
    if not trainer.plan.config.task.is_own or type(trainer.source) is BatchSource:
        return global_batch(trainer, trainer.steps_done - 1) if mesh.world.rank == 0 else []
    own = list(map(dict, trainer.batches)) if mesh.reports_loss and mesh.is_first_stage else []
    gathered = mesh.host_world.gather(own)
    return [batch for of_rank in gathered for batch in of_rank]


def global_batch(trainer: Trainer, steps_done: int) -> list[Batch]:
    sizes, seed, samples = trainer.plan.batch, trainer.plan.config.train.seed, trainer.samples
    indices = trainer.source.order.batch(steps_done)
    starts, step_seed = range(0, len(indices), sizes.micro_size), derive_seed(seed, steps_done)
    return [samples.batch(indices[at : at + sizes.micro_size], step_seed) for at in starts]


def last_step(trainer: Trainer, updates: int) -> int:
    """Returns the step by which the run must have made so many updates, and prepares its batches up to there."""
    config = trainer.plan.config
    saves_passes = config.task.requires.reference and config.precision.dtype != "fp16"  # which alone scales its loss
    last = updates + (1 if saves_passes else MOST_SKIPS)
    trainer.prepare(steps=last + 1)
    return last


def compare(plan: Plan, steps: int, realign: bool = True) -> list[ComparedStep]:
    """A collective; the result is rank 0's. It is short of `steps` if the run did little but skip.

    With `realign` the reference starts each step from our weights, so that rounding does not compound.
    """
    trainer = Trainer(plan)
    switch_off_dropout(trainer.blueprint.network)
    last = last_step(trainer, steps)
    start = gather_weights(trainer)
    reference = Reference(plan, start) if trainer.mesh.world.rank == 0 else None
    compared = []
    while trainer.optimizer.updates < steps and trainer.steps_done < last:
        record = trainer.step()
        if reference and reference.loss.policy:
            reference.loss.policy.begin_step(record["step"] - 1)
        if record["skipped"]:
            continue
        weights, batches = gather_weights(trainer), batches_of_step(trainer)
        if reference:
            loss, norm = reference.step(batches, record["lr"])
            change = Measure(distance(weights, start), distance(reference.weights, start))
            apart = distance(reference.weights, weights) / (change.plain or 1.0)
            losses, norms = Measure(record["loss"], loss, reference.loss_magnitude), Measure(record["grad_norm"], norm)
            matrices = {name: reference.weights[name].detach() for name in reference.muon_matrices}
            turned = distance(weights, matrices) / (distance(start, matrices) or 1.0) if matrices else None
            compared.append(ComparedStep(record["step"], losses, norms, change, apart, turned))
            if realign:
                start = weights
                reference.set_weights(start)
    trainer.close()
    return compared

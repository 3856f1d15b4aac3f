"""The checkpoints that a run's weights start from, and whether they are of this model."""

from collections.abc import Mapping, Sequence

from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.plan.shape import SCORE
from trainyard.plan.trainable import has_frozen_weights
from trainyard.runs.checkpoints import first_mismatch, without_output_layer
from trainyard.runs.starts import starting_layers
from trainyard_plugins.base.blueprint import Blueprint
from trainyard_plugins.base.mesh import Axis
from trainyard_plugins.checkpoints.reader import Checkpoint
from trainyard_plugins.checkpoints.resume import open_named


def starting_checkpoints(plan: Plan, blueprint: Blueprint, resume: Checkpoint | None, host: Axis) -> list[Checkpoint]:
    """Opens the checkpoints that the weights start from, as a collective.

    A resume needs train.init_from again only for frozen weights, which it does not hold.
    """
    checkpoints = [resume] if resume else []
    has_frozen = any(host.gather(not all(parameter.requires_grad for parameter in blueprint.placements)))
    if plan.config.model.is_hugging_face:  # no run changes its towers, so those come from model.path
        has_frozen = has_frozen_weights(plan.config)
    if has_frozen or not resume:
        own = starting_layers(plan.config.train.init_from, plan.config.run.dir) if host.rank == 0 else None
        for path in host.gather(own)[0]:
            checkpoints.append(open_named(path, host, "Name an earlier checkpoint in train.init_from."))
    shapes = {part.name: part.full_shape for part in blueprint.placements.values()}
    shapes |= {name: tuple(buffer.shape) for name, buffer in blueprint.buffers.items()}
    known = {name: shape for of_rank in host.gather(shapes) for name, shape in of_rank.items()}
    trained = [part.name for parameter, part in blueprint.placements.items() if parameter.requires_grad]
    starts = [one for one in checkpoints if one is not resume]
    saved: Mapping[str, Sequence[int]] = {name: shape for one in starts[::-1] for name, shape in one.shapes.items()}
    needed = [] if has_frozen else trained  # this run may add adapters
    if plan.config.task.has_score_head:
        saved, needed = without_output_layer(saved), [name for name in needed if name != SCORE]
    if resume:
        _require_match(resume, first_mismatch(resume.shapes, trained, known))
    if starts:
        _require_match(starts[0], first_mismatch(saved, needed, known))
    return checkpoints


def _require_match(checkpoint: Checkpoint, mismatch: str | None) -> None:
    if mismatch:
        raise Refused(f"{checkpoint.path} is of another model: {mismatch}. Use that run's model and lora keys.")

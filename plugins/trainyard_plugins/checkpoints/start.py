"""The checkpoints that a run's weights start from, and whether they are of this model."""

from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.plan.shape import SCORE
from trainyard.plan.trainable import has_frozen_weights
from trainyard.runs.checkpoints import Damaged, first_mismatch, without_output_layer
from trainyard.runs.starts import starting_layers
from trainyard_plugins.base.blueprint import Blueprint
from trainyard_plugins.base.mesh import Axis
from trainyard_plugins.checkpoints.reader import Checkpoint
from trainyard_plugins.checkpoints.resume import open_verified


def starting_checkpoints(plan: Plan, blueprint: Blueprint, resume: Checkpoint | None, host: Axis) -> list[Checkpoint]:
    """Opens the checkpoints that the weights start from, as a collective.

    A resume needs train.init_from again only for frozen weights, which it does not hold.
    """
    checkpoints = [resume] if resume else []
    has_frozen = any(host.gather(not all(parameter.requires_grad for parameter in blueprint.placements)))
    if plan.config.model.is_hugging_face:  # no run changes its towers, so those come from model.path
        has_frozen = has_frozen_weights(plan.config)
    if has_frozen or not resume:
        for path in host.gather(starting_layers(plan.config.train.init_from, plan.config.run.dir))[0]:
            try:
                checkpoints.append(open_verified(path, host))
            except Damaged as error:
                raise Refused(f"{path} is damaged: {error}. Name an earlier checkpoint in train.init_from.") from error
    shapes = {part.name: part.full_shape for part in blueprint.placements.values()}
    shapes |= {name: tuple(buffer.shape) for name, buffer in blueprint.buffers.items()}
    known = {name: shape for of_rank in host.gather(shapes) for name, shape in of_rank.items()}
    trained = [part.name for parameter, part in blueprint.placements.items() if parameter.requires_grad]
    start = {name: shape for one in checkpoints[::-1] if one is not resume for name, shape in one.shapes.items()}
    for checkpoint in checkpoints:
        may_add_adapters = has_frozen and checkpoint is not resume
        saved, needed = checkpoint.shapes if checkpoint is resume else start, [] if may_add_adapters else trained
        if plan.config.task.has_score_head and checkpoint is not resume:
            cause = first_mismatch(without_output_layer(saved), [name for name in needed if name != SCORE], known)
        else:
            cause = first_mismatch(saved, needed, known)
        if cause:
            raise Refused(f"{checkpoint.path} is of another model: {cause}. Use that run's model and lora keys.")
    return checkpoints

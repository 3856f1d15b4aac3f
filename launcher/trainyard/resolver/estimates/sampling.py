"""What sampling holds on a rank, and the models beside the one that trains."""

from dataclasses import dataclass

from trainyard.plan.shape import Shape
from trainyard.resolver.draft import Draft
from trainyard.resolver.estimates.room import device_room

MOST_ROWS = 256
CACHE_SHARE, GATHERED_SHARE = 0.25, 0.25  # of a device's memory
UNKNOWN_ROOM = {"cpu": 8 << 30, "cuda": 40 << 30}
LOGIT_BYTES = 12  # in fp32, with two copies while a token is drawn


@dataclass(frozen=True)
class Sampling:
    rows: int  # completions at once
    cache_bytes: int  # if each has its full length
    logits_bytes: int
    gathered_bytes: int  # of stage 3's weights, if they stay whole meanwhile


def _value_bytes(dtype: str) -> int:
    return 4 if dtype == "fp32" else 2


def sampling_of(draft: Draft) -> Sampling | None:
    """Returns None unless the ranks sample."""
    config = draft.config
    if not config.has_effect("rollout.batch_size"):
        return None
    shape, room = draft.shape, device_room(draft) or UNKNOWN_ROOM[draft.device]
    each = 2 * shape.layers * shape.kv_heads * shape.head_dim * config.row_tokens * _value_bytes(config.precision.dtype)
    rows = config.rollout.batch_size or max(1, min(MOST_ROWS, int(CACHE_SHARE * room / each)))
    rows = min(rows, -(-draft.global_size // draft.world_size) * config.rollout.samples)
    weights = shape.parameters * _value_bytes(config.precision.weights)
    stays_whole = config.sharding.stage == 3 and weights <= GATHERED_SHARE * room
    return Sampling(rows, rows * each, rows * shape.vocab * LOGIT_BYTES, weights * stays_whole)


def teacher_shape(draft: Draft) -> Shape | None:
    found = draft.facts.other_models.get("task.teacher")
    return found.shape if found else None


def other_models_bytes(draft: Draft) -> int:
    """Stage 3 shards a teacher's blocks, and gathers one at a time. Each rank has a whole reward model."""
    config, teacher, scorer = draft.config, teacher_shape(draft), draft.facts.other_models.get("task.reward_model")
    held = scorer.shape.parameters * (2 if draft.device == "cuda" else 4) if scorer and scorer.shape else 0
    if not teacher:
        return held
    parameters, ranks = teacher.parameters, draft.parallel.sharding
    if config.sharding.stage == 3 and ranks > 1:
        blocks = parameters - teacher.embedding_parameters * (1 if teacher.tied else 2)
        parameters += blocks // ranks - blocks + 2 * blocks // teacher.layers
    return held + parameters * _value_bytes(config.precision.weights)

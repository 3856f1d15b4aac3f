"""Number formats and loss scaling."""

from collections.abc import Iterator

from trainyard.config.schema import KEYS
from trainyard.config.sections.numerics import CASTABLE_OPS
from trainyard.errors import did_you_mean, nearest
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import NOTE, WARNING, Problem
from trainyard.resolver.rules.rule import rule

LARGEST_FP16 = 65504
SMALLEST_FP32, LARGEST_FP32, FP32_STEP = 2.0**-126, 2.0**127, 2.0**-24
_SECTIONS_IN_FP32 = ("optimizer.", "clipping.", "precision.", "model.", "lora.")
_IN_FP32 = [name for name, key in KEYS.items() if name.startswith(_SECTIONS_IN_FP32) and "float" in str(key.type)]
_DECAY_RATES = ("optimizer.betas", "optimizer.momentum", "model.dropout", "lora.dropout")


@rule("fits-fp32")
def fits_fp32(draft: Draft) -> Iterator[Problem]:
    """The step computes in fp32. There a smaller number is 0, a larger one infinite, and a rate just below 1 is 1."""
    for name in _IN_FP32:
        value = draft.config[name]
        for number in value if isinstance(value, tuple) else [value]:
            if not number or SMALLEST_FP32 <= number <= (1 - FP32_STEP if name in _DECAY_RATES else LARGEST_FP32):
                continue
            if draft.config.has_effect(name):
                becomes = "0" if number < SMALLEST_FP32 else "1" if name in _DECAY_RATES else "infinite"
                default = KEYS[name].default
                yield Problem(
                    f"In fp32, in which the step computes, {name} would be {becomes}.", [{name: default}], (name,)
                )


@rule("op-lists", keys=("precision.half_ops", "precision.fp32_ops"))
def op_lists(draft: Draft) -> Iterator[Problem]:
    """An op that is unknown, or on both lists, would run in a format that you did not choose."""
    precision = draft.config.precision
    for name in ("precision.half_ops", "precision.fp32_ops"):
        ops = draft.config[name]
        if unknown := [op for op in ops if op not in CASTABLE_OPS]:
            meant = dict.fromkeys(filter(None, (nearest(op, CASTABLE_OPS) for op in ops)))
            yield Problem(
                f"There is no op {', '.join(unknown)}.{did_you_mean(unknown[0], CASTABLE_OPS)} "
                f"The ops: {', '.join(CASTABLE_OPS)}.",
                [{name: list(meant)}, {name: [op for op in ops if op not in unknown]}],
                keys=(name,),
            )
    if both := sorted(set(precision.half_ops) & set(precision.fp32_ops)):
        yield Problem(
            f"{', '.join(both)} cannot run both in half precision and in fp32.",
            [{"precision.half_ops": [op for op in precision.half_ops if op not in both]}],
        )


@rule("loss-scale-range", keys=("precision.loss_scale.initial", "precision.loss_scale.minimum"))
def loss_scale_range(draft: Draft) -> Iterator[Problem]:
    """A dynamic scale starts at or above its floor."""
    scale = draft.config.precision.loss_scale
    if draft.config.has_effect("precision.loss_scale.minimum") and scale.initial < scale.minimum:
        yield Problem(
            f"The scale would start at {scale.initial:g}, below its minimum of {scale.minimum:g}.",
            [{"precision.loss_scale.minimum": scale.initial}],
        )


@rule("delayed-division-waits", keys=("precision.delay_scale", "sharding.overlap", "batch.accumulation"), severity=NOTE)
def delayed_division_waits(draft: Draft) -> Iterator[Problem]:
    """With overlap, gradients are still being reduced when backward ends. Dividing them then would be a race."""
    precision = draft.config.precision
    if (
        precision.dtype != "fp32"
        and precision.delay_scale
        and draft.batch.accumulation > 1
        and draft.wait_for_reduction
    ):
        yield Problem(f"The step waits for the overlapped reduction before it divides by {draft.batch.accumulation}.")


@rule(
    "delay-scale-headroom",
    keys=("precision.delay_scale", "precision.loss_scale.initial", "batch.accumulation"),
    severity=WARNING,
)
def delay_scale_headroom(draft: Draft) -> Iterator[Problem]:
    """Delayed gradients are larger by the accumulation count. A static scale cannot drop to make room."""
    precision, count = draft.config.precision, draft.batch.accumulation
    scale = precision.loss_scale
    largest = LARGEST_FP16 / (scale.initial * count)
    if precision.dtype == "fp16" and precision.delay_scale and not scale.dynamic and count > 1 and largest < 1:
        yield Problem(
            f"With a static scale of {scale.initial:g} and {count} micro-batches, "
            f"any gradient above {largest:.2g} overflows fp16.",
            [{"precision.loss_scale.dynamic": True}],
        )

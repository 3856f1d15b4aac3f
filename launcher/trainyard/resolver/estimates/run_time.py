"""How long a whole run takes, and what it costs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from trainyard.resolver.draft import Draft, Underivable
from trainyard.resolver.estimates.effort import product_passes
from trainyard.resolver.estimates.hardware import assumed_hardware
from trainyard.resolver.estimates.step_time import StepTime
from trainyard.resolver.estimates.workload import Workload
from trainyard.units import format_amount, format_seconds

# Times the estimate. Nine in ten published runs lay within it, for a model fitted without their framework.
UNMEASURED_RANGE = (0.8, 1.5)
WITH_EXPERTS_RANGE = (0.4, 2.0)  # the few such runs were that far off
LEAST_MEASURED_ERROR = 0.2  # a few timed layouts do not show how far off the others are


@dataclass(frozen=True, kw_only=True)
class RunTime:
    step_seconds: float
    tokens_per_second: float  # padding and prompts too
    total_seconds: float  # of all steps and DPO's reference, without the start, evaluations and the last save
    gpu_hours: float
    cost: float | None
    range: tuple[float, float]  # the real times and cost are likely to lie between these multiples
    hardware: str
    measured_runs: int  # behind the estimate, on this hardware
    parts: dict[str, float]  # of a step, in seconds

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"range": list(self.range)}


def run_time(draft: Draft) -> RunTime:
    """Raises Underivable unless both the model's shape and the hardware's speed are known."""
    hardware = assumed_hardware(draft)
    if not hardware.is_known:
        raise Underivable
    work, price = Workload.of(draft), draft.config.cluster.gpu_hour_price
    step = hardware.step_time(work)
    total = (draft.steps - draft.origin.first_step + _reference_steps(draft, work)) * step.total
    gpu_hours = total * draft.world_size / 3600 if work.on_gpu else 0.0
    likely = WITH_EXPERTS_RANGE if work.shape.experts else UNMEASURED_RANGE
    if hardware.calibration:
        factor = 1 + max(LEAST_MEASURED_ERROR, hardware.calibration.error)
        likely = (1 / factor, factor)
    return RunTime(
        step_seconds=step.total,
        tokens_per_second=work.with_completions.batch.global_size * work.seq_len / step.total,
        total_seconds=total,
        gpu_hours=gpu_hours,
        cost=None if price is None or not work.on_gpu else price * gpu_hours,
        range=likely,
        hardware=hardware.name,
        measured_runs=hardware.calibration.runs if hardware.calibration else 0,
        parts=step._asdict(),
    )


def _reference_steps(draft: Draft, work: Workload) -> float:
    """Returns the time of DPO's reference, in steps. It takes one forward pass for each sequence that the run sees."""
    if not draft.config.task.requires.reference:
        return 0
    prepared = draft.facts.data.prepared
    batches = prepared.samples / draft.global_size if prepared else draft.steps / (draft.config.train.epochs or 1)
    return min(batches, draft.steps) / product_passes(work)


def known_run_time(draft: Draft) -> RunTime | None:
    try:
        return run_time(draft)
    except Underivable:
        return None


def estimated_step(draft: Draft) -> StepTime | None:
    """For a run to compare itself with. Hardware of unknown speed gets the estimate for its stand-in."""
    try:
        return assumed_hardware(draft).step_time(Workload.of(draft))
    except Underivable:
        return None


def timed_parts(step: StepTime) -> dict[str, float]:
    """Returns an estimate in the parts that a run can time."""
    compute, update = step.matrices + step.attention + step.memory + step.launches, step.update + step.offload
    return {
        "compute": compute,
        "communication": max(0.0, step.total - compute - update - step.sampling),
        "update": update,
    }


@dataclass(frozen=True, kw_only=True)
class Totals:
    """Of several runs, one after the other."""

    runs: int
    unknown_runs: int  # that have no estimate, and are left out
    total_seconds: float
    gpu_hours: float
    cost: float | None
    range: tuple[float, float]

    @classmethod
    def of(cls, times: Sequence[RunTime | None], runs: int | None = None) -> "Totals | None":
        """With `runs`, the times are samples of that many runs."""
        known = [time for time in times if time]
        if not known:
            return None
        scale, costs = (runs or len(times)) / len(times), [time.cost for time in known if time.cost is not None]
        return cls(
            runs=round(scale * len(known)),
            unknown_runs=round(scale * (len(times) - len(known))),
            total_seconds=scale * sum(time.total_seconds for time in known),
            gpu_hours=scale * sum(time.gpu_hours for time in known),
            cost=scale * sum(costs) if len(costs) == len(known) else None,
            range=(min(time.range[0] for time in known), max(time.range[1] for time in known)),
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"range": list(self.range)}

    def __str__(self) -> str:
        spent = f": {describe_cost(self)}" if self.gpu_hours else ""
        left_out = f" {self.unknown_runs:,} more have no estimate." if self.unknown_runs else ""
        return f"In all, {self.runs:,} whole run(s) take {describe_time(self)}{spent}.{left_out}"


def describe_time(time: RunTime | Totals) -> str:
    low, high = (format_seconds(factor * time.total_seconds) for factor in time.range)
    return f"about {format_seconds(time.total_seconds)} (likely {low} to {high})"


def describe_cost(time: RunTime | Totals) -> str:
    hours = f"{format_amount(time.gpu_hours)} GPU hours"
    if time.cost is None:
        return f"{hours}; cluster.gpu_hour_price gives their cost"
    low, high = (format_amount(factor * time.cost) for factor in time.range)
    return f"{hours}, which cost about {format_amount(time.cost)} (likely {low} to {high})"

"""Memory, disk space and time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, takewhile

from trainyard.errors import did_you_mean, nearest
from trainyard.resolver.draft import Draft, with_values
from trainyard.resolver.estimates.disk import (
    checkpoint_size,
    checkpoints_to_come,
    room_for_checkpoints,
    steps_between_saves,
    surely_fits,
)
from trainyard.resolver.estimates.memory import COMFORTABLE, device_memory, host_memory
from trainyard.resolver.estimates.room import device_room, host_room
from trainyard.resolver.estimates.run_time import run_time
from trainyard.resolver.estimates.workload import Workload
from trainyard.resolver.findings import ERROR, NOTE, WARNING, Changes, Deferred, Problem
from trainyard.resolver.job_needs import ample_save_seconds, training_seconds
from trainyard.resolver.layouts.search import OFFLOAD_KEYS, SEARCHED_KEYS, find_layouts
from trainyard.resolver.rules.rule import CheckRule, rule
from trainyard.resolver.target import is_before_ampere, target_gpu
from trainyard.units import format_bytes, format_seconds

TOLERABLE_SLOWDOWN = 1.25  # that a fix may cost, against the fastest layout, for having fewer changes


def _layouts_that_fit(draft: Draft) -> list[Changes]:
    """Finds the keys to change so that a layout fits, in this precision or, failing that, in half."""
    trials: list[tuple[Changes, Draft]] = [({}, draft)]
    if draft.config.precision.dtype == "fp32" and target_gpu(draft):
        half = "fp16" if is_before_ampere(draft) else "bf16"
        name = "precision.dtype" if draft.was_set("precision.dtype") else "precision"
        trials.append(({name: half}, with_values(draft, {"precision.dtype": half})))
    for also, trial in trials:
        if nearest_layouts := _nearest_fast_layouts(trial):
            return [{**also, **changes} for changes in nearest_layouts if also or changes]
    return []


def _nearest_fast_layouts(draft: Draft) -> list[Changes]:
    """What was chosen is left out of the changes, as it will be chosen again."""
    found = find_layouts(draft)
    fastest = next(found, None)
    if fastest is None:
        return []
    # The search turns on whatever saves time, and a fix should leave alone what it can.
    left_alone = ["sharding.overlap", "parallel.sequence", *(key for key in OFFLOAD_KEYS if not fastest.values[key])]
    left_alone += ["train.recompute"] if draft.config.train.recompute else []
    fast = [fastest]
    for layouts in (found, find_layouts(draft, [name for name in left_alone if not draft.was_chosen(name)])):
        fast += takewhile(lambda layout: layout.seconds <= TOLERABLE_SLOWDOWN * fastest.seconds, islice(layouts, 40))
    distinct: dict[str, Changes] = {}
    for layout in sorted(fast, key=lambda layout: layout.seconds):
        changes = {name: value for name, value in layout.changes_from(draft).items() if not draft.was_chosen(name)}
        distinct.setdefault(repr(changes), changes)
    return sorted(distinct.values(), key=len)[:3]


def _overrun(draft: Draft, need: int, room: int, what: str) -> Problem:
    verdict = "more than" if need > room else "close to"
    advice = "`trainyard plan` lists the layouts that fit."
    if not any(name in draft.validated.given for name in (*SEARCHED_KEYS, *OFFLOAD_KEYS)):
        advice = "No layout has more room. Add devices, or train less of the model with lora.rank."
        if draft.was_chosen("data.seq_len") and draft.facts.data.lengths and draft.facts.data.lengths.whole:
            advice += " Shorter sequences need data.overlong, as they would not hold every record."
    return Problem(
        f"{what} about {format_bytes(need)}, {verdict} the {format_bytes(room)} that it has. {advice}",
        Deferred(lambda: _layouts_that_fit(draft)),
        severity=ERROR if need > room else WARNING,
    )


@rule("unknown-shape", keys=("model.kind", "model.path"), severity=NOTE)
def unknown_shape(draft: Draft) -> Iterator[Problem]:
    """The size of a model is never guessed. Without it there are no estimates, and the workers check the layout."""
    found, model = draft.facts.model, draft.config.model
    if draft.known_shape or draft.validated.invalid:
        return
    family = found.config.get("model_type") if found else None
    if family and model.is_hugging_face and not (draft.facts.survey and draft.facts.survey.problem):
        cause = "transformers could not be asked."
    elif model.is_built_in and not model.vocab and not found and model.hidden >= model.heads:
        cause = "the size of the tokenizer is not known yet. Set model.vocab."
    elif model.is_custom:
        cause = "it comes from a plugin, whose code a check does not run."
    else:
        return
    yield Problem(f"Not checked: the model's size, memory and disk space, as {cause}")


@rule(
    "device-memory",
    keys=("cluster.gpu", "sharding.stage", "precision.dtype", "batch.micro_size", "data.seq_len", "train.recompute"),
    waivable=True,
)
def device_memory_suffices(draft: Draft) -> Iterator[Problem]:
    """The fullest GPU must hold its tensors, the CUDA context, NCCL's buffers and the allocator's slack. A run that
    would not fit if the allocator fragmented badly gets a warning."""
    if draft.device == "cpu":
        return
    memory = device_memory(Workload.of(draft))
    need = memory.total
    if room := device_room(draft):
        if memory.safe_room() > room:
            yield _overrun(draft, need, room, "The fullest GPU would need")
    elif not draft.config.cluster.gpu and not (draft.runs_here and not draft.facts.machine.gpus):
        message = f"Not checked: that each GPU has {format_bytes(need)}. Set cluster.gpu or check.device_memory_gib."
        yield Problem(message, keys=(), severity=NOTE)


@rule("host-memory", keys=(*OFFLOAD_KEYS, "cluster.procs_per_node", "check.host_memory_gib"), waivable=True)
def host_memory_suffices(draft: Draft) -> Iterator[Problem]:
    """A node holds what its ranks offload and, during a save, a copy of their state. If it cannot, the kernel
    kills a rank without a word."""
    need, room = host_memory(Workload.of(draft)), host_room(draft)
    if room is None:
        # A host seldom has less memory than its GPUs together.
        is_modest = need.saving <= (device_room(draft) or 0) * draft.procs_per_node
        offloads = any(draft.config[name] for name in OFFLOAD_KEYS) and not is_modest
        yield Problem(
            f"Not checked: that each node has the {format_bytes(need.saving)} of memory that it needs during a save. "
            "Set check.host_memory_gib.",
            keys=None if offloads else (),
            severity=WARNING if offloads else NOTE,
        )
    elif need.training > COMFORTABLE * room:
        what = f"A node would need {format_bytes(need.saving)} during a save, and otherwise"
        yield _overrun(draft, need.training, room, what)
    elif need.saving > COMFORTABLE * room:
        # State that is on the host already is copied only so that training can go on meanwhile.
        on_host = draft.device == "cpu" or draft.config.sharding.offload_optimizer
        if draft.config.checkpoint.every or draft.config.checkpoint.minutes or not on_host:
            yield Problem(
                f"Saving a checkpoint takes a node from about {format_bytes(need.training)} to "
                f"{format_bytes(need.saving)}, and it has {format_bytes(room)}.",
                [{"checkpoint.every": 0}],
                keys=("checkpoint.every", "cluster.nodes", "check.host_memory_gib"),
                severity=WARNING,
            )


@rule("disk-space", keys=("run.dir", "checkpoint.keep", "checkpoint.every"), waivable=True)
def disk_space(draft: Draft) -> Iterator[Problem]:
    """A checkpoint holds fp32 weights and moments. The oldest is removed only once the newest is whole."""
    is_here = draft.runs_here or draft.facts.launching
    run = replace(draft.facts.run, free_bytes=room_for_checkpoints(draft))
    if is_here and surely_fits(draft, COMFORTABLE * run.free_bytes):
        return
    size, count = checkpoint_size(draft), checkpoints_to_come(draft)
    beside = " beside the tokens" if run.free_bytes < draft.facts.run.free_bytes else ""
    need = f"{format_bytes(count * size)} for {count} checkpoint{'s at once' if count > 1 else ''}"
    if run.problem or count <= 0:
        return
    if not is_here:
        yield Problem(f"Not checked: that the run folder has {need}.", keys=(), severity=NOTE)
    elif count * size > COMFORTABLE * run.free_bytes:
        room_for = int(COMFORTABLE * run.free_bytes) // size
        fixes: list[Changes] = [{"checkpoint.keep": room_for - 1}] if room_for > 1 else [{"checkpoint.every": 0}]
        yield Problem(
            f"The run needs {need}, and its disk has {format_bytes(run.free_bytes)} free{beside}. "
            "Free some space, or choose another run.dir.",
            fixes if room_for else [],
            severity=ERROR if count * size > run.free_bytes else WARNING,
        )
    elif draft.was_chosen("checkpoint.every") and not draft.config.checkpoint.every:
        yield Problem(
            f"The disk has {format_bytes(run.free_bytes)} free, which holds one checkpoint of {format_bytes(size)}. "
            "So the run saves only at its end, and a failure loses it all. Free some space, or choose another run.dir.",
            severity=WARNING,
        )


@rule("time-limit", keys=("cluster.time", "checkpoint.every"), severity=WARNING, waivable=True)
def time_limit(draft: Draft) -> Iterator[Problem]:
    """A job that ends before its first regular checkpoint has only the save at its time limit. If a node fails or
    that save is cut short, all of the job's steps are lost."""
    usable = training_seconds(draft)
    if usable is None:
        return
    step, left = run_time(draft).step_seconds, draft.steps - draft.facts.run.saved_step
    stretch = min(steps_between_saves(draft), left)
    if not 0 < usable < stretch * step:
        return
    fitting = int(usable / step)
    start = f"A job trains for {format_seconds(usable)} before it saves and requeues, and"
    if fitting == 0:
        minutes = math.ceil((ample_save_seconds(draft) + 2 * stretch * step) / 60)
        yield Problem(f"{start} one step takes about {format_seconds(step)}.", [{"cluster.time": str(minutes)}])
    else:
        yield Problem(
            f"{start} the {stretch:,} steps to a checkpoint take about {format_seconds(stretch * step)}. "
            f"The run would need about {math.ceil(left / fitting):,} jobs.",
            [{"checkpoint.every": max(1, fitting // 2)}],
        )


@rule("calibration", keys=("check.calibration",), severity=WARNING)
def calibration(draft: Draft) -> Iterator[Problem]:
    """Times rest on what `plan --measure` has kept of this hardware, if its file can be read."""
    timing = draft.facts.timing
    if timing.problem:
        yield Problem(f"{timing.problem} Times are estimated without it. Mend it, or remove it.")
    elif draft.config.check.calibration and not timing.calibrations:
        message = "This file holds no measurements, or does not exist. `trainyard plan --measure` fills it."
        yield Problem(message, [{"~check.calibration": None}])


@rule("unknown-waiver", keys=("check.waive",))
def unknown_waiver(draft: Draft) -> Iterator[Problem]:
    """Only a rule that rests on an estimate can be waived. The others refuse what cannot work."""
    waivable = [member.name for member in globals().values() if isinstance(member, CheckRule) and member.waivable]
    asked = draft.config.check.waive
    if unknown := [name for name in asked if name not in waivable]:
        meant = dict.fromkeys(filter(None, (nearest(name, waivable) for name in asked)))
        yield Problem(
            f"{', '.join(unknown)} cannot be waived.{did_you_mean(unknown[0], waivable)} "
            f"These can: {', '.join(waivable)}.",
            [{"check.waive": list(meant)}],
        )

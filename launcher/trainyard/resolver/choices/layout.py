"""The layout: the simplest that is nearly the fastest, and has room in memory."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, takewhile

from trainyard.config.schema import CHOSEN_LAYOUT_KEYS, changed_config
from trainyard.plan import BatchSizes
from trainyard.plan.survey import PACKED_ROUTES
from trainyard.resolver.choices.earlier import RUNS_OWN, earlier_layout
from trainyard.resolver.draft import Draft, Underivable, with_choices, with_values
from trainyard.resolver.estimates.hardware import assumed_hardware
from trainyard.resolver.estimates.memory import COMFORTABLE, device_memory, host_memory
from trainyard.resolver.estimates.room import device_room, host_room
from trainyard.resolver.estimates.workload import Workload
from trainyard.resolver.layouts.search import (
    OFFLOAD_KEYS,
    SEARCHED_KEYS,
    Layout,
    Values,
    find_layouts,
    gives_effect,
    is_refused,
)
from trainyard.units import format_seconds

NEARLY_FASTEST = 1.05
MOST_COMPARED = 200
COMPILE_SECONDS = 120  # that compiling must save. All blocks share their graphs, so depth adds little
UNKNOWN_MEMORY_GIB = (40, 80)  # tried in turn for a GPU that nothing describes
STAGES = (1, 0, 2, 3)  # plainest first
_RECOMPUTATION = (False, "selective", True)


def with_layout(draft: Draft) -> Draft | None:
    """Returns None if no layout can run the draft."""
    if stored := earlier_layout(draft):
        resumed = with_choices(draft, stored, RUNS_OWN)
        if _passes(resumed):
            return resumed
    is_timed = draft.device == "cuda" or assumed_hardware(draft).calibration
    if not (is_timed and draft.known_shape):
        cause = "the model's size is not known" if is_timed else "these CPU ranks were never measured"
        plain = _plain(draft, f"the plain layout, as {cause}")
        if _passes(plain):
            return plain
        if not draft.known_shape:
            return None
    draft = _with_compilation(draft) if is_timed else with_choices(draft, {"train.compile": False}, "as is plainest")
    for assumed, about in _assumptions(draft):
        if values := best_layout(assumed, _pinned(draft)):
            return with_choices(draft, values, f"the simplest of the fastest layouts that fit {about}")
    if values := best_layout(draft, _pinned(draft), at_a_pinch=True):
        return with_choices(draft, values, "the fastest of the few layouts that can run this job")
    return None


def _pinned(draft: Draft) -> list[str]:
    return [name for name in (*SEARCHED_KEYS, *OFFLOAD_KEYS) if not draft.is_open(name)]


def _assumptions(draft: Draft) -> Iterator[tuple[Draft, str]]:
    hardware = assumed_hardware(draft)
    if draft.device == "cpu" or device_room(draft):
        yield draft, f"{draft.world_size} x {hardware.name if hardware.is_known else draft.device}"
        return
    for gib in UNKNOWN_MEMORY_GIB:
        assumed = with_values(draft, {"check.device_memory_gib": gib})
        values = best_layout(assumed, _pinned(draft))
        adds_offload = values and any(values[name] != draft.config[name] for name in OFFLOAD_KEYS)
        if not adds_offload or gib == UNKNOWN_MEMORY_GIB[-1]:
            yield assumed, f"GPUs of {gib} GiB, as cluster.gpu does not say which they are"


def best_layout(draft: Draft, pinned: Collection[str], at_a_pinch: bool = False) -> Values | None:
    """Returns the values of the searched keys, or None if nothing fits."""
    config, optimizer = draft.config, draft.config.optimizer
    asked = repr((
        config.model, config.lora, config.data, config.task, config.parallel, config.sharding, config.precision,
        config.batch, config.cluster, config.check, config.deepspeed, config.train.recompute, config.train.compile,
        optimizer.kind, optimizer._target_, optimizer.groups, optimizer.state_dtype, config.rollout,
        sorted(pinned), sorted(draft.validated.chosen.keys() & set(CHOSEN_LAYOUT_KEYS)), at_a_pinch,
    ))  # fmt: skip
    if asked not in draft.facts.searches:
        draft.facts.searches[asked] = _simplest_fast(draft, find_layouts(draft, pinned, at_a_pinch))
    return draft.facts.searches[asked]


def _simplest_fast(draft: Draft, layouts: Iterator[Layout]) -> Values | None:
    fastest = next(layouts, None)
    if fastest is None:
        return None
    near = takewhile(lambda layout: layout.seconds <= NEARLY_FASTEST * fastest.seconds, islice(layouts, MOST_COMPARED))
    room = device_room(draft)

    def drawbacks(layout: Layout) -> tuple[float, ...]:
        work, degrees = layout.work, layout.work.degrees
        return (
            work.batch.accumulation < degrees.pp,  # the check would warn of idle stages
            bool(room and layout.memory.total > COMFORTABLE * room),
            sum(size > 1 for size in (degrees.tp, degrees.pp, degrees.cp, degrees.ep, degrees.replicas)),
            STAGES.index(work.sharding.stage),
            _RECOMPUTATION.index(work.recompute),
            layout.seconds,
        )

    return min([fastest, *near], key=drawbacks).values


def _with_compilation(draft: Draft) -> Draft:
    config, survey = draft.config, draft.facts.survey

    def decided(compiles: bool, reason: str) -> Draft:
        return with_choices(draft, {"train.compile": compiles}, reason)

    if not draft.is_open("train.compile"):
        return draft
    if config.model.is_hugging_face and (draft.route not in PACKED_ROUTES or (survey and survey.carries_state)):
        return decided(False, "this model's passes vary in shape, and each would be compiled anew")
    if config.precision.fp8 != "none" and draft.device == "cuda":
        return decided(True, "fp8 saves time only if its rounding is fused")
    saved = _seconds_saved_by_compiling(draft) * (draft.steps - draft.facts.run.saved_step)
    if saved < COMPILE_SECONDS:
        return decided(False, "the run is too short to repay it")
    return decided(True, f"it saves about {format_seconds(saved)} of this run")


def _seconds_saved_by_compiling(draft: Draft) -> float:
    """Returns those of a step. The work between the products is the same in every layout, so one rank does it all."""
    alone = dict.fromkeys(("parallel.dp", "parallel.cp", "parallel.tp", "parallel.pp", "parallel.ep"), 1)
    alone |= {"cluster.nodes": 1, "cluster.procs_per_node": 1, "sharding.stage": 1, "train.recompute": False}
    work = Workload.of(with_values(draft, alone), BatchSizes(draft.global_size, draft.global_size, 1))
    compiled = replace(work, config=changed_config(work.config, {"train.compile": True}))
    hardware = assumed_hardware(draft)
    return (hardware.step_time(work).total - hardware.step_time(compiled).total) / draft.world_size


def _plain(draft: Draft, reason: str) -> Draft:
    """Only the stage follows the keys that are set, as some need one and some rule one out."""
    if draft.is_open("sharding.stage"):
        staged = (with_choices(draft, {"sharding.stage": stage}, reason) for stage in STAGES)
        draft = next((each for each in staged if gives_effect(each) and not is_refused(each)), draft)
    with suppress(Underivable):
        gains = draft.device == "cuda" or draft.config.sharding.stage == 3  # the one stage that overlaps on the CPU
        if gains and draft.parallel.reducing > 1 and draft.parallel.pp == 1:
            draft = with_choices(draft, {"sharding.overlap": True}, reason)
    with suppress(Underivable):
        draft = with_choices(draft, {"batch.micro_size": draft.batch.micro_size}, reason)
    return with_choices(draft, {name: draft.config[name] for name in CHOSEN_LAYOUT_KEYS}, reason)


def _passes(draft: Draft) -> bool:
    try:
        _ = draft.batch
    except Underivable:
        return False
    return not is_refused(draft) and _fits(draft)


def _fits(draft: Draft) -> bool:
    try:
        work = Workload.of(draft)
    except Underivable:
        return True
    on_device, on_host = device_room(draft), host_room(draft)
    if on_device and "device-memory" not in draft.config.check.waive and device_memory(work).total > on_device:
        return False
    return not on_host or "host-memory" in draft.config.check.waive or host_memory(work).training <= on_host


def with_leanest_layout(draft: Draft) -> Draft:
    """For a job that no layout can run, so that the finding says how much it lacks at the least."""
    reason = "the leanest layout without offload, as none can run this job"
    with suppress(Underivable):
        plain = _plain(draft, reason)
        if not is_refused(plain) and not _fits(plain):
            remedies: list[Values] = [{"train.recompute": True}]
            if draft.parallel.reducing > 1:
                remedies += [{"sharding.stage": 3}, {"sharding.stage": 2}]
            for remedy in remedies:
                smaller = with_choices(draft, remedy, reason)
                draft = draft if is_refused(smaller) else smaller
            return _plain(draft, reason)
    return _plain(draft, "the plain layout")

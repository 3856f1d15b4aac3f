"""The search for layouts that are valid, fit and learn the same."""

import heapq
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count, product
from typing import Any

from trainyard.config.schema import CHOSEN_LAYOUT_KEYS, KEYS
from trainyard.plan import BatchSizes
from trainyard.resolver.deepspeed.policy import tuning_values
from trainyard.resolver.draft import Draft, Underivable, divisors, with_values
from trainyard.resolver.estimates.hardware import assumed_hardware
from trainyard.resolver.estimates.memory import COMFORTABLE, Memory, device_memory, host_memory
from trainyard.resolver.estimates.room import device_room, host_room
from trainyard.resolver.estimates.step_time import StepTime
from trainyard.resolver.estimates.traffic import bubble
from trainyard.resolver.estimates.workload import Workload
from trainyard.resolver.findings import ERROR
from trainyard.resolver.rules import (
    context,
    distillation,
    fp8,
    images,
    layout,
    model,
    rollout,
    splitting,
    training,
    tuning,
)
from trainyard.resolver.rules.rule import rules_in

DEGREE_KEYS = ("parallel.tp", "parallel.pp", "parallel.cp", "parallel.ep")
OFFLOAD_KEYS = ("sharding.offload_optimizer", "sharding.offload_param")
SEARCHED_KEYS = (
    *DEGREE_KEYS, "parallel.dp", "parallel.sequence", "sharding.stage", "sharding.group_size", "sharding.overlap",
    "batch.micro_size", "batch.accumulation", "train.recompute",
)  # fmt: skip
FEWEST_CONTEXT_TOKENS = 1024  # of a sequence, on one rank. With fewer, the search does not try cp
_NEED_A_LAYOUT = ("parallel.sequence", "sharding.group_size", "sharding.overlap")
_RULES = [
    *rules_in(context, layout, splitting),
    model.nested_backward,
    fp8.fp8_split_widths,
    training.own_optimizer,
    tuning.quantize,
    tuning.frozen_parts,
    tuning.lora_experts,
    images.images_layout,
    rollout.sampling_layout,
    distillation.teacher_layout,
]

Values = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    work: Workload
    memory: Memory
    time: StepTime  # an estimate
    values: Values  # of the keys that were searched

    @property
    def seconds(self) -> float:
        return self.time.total

    def changes_from(self, draft: Draft) -> Values:
        """Returns the keys in which it differs from the draft."""
        config, values = draft.config, dict(self.values)
        if config.batch.accumulation:
            values["batch.accumulation"] = self.work.batch.accumulation
        if config.parallel.dp:
            values["parallel.dp"] = self.work.degrees.dp
        elif any(draft.was_set(name) and config[name] != values[name] for name in DEGREE_KEYS):
            values["cluster.procs_per_node"] = self.work.procs_per_node  # which may have followed from them
        return {name: value for name, value in values.items() if config[name] != value}


def find_layouts(draft: Draft, pinned: Collection[str] = (), at_a_pinch: bool = False) -> Iterator[Layout]:
    """Yields them fastest first, on the same ranks and with the same global batch. Offload is a last resort.

    `at_a_pinch` takes those too that the check only warns of, such as a GPU that is nearly full.
    """
    search = _Search(draft, pinned, at_a_pinch)
    asked = {name: search.base.config[name] for name in OFFLOAD_KEYS}
    steps = [asked | {name: True for name in OFFLOAD_KEYS[:more] if name not in pinned} for more in (1, 2)]
    tried: list[Values] = []
    for offload in [asked] if draft.device == "cpu" else [asked, *steps]:
        if offload in tried:
            continue
        tried.append(offload)
        has_wishes = draft.config.deepspeed or not search.pinned.isdisjoint(_NEED_A_LAYOUT)
        for heeds_wishes in (True, False) if has_wishes else (False,):
            found = search.layouts(offload, heeds_wishes)
            if fastest := next(found, None):
                return chain([fastest], found)
    return iter(())


def is_refused(candidate: Draft) -> bool:
    """Says whether a rule refuses its layout. What is wrong in every layout does not count."""
    for rule in _RULES:
        for problem in rule.problems(candidate):
            keys = rule.keys if problem.keys is None else problem.keys
            if (problem.severity or rule.severity) is ERROR and not set(keys).isdisjoint(SEARCHED_KEYS):
                return True
    return False


def gives_effect(candidate: Draft) -> bool:
    """Says whether each key that the user set, and that only some layouts heed, has its effect."""
    config = candidate.config
    wished = [name for name in _NEED_A_LAYOUT if name in candidate.validated.given and config[name]]
    if not all(map(config.has_effect, wished)):
        return False
    if not config.deepspeed:
        return True
    by_stage = (tuning_values(with_values(candidate, {"sharding.stage": stage}).config) for stage in range(4))
    return len(tuning_values(config)) == max(map(len, by_stage))


def _freed(draft: Draft, pinned: Collection[str]) -> Draft:
    """Holds the ranks and the global batch, and leaves open what follows from them or was chosen for them."""
    held = {"cluster.procs_per_node": draft.procs_per_node, "batch.global_size": draft.global_size}
    chosen = [name for name in CHOSEN_LAYOUT_KEYS if draft.was_chosen(name) and name not in (*pinned, "train.compile")]
    derived = dict.fromkeys(("parallel.dp", "batch.micro_size", "batch.accumulation"))
    return with_values(draft, {name: KEYS[name].default for name in chosen} | held | derived)


class _Search:
    """Best first: a set of degrees is filled in only once nothing that is known is faster than it could be."""

    def __init__(self, draft: Draft, pinned: Collection[str], at_a_pinch: bool) -> None:
        self.draft, self.base, self.pinned, self.at_a_pinch = draft, _freed(draft, pinned), set(pinned), at_a_pinch
        self.hardware = assumed_hardware(draft)
        self.device_room, self.host_room = device_room(draft), host_room(draft)
        if draft.model_settings.get("output_router_logits"):
            self.pinned.add("batch.micro_size")  # it decides the balancing loss

    def _choices(self, name: str, options: list[Any]) -> list[Any]:
        asked = self.draft.config[name]
        if name in self.pinned and asked is not None:
            return [option for option in options if option == asked]
        return list(dict.fromkeys(options))

    def layouts(self, offload: Values, heeds_wishes: bool) -> Iterator[Layout]:
        order = count()
        queue: list[tuple[float, int, Layout | Values]] = [(least, next(order), each) for least, each in self._bounds]
        heapq.heapify(queue)
        while queue:
            *_, best = heapq.heappop(queue)
            if isinstance(best, Layout):
                yield best
                continue
            for found in self._filled_in(best, offload, heeds_wishes):
                heapq.heappush(queue, (found.seconds, next(order), found))

    @cached_property
    def _bounds(self) -> list[tuple[float, Values]]:
        """Lists the valid degrees, each with a time that none of its layouts can beat."""
        bounds = []
        plain = {"sharding.stage": 0, "parallel.sequence": False, "train.recompute": False}
        base = with_values(self.base, plain | dict.fromkeys(OFFLOAD_KEYS, False))
        for degrees in self._degrees():
            candidate = with_values(base, degrees)
            work = None if is_refused(candidate) else self._workload(candidate)
            if work:
                size, most = work.batch.global_size, work.batch.accumulation
                time = self.hardware.step_time(
                    replace(work, batch=BatchSizes(size, most, 1), stream_parts=work.degrees.tp)
                )
                busy = time.total - time.dp - time.update - time.bubble
                bounds.append((busy / (1 - bubble(work)), degrees))
        return bounds

    def _degrees(self) -> Iterator[Values]:
        draft, survey = self.draft, self.draft.facts.survey
        shape, world = draft.shape, draft.world_size
        most_context = min(shape.heads, draft.config.data.seq_len // FEWEST_CONTEXT_TOKENS)
        if self.at_a_pinch:
            most_context = world
        may_leave_node = "parallel.tp" in self.pinned or self.at_a_pinch
        options = (
            [tp for tp in divisors(shape.kv_heads) if draft.procs_per_node % tp == 0 or may_leave_node],
            [pp for pp in divisors(world) if pp <= shape.layers],
            [cp for cp in divisors(world) if cp <= most_context or cp in (1, self.base.config.parallel.cp)],
            divisors((survey.splitting.experts if survey and survey.splitting else shape.experts) or 1),
        )
        for tp, pp, cp, ep in product(*map(self._choices, DEGREE_KEYS, options)):
            dp, left_over = divmod(world, tp * pp * cp)
            if not (left_over or draft.global_size % dp or dp * cp % ep) and self._choices("parallel.dp", [dp]):
                yield dict(zip(DEGREE_KEYS, (tp, pp, cp, ep), strict=True))

    def _filled_in(self, degrees: Values, offload: Values, heeds_wishes: bool) -> Iterator[Layout]:
        tp, pp = degrees["parallel.tp"], degrees["parallel.pp"]
        reducing, base = self.draft.world_size // (tp * pp), with_values(self.base, degrees | offload)
        differs_by_stage = reducing > 1 or "sharding.stage" in self.pinned or any(offload.values()) or heeds_wishes
        for stage in self._choices("sharding.stage", [0, 1, 2, 3] if differs_by_stage else [0, 1]):
            for size in self._group_sizes(stage, tp, reducing):
                values = {"sharding.stage": stage, "sharding.group_size": size}
                candidate = with_values(base, values)
                if not heeds_wishes or gives_effect(candidate):
                    yield from self._with_fastest_switches(candidate, degrees | offload | values)

    def _with_fastest_switches(self, base: Draft, values: Values) -> list[Layout]:
        """A split stream and overlap only ever save time, so they are left off only where nothing works with them."""
        degrees = base.parallel
        sequences = self._switch("parallel.sequence", degrees.tp > 1)
        overlaps = self._switch("sharding.overlap", degrees.reducing > 1 and degrees.pp == 1)
        for sequence in sequences:
            chosen = {"parallel.sequence": sequence}
            if is_refused(with_values(base, chosen)):
                continue
            for overlap in overlaps:
                chosen["sharding.overlap"] = overlap
                work = self._workload(with_values(base, chosen))
                if found := list(self._batches(work, values | chosen)) if work else []:
                    return found
            break  # a whole stream would need more memory still
        return []

    def _switch(self, name: str, is_of_use: bool) -> list[bool]:
        if name in self.pinned:
            return [self.draft.config[name]]
        return [True, False] if is_of_use else [False]

    def _group_sizes(self, stage: int, tp: int, reducing: int) -> list[int | None]:
        """Tries stage 3 over all ranks, as asked, and within 1, 4, 16 or more nodes."""
        asked = self.base.config.sharding.group_size
        if "sharding.group_size" in self.pinned and asked:
            return [asked]
        if stage < 3:
            return [None]
        in_node = max(1, self.draft.procs_per_node // tp)
        sizes = [in_node * 4**power for power in range(math.ceil(math.log(reducing, 4)))]
        return list(dict.fromkeys([None, asked, *(size for size in sizes if 1 < size < reducing)]))

    def _workload(self, candidate: Draft) -> Workload | None:
        try:
            size = candidate.global_size
            return Workload.of(candidate, BatchSizes(size, 1, size // candidate.parallel.dp))
        except Underivable:
            return None

    def _batches(self, base: Workload, values: Values) -> Iterator[Layout]:
        size, per_rank = base.batch.global_size, base.batch.accumulation
        sizes = self._choices("batch.micro_size", divisors(per_rank))
        sizes = [micro for micro in sizes if self._choices("batch.accumulation", [per_rank // micro])]
        if base.precision.delay_scale and base.config.has_effect("precision.delay_scale"):  # which needs a sum
            sizes = [micro for micro in sizes if micro < per_rank] or sizes
        recomputes = self._choices("train.recompute", [False, "selective", True])
        for micro in sizes:  # each with the least recomputation that lets it fit
            for index, recompute in enumerate(recomputes):
                work = replace(base, batch=BatchSizes(size, micro, per_rank // micro), recompute=recompute)
                memory = device_memory(work)
                if self._fits(work, memory):
                    chosen = values | {"train.recompute": recompute, "batch.micro_size": micro}
                    yield Layout(work, memory, self.hardware.step_time(work), chosen)
                    recomputes = recomputes[index:]
                    break
            else:
                if micro > 1 or per_rank > 2:  # larger ones need more, unless they spare a sum of gradients
                    return

    def _fits(self, work: Workload, memory: Memory) -> bool:
        need, share_of_host = (memory.total, 1.0) if self.at_a_pinch else (memory.safe_room(), COMFORTABLE)
        if self.device_room and need > self.device_room:
            return False
        return not self.host_room or host_memory(work).training <= share_of_host * self.host_room

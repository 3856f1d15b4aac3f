"""Samples on the ranks, from the very model that trains."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from trainyard.plan import Plan
from trainyard.plan.fp8 import ALIGNMENT
from trainyard_plugins.base.batch import Batch, send
from trainyard_plugins.base.blueprint import Blueprint
from trainyard_plugins.base.dtypes import DTYPES
from trainyard_plugins.base.generation import Completion, Decoding, Request
from trainyard_plugins.base.heartbeat import beat
from trainyard_plugins.base.mesh import Mesh
from trainyard_plugins.engines.protocol import Engine
from trainyard_plugins.objectives.next_token import NextToken
from trainyard_plugins.objectives.objective import Prediction
from trainyard_plugins.training.generation.passes import Pass, packed, with_cache, without_cache
from trainyard_plugins.training.generation.wave import Wave

FEW_ROWS = 8  # at once, in a run whose memory was not planned for sampling


class RankSampler:
    def __init__(
        self, plan: Plan, mesh: Mesh, blueprint: Blueprint, engine: Engine, predict: Callable[..., list[Any]]
    ) -> None:
        self.plan, self.mesh, self.blueprint, self.engine, self.predict = plan, mesh, blueprint, engine, predict
        config = plan.config
        self.unit = ALIGNMENT * mesh.context.size * mesh.tensor.size  # of a row that every layout can split
        # The most tokens of a prompt with its completion. That may be more than a sequence has.
        self.widest = max(config.row_tokens, (plan.shape.context if plan.shape else 0) // self.unit * self.unit)
        takes_any_row = mesh.context.size == 1 and not config.parallel.splits_stream and config.precision.fp8 == "none"
        self.has_our_cache = takes_any_row and blueprint.attends_only
        is_whole = mesh.data.size == mesh.world.size and mesh.expert.size == 1
        self.has_own_cache = takes_any_row and is_whole and not blueprint.attends_only and blueprint.for_generation
        self._pads: bool | None = None

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]]:
        keeping = self.engine.keeping_weights() if self.plan.samples_gathered else nullcontext()
        # Each length would be compiled anew.
        eager = torch.compiler.set_stance("force_eager") if self.plan.config.train.compile else nullcontext()
        with keeping, eager:
            waves = self._waves(requests, decoding)
            (self._through_transformers if self.has_own_cache else self._through_passes)([wave for wave, _ in waves])
        found: list[list[Completion]] = [[] for _ in requests]
        for wave, numbers in waves:
            for number, completion in zip(numbers, wave.completions, strict=True):
                found[number].append(completion)
        return found

    def _waves(self, requests: Sequence[Request], decoding: Decoding) -> list[tuple[Wave, list[int]]]:
        """Returns each with the request of each of its rows. Prompts of like length share one."""
        most, pads = self.plan.sampling_rows or FEW_ROWS, self._may_pad(requests)
        parts: list[list[tuple[int, Request]]] = []
        room = 0
        for number, request in sorted(enumerate(requests), key=lambda entry: len(entry[1].prompt)):
            for first in range(0, len(request.seeds), most):
                seeds = request.seeds[first : first + most]
                if len(seeds) > room or not (pads or len(parts[-1][0][1].prompt) == len(request.prompt)):
                    parts.append([])
                    room = most
                parts[-1].append((number, request._replace(seeds=seeds)))
                room -= len(seeds)
        return [
            (Wave([one for _, one in part], decoding), [number for number, one in part for _ in one.seeds])
            for part in parts
        ]

    def _any_goes_on(self, own: bool) -> bool:
        beat("sampling")
        return self.mesh.host_world.any(own)

    def _through_passes(self, waves: Sequence[Wave]) -> None:
        """A rank that is done goes on with empty passes, where the others need its shards or experts."""
        work = ((wave, one) for wave in waves for one in self._passes(wave))
        is_needed = self.plan.config.sharding.stage == 3 or self.mesh.expert.size > 1
        while self._any_goes_on((due := next(work, None)) is not None):
            if due:
                wave, one = due
                wave.add(one.rows, *self.predict([one.batch], partial(_draw, wave, one), NextToken())[0])
            elif is_needed:
                self.predict([packed([[0] * self.unit])], lambda *_: None, NextToken())

    def _passes(self, wave: Wave) -> Iterator[Pass]:
        if self.has_our_cache:
            return with_cache(wave, self.plan.batch.micro_size * self.plan.config.row_tokens, self.mesh.device)
        return without_cache(wave, self.unit, self.widest)

    def _with_model(self, work: Callable[[Any], object]) -> Any:
        assert self.blueprint.for_generation is not None
        results = []
        with self.blueprint.for_generation() as model:
            self.engine.run(lambda: results.append(work(model)))
        return results[0]

    def _may_pad(self, requests: Sequence[Request]) -> bool:
        if self.has_own_cache and self._pads is None:
            from trainyard_plugins.training.generation.own_cache import ignores_padding  # transformers is an extra

            prompt = max(self.mesh.host_world.gather(requests[0].prompt[:FEW_ROWS] if requests else [0]))
            trial = partial(ignores_padding, prompt=prompt, device=self.mesh.device)
            dtype = DTYPES[self.plan.config.precision.dtype]
            self._pads = not self.mesh.host_world.any(not self._with_model(partial(trial, dtype=dtype)))
        return self._pads is not False

    def _through_transformers(self, waves: Sequence[Wave]) -> None:
        from trainyard_plugins.training.generation.own_cache import generate

        own = max((request.max_tokens for wave in waves for request in wave.requests), default=1)
        counts, tokens = zip(*self.mesh.host_world.gather((len(waves), own)), strict=True)
        run = partial(generate, device=self.mesh.device, any_goes_on=self._any_goes_on, most=max(tokens))
        for number in range(max(counts)):
            wave = waves[number] if number < len(waves) else Wave([Request([0], [0], 0)], Decoding((), 0))
            self._with_model(partial(run, wave=wave))


def _draw(wave: Wave, one: Pass, prediction: Prediction, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    places = send(torch.tensor(one.places), batch["input_ids"].device)
    return wave.draw(prediction.logits_at(places), one.rows)

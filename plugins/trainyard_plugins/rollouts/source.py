"""The batch source whose batches are the model's own answers to the step's prompts."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from trainyard.host.hub import tokenizer_name
from trainyard.runs.completions import write_completions
from trainyard.runs.folder import RunFolder
from trainyard.runs.skips import batch_number
from trainyard_plugins.base.batch import Batch
from trainyard_plugins.base.clock import CLOCK
from trainyard_plugins.base.generation import Decoding, Request, Sampler
from trainyard_plugins.base.seeds import derive_seed
from trainyard_plugins.data.notes import WHERE
from trainyard_plugins.data.source import BatchSource, Preparation, SourceContext
from trainyard_plugins.data.tokenizers import load_tokenizer
from trainyard_plugins.rollouts.groups import Group, mean
from trainyard_plugins.rollouts.packing import Piece, own_rows, row_batch

HELD_OUT_COMPLETIONS = 256  # of a rank at a time


class RolloutSource(BatchSource):
    """Each rank samples for its share of the prompts. All then have all completions, and deal them out by length."""

    def __init__(self, context: SourceContext, shares_prompts: bool = True) -> None:
        super().__init__(context)
        config = self.plan.config
        assert self.plan.data is not None
        self.rollout, self.shares_prompts = config.rollout, shares_prompts
        self.tokenizer = load_tokenizer(tokenizer_name(config), config.data.added_tokens)
        self.decoding = Decoding({*self.plan.data.stop_tokens, *self.tokenizer.closing}, self.rollout.temperature)
        self.groups: list[Group] = []
        self.number = -1  # of the last global batch. Several in a row have the same prompts
        self.sampled_tokens = 0
        self.folder: RunFolder | None = None
        self._metrics: dict[str, float] = {}
        self._steps_done = 0
        self.server: Any = None

    def prepare(self, preparation: Preparation) -> bool:
        self.folder = RunFolder(preparation.folder) if preparation.folder else None
        self.shares_prompts &= preparation.shares_prompts
        self.sampler: Sampler = preparation.sampler
        if self.rollout.server:
            from trainyard_plugins.rollouts.server import ServerSampler  # transformers is an extra

            self.sampler = self.server = ServerSampler(self.plan, self.mesh, preparation, self.predict)
        return True

    def state(self) -> dict[str, Any]:
        """Completions that have updates to come cannot be sampled again, as their weights are gone."""
        goes_on = (self.number + 1) % self.rollout.updates
        groups = [group.to_json() for group in self.groups] if goes_on else []
        return {"number": self.number, "tokens": self.sampled_tokens, "groups": groups}

    def restore(self, state: dict[str, Any]) -> None:
        self.number, self.sampled_tokens = state["number"], state["tokens"]
        self.groups = list(map(Group.from_json, state["groups"]))
        self._outdate_server()

    def _outdate_server(self) -> None:
        if self.server:
            self.server.is_current = False

    def prefetch(self, steps_done: int) -> None:
        """Nothing can be sampled before the update."""

    def batches(self, steps_done: int) -> list[Batch]:
        number, updates = batch_number(steps_done, self.skipped), self.rollout.updates
        self._metrics, self._steps_done = self._times(), steps_done
        with CLOCK.part(None):
            if not self.groups or number // updates != self.number // updates:
                seed = derive_seed(self.plan.config.train.seed, "completions", number // updates)
                indices = self.order.batch(number)
                seeds = [derive_seed(seed, place) for place in range(len(indices))]
                self.groups = self._sampled(self.samples, indices, seeds, self.rollout.samples)
                self.sampled_tokens += sum(len(tokens) for group in self.groups for tokens in group.completions)
                try:
                    self.score(self.groups, self.samples)
                finally:  # those on which a reward has failed are worth seeing
                    self._record(steps_done + 1)
        self.number = number
        self._outdate_server()
        self._metrics |= self.describe(self.groups) | {"tokens": self.sampled_tokens}
        return self.training_batches(self.groups)

    def held_out_rounds(self, samples: Any) -> Iterator[tuple[list[Batch], bool]]:
        """The seeds are the same at each evaluation and in every run, so that differences are the model's."""
        each, groups = self.rollout.eval_samples, list[Group]()
        size = max(1, HELD_OUT_COMPLETIONS // each) * self.mesh.batch.size
        for first in range(0, len(samples), size):
            indices = range(first, min(first + size, len(samples)))
            some = self._sampled(samples, indices, [derive_seed("held out", index) for index in indices], each)
            self.score(some, samples)
            groups += some
            if batches := self.held_out_batches(some):
                yield batches, True
        self._metrics = self.describe_held_out(groups)

    def metrics(self) -> dict[str, float]:
        return {name: value for name, value in self._metrics.items() if not math.isnan(value)}

    def close(self) -> None:
        if self.server:
            self.server.close()

    def score(self, groups: Sequence[Group], samples: Any) -> None:
        """Gives them their rewards, if the task has any."""

    def training_batches(self, groups: Sequence[Group]) -> list[Batch]:
        return [row_batch(row, self.log_probs_of, ["sampler"]) for row in self.rows(groups)]

    def held_out_batches(self, groups: Sequence[Group]) -> list[Batch]:
        return self.training_batches(groups)

    def describe(self, groups: Sequence[Group]) -> dict[str, float]:
        completions = [tokens for group in groups for tokens in group.completions]
        log_probs = [value for group in groups for one in group.log_probs["sampler"] for value in one]
        return {
            "completion_tokens": mean([len(tokens) for tokens in completions]),
            "longest_completion": max(map(len, completions)),
            "cut_off": mean([tokens[-1] not in self.decoding.stops for tokens in completions]),
            "entropy": -mean([value for value in log_probs if not math.isnan(value)]),
        }

    def describe_held_out(self, groups: Sequence[Group]) -> dict[str, float]:
        return self.describe(groups)

    def rows(self, groups: Sequence[Group]) -> list[list[Piece]]:
        most_tokens = self.plan.batch.micro_size * self.plan.config.row_tokens
        return own_rows(groups, most_tokens, self.shares_prompts, self.mesh.batch)

    @staticmethod
    def log_probs_of(group: Group, member: int) -> dict[str, Any]:
        return {name: each[member] for name, each in group.log_probs.items()}

    def own_share(self, items: Sequence[Any]) -> Sequence[Any]:
        return items[self.mesh.batch.rank :: self.mesh.batch.size]

    def from_all_ranks(self, own: list[Any]) -> list[Any]:
        """Undoes `own_share`."""
        shares = self.mesh.host_world.gather(own)
        return [shares[place % len(shares)][place // len(shares)] for place in range(sum(map(len, shares)))]

    def _times(self) -> dict[str, float]:
        return {"sampling_seconds": 0.0}

    def _sampled(self, samples: Any, indices: Sequence[int], seeds: Sequence[int], each: int) -> list[Group]:
        started, prompts = time.perf_counter(), list(map(samples.tokens, indices))
        requests = [
            Request(prompt, list(range(seed, seed + each)), self.rollout.max_tokens)
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        own = self.sampler.sample(self.own_share(requests), self.decoding)
        found = self.from_all_ranks([tuple(map(list, zip(*completions, strict=True))) for completions in own])
        self._metrics["sampling_seconds"] = time.perf_counter() - started
        return [
            Group(index, prompt, completions, {"sampler": log_probs})
            for index, prompt, (completions, log_probs) in zip(indices, prompts, found, strict=True)
        ]

    def _record(self, step: int) -> None:
        if self.folder and self.mesh.world.rank == 0:
            write_completions(self.folder, step, list(map(self._shown, self.groups)))

    def _shown(self, group: Group) -> dict[str, Any]:
        samples: Any = self.samples
        completions = [
            {
                "text": self.tokenizer.decode(tokens),
                "tokens": len(tokens),
                "cut_off": tokens[-1] not in self.decoding.stops,
                "scores": {"reward": group.rewards[member], **group.scores[member]} if group.scores else {},
            }
            for member, tokens in enumerate(group.completions)
        ]
        shown = {"sample": group.sample, "place": samples.note(group.sample)[WHERE]}
        return shown | {"prompt": self.tokenizer.decode(group.prompt), "completions": completions}

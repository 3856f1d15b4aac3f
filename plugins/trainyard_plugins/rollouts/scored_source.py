"""Rollouts with rewards, as batches for a policy gradient."""

import time
from collections.abc import Sequence
from statistics import stdev
from typing import Any

import torch

from trainyard_plugins.base.batch import IGNORED, Batch
from trainyard_plugins.data.source import Preparation
from trainyard_plugins.objectives.objective import Prediction
from trainyard_plugins.rollouts.groups import Group, mean
from trainyard_plugins.rollouts.packing import row_batch
from trainyard_plugins.rollouts.rewards.processes import Rewards
from trainyard_plugins.rollouts.rewards.trial import question_of, try_on_a_record
from trainyard_plugins.rollouts.source import RolloutSource
from trainyard_plugins.rollouts.waiting import together


class ScoredSource(RolloutSource):
    """`weights` turns a sum over tokens, divided by the step's `completions`, into the loss's own mean."""

    rewards: Rewards | None = None

    def prepare(self, preparation: Preparation) -> bool:
        self.task, tokenizer, samples = self.plan.config.task, self.tokenizer, self.samples
        assert self.plan.data is not None
        self.columns = self.plan.data.columns
        special = {*tokenizer.special_tokens}.difference(self.plan.config.data.added_tokens)
        self.unshown = {*self.decoding.stops, *(tokenizer.added_tokens.get(text) for text in special)}
        self.rewards = rewards = Rewards(self.task, str(self.mesh.device))
        first: Any = samples if len(samples) else samples.held_out
        together(lambda: try_on_a_record(rewards, first.note(0), self.columns), "loading rewards", self.mesh.host_world)
        if self.task.beta and preparation.batches:
            with preparation.starting_weights():
                self.as_reference = preparation.weights.keep()
        return super().prepare(preparation)

    def close(self) -> None:
        if self.rewards:
            self.rewards.close()
        super().close()

    def _times(self) -> dict[str, float]:
        return super()._times() | {"scoring_seconds": 0.0}

    def score(self, groups: Sequence[Group], samples: Any) -> None:
        started, rewards, questions = time.perf_counter(), self.rewards, []
        assert rewards is not None
        progress = {"global_step": self._steps_done, "max_steps": self.plan.steps}
        for group in self.own_share(groups):
            shown = ([token for token in tokens if token not in self.unshown] for tokens in group.completions)
            texts = list(map(self.tokenizer.decode, shown))
            questions.append(question_of(samples.note(group.sample), self.columns, texts, group.completions, progress))
        own = together(lambda: rewards.score(questions), "waiting for rewards", self.mesh.host_world)
        names = self.task.reward_names
        weights = dict(zip(names, self.task.reward_weights or [1.0] * len(names), strict=True))
        for group, scores in zip(groups, self.from_all_ranks(own), strict=True):
            terms = [[weights[name] * one[name] for name in names if one[name] is not None] for one in scores]
            group.scores, group.rewards = scores, [sum(some) if some else None for some in terms]
        self._metrics["scoring_seconds"] = time.perf_counter() - started

    def describe(self, groups: Sequence[Group]) -> dict[str, float]:
        deviations = [stdev(group.scored) for group in groups if len(group.scored) > 1]
        of_groups = {"reward_deviation": mean(deviations), "no_signal": mean([not one.has_signal for one in groups])}
        return self._rewards_of(groups) | of_groups | super().describe(groups)

    def describe_held_out(self, groups: Sequence[Group]) -> dict[str, float]:
        """The best checkpoint and train.patience go by the held-out loss, which here is the reward negated."""
        found = self._rewards_of(groups) | super().describe(groups)
        return {"loss": 0.0 - found["reward"]} | found

    def _rewards_of(self, groups: Sequence[Group]) -> dict[str, float]:
        scores = [one for group in groups for one in group.scores]
        logged = (name for one in scores for name in one if name.startswith("logged_"))
        found = {"reward": mean([reward for group in groups for reward in group.scored])}
        for name in dict.fromkeys((*self.task.reward_names, *logged)):
            found[name] = mean([one[name] for one in scores if one.get(name) is not None])
        return found | {"unscored": mean([reward is None for group in groups for reward in group.rewards])}

    def held_out_batches(self, groups: Sequence[Group]) -> list[Batch]:
        return []

    def training_batches(self, groups: Sequence[Group]) -> list[Batch]:
        """A group with equal rewards has no gradient, and only counts. One stays, to be compared with the sampler."""
        trained = [group for group in groups if group.has_signal or self.task.beta] or groups[:1]
        if self.rollout.updates > 1 and "old" not in trained[0].log_probs:
            self._add_log_probs("old", trained)
        if self.task.beta and "reference" not in trained[0].log_probs:
            with self.as_reference():
                self._add_log_probs("reference", trained)
        lengths = [len(tokens) for group in groups for tokens in group.completions]
        over = {"dr_grpo": self.rollout.max_tokens, "dapo": mean([*lengths]), "cispo": mean([*lengths])}
        advantages = {id(group): group.advantages(self.task.scale_rewards) for group in trained}

        def values(group: Group, member: int) -> dict[str, Any]:
            weight = 1 / over.get(self.task.loss, len(group.completions[member]))
            return self.log_probs_of(group, member) | {"advantages": advantages[id(group)][member], "weights": weight}

        names = ["advantages", "weights", *trained[0].log_probs]
        batches = [row_batch(row, values, names) | {"completions": torch.tensor([0])} for row in self.rows(trained)]
        batches[0]["completions"] += len(lengths) * (self.mesh.batch.rank == 0)
        return batches

    def _add_log_probs(self, name: str, groups: Sequence[Group]) -> None:
        def read(prediction: Prediction, batch: Batch) -> torch.Tensor:
            return prediction.tempered(self.rollout.temperature).label_log_probs(batch)

        rows, numbers = self.rows(groups), {id(group): number for number, group in enumerate(groups)}
        own: dict[tuple[int, int], list[float]] = {}
        batches = [row_batch(row, self.log_probs_of, []) for row in rows]
        for row, batch, found in zip(rows, batches, self.predict(batches, read), strict=True):
            places = [(numbers[id(piece.group)], member) for piece in row for member in piece.members]
            parts = found[batch["labels"] != IGNORED].split([len(groups[at].completions[one]) for at, one in places])
            own |= {place: part.tolist() for place, part in zip(places, parts, strict=False)}
        known = {place: values for some in self.mesh.host_world.gather(own) for place, values in some.items()}
        for number, group in enumerate(groups):
            group.log_probs[name] = [known[number, member] for member in range(len(group.completions))]

"""The objective behind task=grpo."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from trainyard.config.sections.training import PolicyLoss, Requirements
from trainyard_plugins.base.batch import IGNORED, Batch
from trainyard_plugins.data.source import BatchSource, SourceContext
from trainyard_plugins.objectives.objective import Loss, Objective, Prediction
from trainyard_plugins.rollouts.gap import checked_gap, correction, differences
from trainyard_plugins.rollouts.scored_source import ScoredSource


@dataclass
class GroupRelative(Objective):
    """GRPO and its variants. They differ in a token's term, and in its weight, which the source gives."""

    loss: PolicyLoss
    beta: float
    epsilon: float
    epsilon_high: float | None
    ratio_cap: float

    count_name = "completions"
    sum_names = ("tokens", "sampler_gap", "clipped", "kl")

    def __post_init__(self) -> None:
        self.requires = Requirements(reference=self.beta > 0)

    def batch_source(self, context: SourceContext) -> BatchSource:
        self.plan = context.plan
        return ScoredSource(context)

    def count(self, batch: Batch) -> int:
        return int(batch["completions"].sum())

    def needed_tokens(self, batch: Batch) -> Tensor:
        return batch["labels"] != IGNORED

    def counted_tokens(self, batch: Batch) -> int:
        return int(self.needed_tokens(batch).sum())

    def loss_sum(self, prediction: Prediction, batch: Batch, loss_weight: float) -> Loss:
        """Every log-probability is 0 at a token that does not count."""
        log_probs = prediction.tempered(self.plan.config.rollout.temperature).label_log_probs(batch)
        counts, old = self.needed_tokens(batch), batch.get("old", log_probs.detach())
        gaps = differences(old, batch["sampler"])
        terms, is_clipped = self._terms(log_probs, log_probs - old, batch)
        terms, kl = terms * correction(gaps), torch.zeros_like(old)
        if self.beta:  # the ratio makes the gradient that of the KL itself
            towards = batch["reference"] - log_probs
            kl = (towards.exp() - towards - 1) * (log_probs - old).exp()
        sums = {"tokens": counts, "sampler_gap": gaps.abs(), "clipped": is_clipped & counts, "kl": kl}
        return Loss(((terms + self.beta * kl) * batch["weights"]).sum(), sums)

    def _terms(self, log_probs: Tensor, log_ratios: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        advantages = batch["advantages"]
        if self.loss == "gspo":  # whose weights are 1 over each answer's length
            answers = batch["answers"]
            means = torch.zeros_like(log_ratios).scatter_add(1, answers, log_ratios * batch["weights"])
            log_ratios = means.gather(1, answers)
        ratios = log_ratios.exp()
        if self.loss == "cispo":
            return -ratios.detach().clamp(max=self.ratio_cap) * advantages * log_probs, ratios > self.ratio_cap
        plain = ratios * advantages
        clipped = ratios.clamp(1 - self.epsilon, 1 + (self.epsilon_high or self.epsilon)) * advantages
        return -plain.minimum(clipped), clipped < plain

    def summarize(self, sums: Mapping[str, float], count: float) -> dict[str, float]:
        if not (tokens := sums["tokens"]):  # an evaluation only samples
            return {}
        found = {
            "sampler_gap": checked_gap(self.plan, sums["sampler_gap"], tokens),
            "clipped": sums["clipped"] / tokens,
        }
        return found | ({"kl": sums["kl"] / tokens} if self.beta else {})

"""The objective behind task=distill."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from trainyard.config.sections.training import Divergence
from trainyard_plugins.base.batch import IGNORED, Batch
from trainyard_plugins.data.source import BatchSource, SourceContext
from trainyard_plugins.objectives.objective import Loss, Objective, Prediction
from trainyard_plugins.rollouts.gap import checked_gap, differences
from trainyard_plugins.rollouts.source import RolloutSource


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


@dataclass
class Distillation(Objective):
    """The divergence between the two models' next tokens, at each token that counts."""

    loss: Divergence
    beta: float
    temperature: float
    sft_weight: float

    sum_names = ("cross_entropy", "agreement", "sampler_gap")

    def batch_source(self, context: SourceContext) -> BatchSource:
        from trainyard_plugins.distillation.teacher import Teacher  # an export needs none

        self.plan, self.teacher = context.plan, Teacher(context.plan, context.mesh)
        if self.plan.config.data.has_prompts:
            return RolloutSource(context, self.teacher.attends_only)
        return BatchSource(context)

    def count(self, batch: Batch) -> int:
        return int(self.needed_tokens(batch).sum())

    def needed_tokens(self, batch: Batch) -> Tensor:
        return batch["labels"] != IGNORED

    def loss_sum(self, prediction: Prediction, batch: Batch, loss_weight: float) -> Loss:
        taught, config = self.teacher.predict(batch), self.plan.config
        sums: dict[str, Tensor | float] = dict.fromkeys(self.sum_names, 0.0)
        sft_weight = self.sft_weight * config.has_effect("task.sft_weight")

        def token_losses(logits: Tensor, places: Tensor) -> Tensor:
            teachers, labels = taught.logits_at(places).float(), batch["labels"].flatten()[places, None]
            with torch.set_grad_enabled(bool(sft_weight)):
                cross_entropy = logits.logsumexp(1) - logits.gather(1, labels)[:, 0]
            with torch.no_grad():
                sums["cross_entropy"] += cross_entropy.sum()
                sums["agreement"] += (logits.argmax(1) == teachers.argmax(1)).sum()
                if "sampler" in batch:
                    drawn = (logits / config.rollout.temperature).log_softmax(1).gather(1, labels)[:, 0]
                    sums["sampler_gap"] += differences(drawn, batch["sampler"].flatten()[places]).abs().sum()
            return self._divergence(logits, teachers) + sft_weight * cross_entropy

        return Loss(prediction.token_loss_sum(batch, loss_weight, token_losses), sums)

    def _divergence(self, students: Tensor, teachers: Tensor) -> Tensor:
        """What one vocabulary has beyond the other is padding, or tokens that the student does not know."""
        shared = min(students.shape[1], teachers.shape[1])
        student, teacher = ((logits[:, :shared] / self.temperature).log_softmax(1) for logits in (students, teachers))
        if self.loss != "jsd":
            return _kl(teacher, student) if self.loss == "forward_kl" else _kl(student, teacher)
        mixture = torch.logaddexp(teacher + math.log(self.beta), student + math.log1p(-self.beta))
        return self.beta * _kl(teacher, mixture) + (1 - self.beta) * _kl(student, mixture)

    def summarize(self, sums: Mapping[str, float], count: float) -> dict[str, float]:
        found = super().summarize(sums, count)
        del found["sampler_gap"]
        if self.plan.config.data.has_prompts:
            found["sampler_gap"] = checked_gap(self.plan, sums["sampler_gap"], count)
        return found

"""GRPO and distillation again, an answer at a time from whole logits, as their papers state them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainyard.config.schema import Config
from trainyard.host.hub import pretrained_arguments
from trainyard_plugins.base.batch import IGNORED, Batch


def plain_batches(groups: Sequence[Any]) -> list[Batch]:
    """Each completion of the run's last step gets a batch, with its prompt in full and its group's rewards."""
    batches = []
    for number, group in enumerate(groups):
        for member, completion in enumerate(group.completions):
            tokens = torch.tensor([group.prompt + completion])
            labels = torch.tensor([[IGNORED] * (len(group.prompt) - 1) + completion])
            batch = {"input_ids": tokens[:, :-1], "labels": labels, "position_ids": torch.arange(labels.shape[1])[None]}
            batch["rewards"] = torch.tensor([group.rewards], dtype=torch.float64)
            batches.append(batch | {"place": torch.tensor([[number, member]])})
    return batches


class PlainPolicy:
    def __init__(self, config: Config) -> None:
        self.task, self.rollout = config.task, config.rollout
        self.is_reference_pass = False
        self.reference: dict[tuple[int, ...], Tensor] = {}
        self.old: dict[tuple[int, ...], Tensor] = {}
        self.magnitude = 0.0  # of the terms so far. Their sum is near 0, whatever the model

    def count(self, batch: Batch) -> int:
        if self.task.loss in ("dapo", "cispo"):
            return int((batch["labels"] >= 0).sum())
        return self.rollout.max_tokens if self.task.loss == "dr_grpo" else 1

    def begin_step(self, number: int) -> None:
        self.magnitude = 0.0
        if number % self.rollout.updates == 0:
            self.old = {}

    def sum(self, output: Tensor, batch: Batch) -> Tensor:
        task, counted, key = self.task, batch["labels"] >= 0, tuple(batch["place"][0].tolist())
        every = (output[counted].double() / self.rollout.temperature).log_softmax(-1)
        log_probs = every.gather(1, batch["labels"][counted][:, None])[:, 0]
        if self.is_reference_pass:
            self.reference[key] = log_probs
            return log_probs.sum()
        rewards = batch["rewards"][0]
        advantage = (rewards[key[1]] - rewards.mean()) / (rewards.std() + 1e-4 if task.scale_rewards else 1)
        change = log_probs - self.old.setdefault(key, log_probs.detach())
        ratio = (change.mean().expand_as(change) if task.loss == "gspo" else change).exp()
        if task.loss == "cispo":
            terms = -ratio.clamp(max=task.ratio_cap).detach() * advantage * log_probs
        else:
            bounded = ratio.clamp(1 - task.epsilon, 1 + (task.epsilon_high or task.epsilon))
            terms = -torch.min(ratio * advantage, bounded * advantage)
        if task.beta:
            odds = (self.reference[key] - log_probs).exp()
            terms = terms + task.beta * change.exp() * (odds - odds.log() - 1)
        total = terms.mean() if task.loss in ("grpo", "gspo") else terms.sum()
        self.magnitude += abs(total.item())
        return total


class PlainDistillation:
    def __init__(self, config: Config) -> None:
        from transformers import AutoModelForCausalLM

        self.task, self.sft_weight = config.task, config.task.sft_weight * config.has_effect("task.sft_weight")
        named = pretrained_arguments(config.task.teacher or "")
        self.teacher = AutoModelForCausalLM.from_pretrained(**named, dtype=torch.float32, attn_implementation="eager")

    def count(self, batch: Batch) -> int:
        return int((batch["labels"] >= 0).sum())

    def sum(self, output: Tensor, batch: Batch) -> Tensor:
        task, counted = self.task, batch["labels"].flatten() >= 0
        starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()[1:].tolist()
        tokens = batch["input_ids"].flatten().clamp(max=self.teacher.get_input_embeddings().num_embeddings - 1)
        with torch.no_grad():
            taught = torch.cat(
                [self.teacher(one[None], use_cache=False).logits[0] for one in tokens.tensor_split(starts)]
            )
        own, vocab = output.flatten(0, 1)[counted], min(output.shape[-1], taught.shape[-1])
        s, t = ((logits[:, :vocab].double() / task.temperature).softmax(-1) for logits in (own, taught[counted]))

        def kl(p: Tensor, q: Tensor) -> Tensor:
            return (p * (p / q).log()).sum()

        m = task.beta * t + (1 - task.beta) * s
        total = task.beta * kl(t, m) + (1 - task.beta) * kl(s, m)
        if task.loss != "jsd":
            total = kl(t, s) if task.loss == "forward_kl" else kl(s, t)
        labels = batch["labels"].flatten()[counted]
        return total + self.sft_weight * torch.nn.functional.cross_entropy(own, labels, reduction="sum")

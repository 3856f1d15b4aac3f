"""The objectives behind task=reward and task=dpo."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from trainyard.config.sections.training import WITHOUT_REFERENCE, Requirements
from trainyard_plugins.base.batch import Batch
from trainyard_plugins.objectives.objective import Loss, Prediction
from trainyard_plugins.objectives.pairs import PairObjective

REWARD_SUMS = ("reward_chosen", "reward_rejected", "reward_margin", "accuracy")


def _margins(rewards: Tensor) -> Tensor:
    return rewards[:, 0] - rewards[:, 1]


def _with_rewards(losses: Tensor, rewards: Tensor) -> Loss:
    chosen, rejected = rewards.detach().double().unbind(1)
    return Loss(
        losses.sum(), dict(zip(REWARD_SUMS, (chosen, rejected, chosen - rejected, chosen > rejected), strict=True))
    )


@dataclass
class Reward(PairObjective):
    """The Bradley-Terry loss."""

    center_weight: float = 0.0

    requires = Requirements(head="score", pairs=True)
    sum_names = REWARD_SUMS

    def loss_sum(self, prediction: Prediction, batch: Batch, loss_weight: float) -> Loss:
        rewards = self.scores(prediction, batch)
        return _with_rewards(F.softplus(-_margins(rewards)) + self.center_weight * rewards.sum(1).square(), rewards)


@dataclass
class DirectPreference(PairObjective):
    """DPO and its variants."""

    loss: Literal["sigmoid", "hinge", "ipo", "robust", "apo_zero", "simpo", "orpo"]
    beta: float
    label_smoothing: float
    gamma: float
    sft_weight: float

    sum_names = REWARD_SUMS

    def __post_init__(self) -> None:
        self.requires = Requirements(pairs=True, reference=self.loss not in WITHOUT_REFERENCE)

    def loss_sum(self, prediction: Prediction, batch: Batch, loss_weight: float) -> Loss:
        log_probs, lengths = self.log_probs(prediction, batch), self.lengths(batch)
        means = log_probs / lengths
        rewards = self.beta * (log_probs - self.reference_log_probs(batch) if self.requires.reference else means)
        return _with_rewards(self._losses(rewards, means, lengths) - self.sft_weight * means[:, 0], rewards)

    def _losses(self, rewards: Tensor, means: Tensor, lengths: Tensor) -> Tensor:
        margins, doubt = _margins(rewards), self.label_smoothing
        match self.loss:
            case "sigmoid" | "simpo":
                margins = margins - (self.gamma if self.loss == "simpo" else 0.0)
                return (1 - doubt) * F.softplus(-margins) + doubt * F.softplus(margins)
            case "robust":
                return ((1 - doubt) * F.softplus(-margins) - doubt * F.softplus(margins)) / (1 - 2 * doubt)
            case "hinge":
                return F.relu(1 - margins)
            case "ipo":
                return ((_margins(rewards / lengths) - 0.5) / self.beta).square()
            case "apo_zero":
                return torch.sigmoid(-rewards[:, 0]) + torch.sigmoid(rewards[:, 1])
            case "orpo":
                # An answer that the model is sure of would have infinite odds.
                odds = means - torch.log(-torch.expm1(means.clamp(max=-1e-7)))
                return self.beta * F.softplus(-_margins(odds)) - means[:, 0]

"""After DPO-Positive, from Pal and others, "Smaug: Fixing Failure Modes of Preference Optimisation" (2024)."""

import torch.nn.functional as F
from torch import Tensor

from trainyard_plugins.objectives.objective import Loss, Prediction, Requirements
from trainyard_plugins.objectives.pairs import PairObjective


class PositivePreference(PairObjective):
    """DPO can win a pair by making both answers less likely. This loss also holds the chosen one up."""

    requires = Requirements(pairs=True, reference=True)
    sum_names = ("accuracy", "chosen_fell")

    def __init__(self, beta: float = 0.3, penalty: float = 5.0) -> None:
        self.beta, self.penalty = beta, penalty

    def loss_sum(self, prediction: Prediction, batch: dict[str, Tensor], loss_weight: float) -> Loss:
        chosen, rejected = (self.log_probs(prediction, batch) - self.reference_log_probs(batch)).unbind(1)
        # The paper does not square it. Every run starts at 0, where rounding would then decide the gradient.
        fall = F.relu(-chosen).square()
        losses = -F.logsigmoid(self.beta * (chosen - rejected - self.penalty * fall))
        return Loss(losses.sum(), {"accuracy": chosen > rejected, "chosen_fell": chosen < 0})

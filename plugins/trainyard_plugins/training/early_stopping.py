"""Whether the held-out loss has stopped falling."""

import math
from dataclasses import dataclass


@dataclass
class EarlyStopping:
    """It is saved with each checkpoint, so that a resumed run ends where the unbroken one would."""

    best_loss: float | None = None
    evaluations: int = 0  # since the best

    def add(self, loss: float) -> None:
        if loss < (math.inf if self.best_loss is None else self.best_loss):
            self.best_loss, self.evaluations = loss, 0
        else:
            self.evaluations += 1

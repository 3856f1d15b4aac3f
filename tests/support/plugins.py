"""Tasks, a dataset and a callback, as a user would write them."""

import torch
import torch.nn.functional as F

from trainyard_plugins.base.callback import Callback
from trainyard_plugins.data.source import BatchSource
from trainyard_plugins.objectives.objective import Loss, Objective, Requirements
from trainyard_plugins.objectives.pairs import PairObjective


class Smoothed:
    """A task, which gets the whole logits."""

    def __init__(self, smoothing=0.3):
        self.smoothing = smoothing

    def count(self, batch):
        return int((batch["labels"] >= 0).sum())

    def inputs(self, batch):
        return batch["input_ids"]

    def loss_sum(self, output, batch):
        logits, labels = output.flatten(0, 1).float(), batch["labels"].flatten()
        return F.cross_entropy(logits, labels, reduction="sum", label_smoothing=self.smoothing)


class Focal(Objective):
    """An objective over log-probabilities, for which the whole logits never exist."""

    def count(self, batch):
        return int((batch["labels"] >= 0).sum())

    def loss_sum(self, prediction, batch, loss_weight):
        log_probs = prediction.log_probs(batch["labels"])
        return -((1 - log_probs.exp()) ** 2 * log_probs).sum()

    def metrics(self, mean_loss):
        return {"doubled": 2 * mean_loss}


class LastToken:
    """A task with a term for each row, over fields of its own."""

    def count(self, batch):
        return len(batch["answer"])

    def inputs(self, batch):
        return batch["question"]

    def loss_sum(self, output, batch):
        return F.cross_entropy(output[:, -1].float(), batch["answer"], reduction="sum")


def sums():
    return [{"question": torch.tensor([a, b, 61]), "answer": a + b} for a in range(8) for b in range(8)]


class Counting(Callback):
    def start(self, run):
        self.run = run

    def after_step(self, record):
        record["steps_of_this_launch"] = record["step"] - self.run.steps_done

    def finish(self):
        (self.run.folder / f"finished-{self.run.rank}").touch()


class OwnDpo(PairObjective):
    requires = Requirements(pairs=True, reference=True)
    sum_names = ("wins",)

    def loss_sum(self, prediction, batch, loss_weight):
        chosen, rejected = (self.log_probs(prediction, batch) - self.reference_log_probs(batch)).unbind(1)
        return Loss(-F.logsigmoid(0.1 * (chosen - rejected)).sum(), {"wins": chosen - rejected > 1e-3})


class PlaceInDocument(Objective):
    """Each token's score should say how far into its document it stands."""

    requires = Requirements(head="score")

    def count(self, batch):
        return int((batch["labels"] >= 0).sum())

    def loss_sum(self, prediction, batch, loss_weight):
        errors = prediction.output()[..., 0].float() - batch["position_ids"] / 8
        return (errors.square() * (batch["labels"] >= 0)).sum()


class _OwnLogProbs(BatchSource):
    """Adds what the current weights say, and a weight that falls with each step."""

    steps = 0

    def batches(self, steps_done):
        self.steps += 1
        return super().batches(steps_done)

    def fields(self, batch, samples, indices):
        (before,) = self.predict([batch], lambda prediction, batch: prediction.log_probs(batch["labels"]))
        return {"before": before, "weight": torch.full_like(before, 1 / self.steps)}

    def state(self):
        return {"steps": self.steps}

    def restore(self, state):
        self.steps = state["steps"]


class OnPolicy(Objective):
    sum_names = ("gap", "weight")

    def count(self, batch):
        return int((batch["labels"] >= 0).sum())

    def batch_source(self, context):
        return _OwnLogProbs(context)

    def loss_sum(self, prediction, batch, loss_weight):
        log_probs, weights = prediction.log_probs(batch["labels"]), batch["weight"] * (batch["labels"] >= 0)
        return Loss(-(weights * log_probs).sum(), {"gap": (log_probs - batch["before"]).abs(), "weight": weights})


class Misnamed(Focal):
    def __init__(self, declared, returned):
        self.sum_names, self.returned = declared, returned

    def loss_sum(self, prediction, batch, loss_weight):
        return Loss(super().loss_sum(prediction, batch, loss_weight), dict.fromkeys(self.returned, 1))

"""The preference losses again, a pair at a time from whole logits, as their papers state them."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from trainyard.config.sections.training import TaskConfig
from trainyard_plugins.base.batch import Batch


def _documents(batch: Batch) -> Iterator[tuple[int, Tensor]]:
    """Yields the row of each, and the places of its tokens."""
    for row, sides in enumerate(batch["sides"]):
        for side in range(int(sides.max()) + 1):
            yield row, (sides == side).nonzero().flatten()


class PlainPairs:
    def __init__(self, task: TaskConfig) -> None:
        self.task = task
        self.is_reference_pass = False
        self.reference: dict[tuple[int, ...], Tensor] = {}  # by the document's tokens and labels

    def sum(self, output: Tensor, batch: Batch) -> Tensor:
        sides = [self._side(output[row, places], batch, row, places) for row, places in _documents(batch)]
        loss = self._reward_loss if self.task.has_score_head else self._dpo_loss
        return torch.stack([loss(*pair) for pair in zip(sides[::2], sides[1::2], strict=True)]).sum()

    def _side(self, output: Tensor, batch: Batch, row: int, places: Tensor) -> Tensor:
        """Returns its score or, for DPO, its log-probability, the reference's, and its number of counted tokens."""
        if self.task.has_score_head:
            return output[batch["scored"][row, places]].squeeze()
        labels = batch["labels"][row, places]
        counted = labels >= 0
        log_prob = output[counted].double().log_softmax(-1).gather(1, labels[counted, None]).sum()
        key = (*batch["input_ids"][row, places].tolist(), *labels.tolist())
        if self.is_reference_pass:
            self.reference[key] = log_prob.detach()
        reference = self.reference[key] if self.task.requires.reference else log_prob.new_zeros(())
        return torch.stack([log_prob, reference, counted.sum().double()])

    def _reward_loss(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return -logsigmoid(chosen - rejected) + self.task.center_weight * (chosen + rejected) ** 2

    def _dpo_loss(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        task, beta, doubt = self.task, self.task.beta, self.task.label_smoothing
        win, lose = (side[0] - side[1] for side in (chosen, rejected))
        mean_win, mean_lose = win / chosen[2], lose / rejected[2]
        gap = beta * (mean_win - mean_lose) - task.gamma if task.loss == "simpo" else beta * (win - lose)
        if task.loss == "hinge":
            loss = (1 - gap).clamp(min=0)
        elif task.loss == "ipo":
            loss = (mean_win - mean_lose - 1 / (2 * beta)) ** 2
        elif task.loss == "robust":
            loss = (doubt * logsigmoid(-gap) - (1 - doubt) * logsigmoid(gap)) / (1 - 2 * doubt)
        elif task.loss == "apo_zero":
            loss = 1 - (beta * win).sigmoid() + (beta * lose).sigmoid()
        elif task.loss == "orpo":
            loss = -mean_win - beta * logsigmoid(mean_win.exp().logit() - mean_lose.exp().logit())
        else:
            loss = -(1 - doubt) * logsigmoid(gap) - doubt * logsigmoid(-gap)
        return loss - task.sft_weight * chosen[0] / chosen[2]

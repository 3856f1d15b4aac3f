"""From a chunk of logits to each token's loss, and to the gradient in their place."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from trainyard_plugins.base.clock import communicating
from trainyard_plugins.base.collectives import sum_parts
from trainyard_plugins.base.formulas import Formula
from trainyard_plugins.base.mesh import Axis


@dataclass(frozen=True)
class Vocabulary:
    """`weight` holds the rows from `first` on, and the other ranks of `axis` hold the rest."""

    size: int
    first: int = 0
    axis: Axis = Axis()
    softcap: float | None = None

    def whole(self, logits: Tensor) -> Tensor:
        """From this rank's product to the model's logits."""
        if self.axis.size > 1:
            logits = sum_parts(F.pad(logits, (self.first, self.size - self.first - logits.shape[-1])), self.axis)
        return (logits / self.softcap).tanh() * self.softcap if self.softcap else logits


def chunk_loss(logits: Tensor, targets: Tensor, scale: float | Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """Returns each token's loss in fp32, and its gradient times `scale`, which may be a column. It uses up `logits`."""
    is_mine = ((targets >= 0) & (targets < logits.shape[1])).unsqueeze(1).float()
    column = targets.clamp(0, logits.shape[1] - 1).unsqueeze(1)
    if not SLOPE.is_compiled:
        loss, slope = _in_place(logits.float(), column, is_mine, scale, vocabulary)
        return loss, slope.to(logits.dtype)
    own_largest, own_mass = STATISTICS(logits, vocabulary.softcap)
    largest = _largest_of_ranks(own_largest.clone(), vocabulary.axis)
    picked = (_capped(logits.gather(1, column), vocabulary.softcap) - largest) * is_mine
    picked, mass = vocabulary.axis.sum_(torch.stack([picked, own_mass * (own_largest - largest).exp()]))
    scales = torch.ones_like(mass) * scale
    return mass.log() - picked, SLOPE(logits, targets, largest, 1 / mass, scales, vocabulary.softcap)


def _largest_of_ranks(largest: Tensor, axis: Axis) -> Tensor:
    if axis.size > 1:
        with communicating():
            dist.all_reduce(largest, dist.ReduceOp.MAX, axis.group)
    return largest


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    return (logits.float() / cap).tanh() * cap if cap else logits.float()


def _statistics(logits: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
    scores = _capped(logits, cap)
    largest = scores.amax(1, keepdim=True)
    return largest, (scores - largest).exp().sum(1, keepdim=True)


def _slope(logits: Tensor, targets: Tensor, largest: Tensor, share: Tensor, scale: Tensor, cap: float | None) -> Tensor:
    scores = _capped(logits, cap)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    slope = ((scores - largest).exp() * share - is_target.float()) * scale
    return logits.copy_(slope * (1 - (scores / cap).square()) if cap else slope)


STATISTICS = Formula(_statistics, lambda draw: (draw(128, 32000), None))
SLOPE = Formula(
    _slope,
    lambda draw: (draw(128, 32000), draw(128).abs().long(), *(draw(128, 1).float() for _ in range(3)), None),
)


def _in_place(
    logits: Tensor, column: Tensor, is_mine: Tensor, scale: float | Tensor, vocabulary: Vocabulary
) -> tuple[Tensor, Tensor]:
    """Without the compiler, those two formulas would make several copies of the logits."""
    cap_slope = None
    if vocabulary.softcap:
        cap_slope = logits.div_(vocabulary.softcap).tanh_().square().neg_().add_(1)
        logits.mul_(vocabulary.softcap)
    picked = logits.sub_(_largest_of_ranks(logits.amax(1, keepdim=True), vocabulary.axis)).gather(1, column) * is_mine
    picked, mass = vocabulary.axis.sum_(torch.stack([picked, logits.exp_().sum(1, keepdim=True)]))
    slope = logits.mul_(scale / mass).scatter_add_(1, column, is_mine * -scale)
    return mass.log() - picked, slope if cap_slope is None else slope.mul_(cap_slope)

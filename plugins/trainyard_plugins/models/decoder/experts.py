"""A mixture of experts that drops no token, so that its result does not depend on the layout."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainyard.plan.shape import Shape
from trainyard_plugins.base.collectives import spread, sum_parts
from trainyard_plugins.base.mesh import Mesh
from trainyard_plugins.models.decoder.grouped import grouped_linear
from trainyard_plugins.models.decoder.layers import Linear, Weighted
from trainyard_plugins.models.decoder.stream import Stream
from trainyard_plugins.models.expert_parallel import visit_experts
from trainyard_plugins.models.fused.gate import gated


class ExpertLinear(Weighted):
    """One matrix for each local expert, stacked: an expert that gets no token still gets a gradient, of zero."""

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        return grouped_linear(rows, self.weight, ends)


class MixtureOfExperts(nn.Module):
    def __init__(self, shape: Shape, mesh: Mesh, stream: Stream) -> None:
        super().__init__()
        self.tp, self.ep, self.context, self.stream = mesh.tensor, mesh.expert, mesh.context, stream
        self.normalises_shares = shape.normalises_shares
        self.experts, self.per_token = shape.experts, shape.experts_per_token
        self.router = Linear((shape.experts, shape.hidden))
        self.gate_proj = ExpertLinear((shape.experts, shape.ffn, shape.hidden), {0: self.ep, 1: self.tp})
        self.up_proj = ExpertLinear((shape.experts, shape.ffn, shape.hidden), {0: self.ep, 1: self.tp})
        self.down_proj = ExpertLinear((shape.experts, shape.hidden, shape.ffn), {0: self.ep, 2: self.tp})

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and each sequence's imbalance: 1 if its tokens are spread evenly, and more otherwise."""
        x = self.stream.whole(x)
        odds = F.softmax(self.router(x).float(), dim=-1).float()
        shares, chosen = odds.topk(self.per_token, dim=-1)
        visits = (chosen.unsqueeze(-1) == torch.arange(self.experts, device=x.device)).sum(dim=(1, 2))
        own_means = torch.stack([visits / chosen[0].numel(), odds.mean(dim=1)])
        load, mean_odds = sum_parts(own_means, self.context) / self.context.size
        imbalance = self.experts * (load * mean_odds).sum(dim=-1)

        if self.normalises_shares:
            shares = shares / shares.sum(dim=-1, keepdim=True)
        shares = spread(shares, self.tp)
        by_expert = chosen.flatten().argsort(stable=True)
        rows = spread(x, self.tp).flatten(0, 1).index_select(0, by_expert // self.per_token)
        results = visit_experts(rows, visits.sum(dim=0), self.ep, self._apply_local)
        results = results.index_select(0, by_expert.argsort()).view(*chosen.shape, -1)
        return self.stream.from_split_layers((results * shares.to(results.dtype).unsqueeze(-1)).sum(dim=2)), imbalance

    def _apply_local(self, rows: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        return self.down_proj(gated(self.gate_proj(rows, ends), self.up_proj(rows, ends)), ends)

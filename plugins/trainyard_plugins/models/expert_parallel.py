"""Takes tokens to the ranks that hold their experts, and brings the results back."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from trainyard_plugins.base.clock import communicating
from trainyard_plugins.base.collectives import exchange
from trainyard_plugins.base.mesh import Axis


def visit_experts(rows: Tensor, counts: Tensor, ep: Axis, apply_local: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`rows` are sorted by expert, and `counts` says how many each gets. `apply_local` takes the same for one rank."""
    if ep.size == 1:
        return apply_local(rows, counts)
    arriving = torch.empty_like(counts)
    with communicating():
        dist.all_to_all_single(arriving, counts, group=ep.group)
    # The layer's one wait for the device: an exchange takes its sizes from the host.
    sent, received = torch.stack([counts, arriving]).view(2, ep.size, -1).sum(dim=2).tolist()
    local = torch.arange(len(counts), device=rows.device) % (len(counts) // ep.size)
    by_expert = local.repeat_interleave(arriving, output_size=sum(received)).argsort(stable=True)
    rows = exchange(rows, sent, received, ep).index_select(0, by_expert)
    results = apply_local(rows, arriving.view(ep.size, -1).sum(dim=0))
    return exchange(results.index_select(0, by_expert.argsort()), received, sent, ep)

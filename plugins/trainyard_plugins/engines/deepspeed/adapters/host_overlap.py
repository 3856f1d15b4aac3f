"""Stage 3's overlap on the CPU, which has no streams: a bucket travels while backward goes on to the next."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainyard_plugins.base.direct_exchange import Reduction
from trainyard_plugins.base.patching import patch, patched

_PRIVATE = "_DeepSpeedZeroOptimizer_Stage3__"


class HostOverlap:
    """Each gradient is sent from where it lies. A bucket's sums are stored when the next bucket has been sent."""

    def __init__(self, zero: Any, group: dist.ProcessGroup) -> None:
        self.zero, self.group = zero, group
        self.parameters: list[Any] = []
        self.reductions: Sequence[Reduction] = ()
        # DeepSpeed's profiling wrapper hides the signatures of these.
        patch(zero, _PRIVATE + "avg_scatter_grads", self._start)
        self._store = patch(zero, "partition_grads", self._store_later)
        self._epilogue = patch(zero, "independent_gradient_partition_epilogue", self._end_pass)

    def _start(self, parameters: Sequence[Any], dtype: torch.dtype) -> list[Reduction]:
        return [Reduction(self._parts(parameter, dtype), parameter.ds_process_group) for parameter in parameters]

    def _parts(self, parameter: Any, dtype: torch.dtype) -> list[Tensor]:
        ranks, size = parameter.ds_process_group.size(), parameter.partition_numel()
        mean_share = parameter.grad.reshape(-1).to(dtype).div_(self.group.size())
        return [mean_share[rank * size : (rank + 1) * size] for rank in range(ranks)]

    def _store_later(self, parameters: Sequence[Any], reductions: Sequence[Reduction]) -> None:
        self._finish()
        self.parameters, self.reductions = list(parameters), reductions

    def _finish(self) -> None:
        self._store(self.parameters, [reduction.result() for reduction in self.reductions])
        self.parameters, self.reductions = [], ()

    def _end_pass(self) -> None:
        for dtype in self.zero.ipg_buckets:
            getattr(self.zero, _PRIVATE + "reduce_and_partition_ipg_grads")(dtype)
        self._finish()
        # DeepSpeed gives an unused parameter a gradient of zero only if it finds its own method in place.
        with patched(self.zero, "partition_grads", self._store):
            self._epilogue()

"""Ranks that are threads of this process, so that a check can run our collectives with no network."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, BrokenBarrierError
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainyard_plugins.base.mesh import Axis

T = TypeVar("T")
PATIENCE_SECONDS = 120


class _Group:
    """What torch.distributed calls on a process group. Each operation is complete when it returns."""

    def __init__(self, rank: int, offers: list[Any], barrier: Barrier) -> None:
        self.rank, self.offers, self.barrier = rank, offers, barrier

    def _everyones(self, offer: Any) -> list[Any]:
        self.offers[self.rank] = offer
        self.barrier.wait()
        offers = list(self.offers)
        self.barrier.wait()
        return offers

    def allreduce(self, tensors: list[Tensor], _options: Any) -> None:
        tensors[0].copy_(sum(self._everyones(tensors[0].clone())))  # type: ignore[arg-type]

    def all_gather_single(self, whole: Tensor, part: Tensor, _options: Any) -> None:
        whole.copy_(torch.cat(self._everyones(part.clone())))

    def reduce_scatter_single(self, part: Tensor, whole: Tensor, _options: Any) -> None:
        part.copy_(torch.stack(self._everyones(whole.clone())).sum(0).chunk(len(self.offers))[self.rank])

    def all_to_all_single(self, result: Tensor, rows: Tensor, _received: Any, sent: list[int], _options: Any) -> None:
        parts = rows.clone().split(sent or len(rows) // len(self.offers))
        result.copy_(torch.cat([theirs[self.rank] for theirs in self._everyones(parts)]))

    # Their names in earlier versions of torch.
    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single


class ThreadRanks:
    def __init__(self, size: int) -> None:
        self.barrier = Barrier(size, timeout=PATIENCE_SECONDS)
        offers = [None] * size
        self.axes = [Axis(rank, size, _Group(rank, offers, self.barrier)) for rank in range(size)]  # type: ignore[arg-type]

    def run(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Runs one job for each rank. The first failure ends them all, and is raised."""
        with ThreadPoolExecutor(len(jobs)) as threads:
            futures = [threads.submit(self._ending_all_on_failure, job) for job in jobs]
        for future in futures:
            if not isinstance(future.exception(), BrokenBarrierError):
                future.result()
        return [future.result() for future in futures]

    def _ending_all_on_failure(self, job: Callable[[], T]) -> T:
        try:
            return job()
        except BaseException:
            self.barrier.abort()
            raise

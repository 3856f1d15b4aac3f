from contextlib import AbstractContextManager, nullcontext

from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

from trainyard_plugins.state.rank_state import RankState

ALIGNMENT = 16  # bytes. CUDA's grouped product and compiled blocks need each weight to start at a multiple.


class ZeroAdapter(RankState):
    def synchronize(self) -> None:
        get_accelerator().synchronize()

    def wait(self) -> None:
        """DeepSpeed's own reductions end with their stream, which `synchronize` has waited for."""

    def end_backward(self) -> None:
        """Called after a step's last backward pass."""

    def keeping_weights(self) -> AbstractContextManager[None]:
        return nullcontext()

    def local_gradient(self, parameter: nn.Parameter) -> Tensor:
        """Returns what backward has accumulated on this rank, before the reduction. Only pipelines ask."""
        raise NotImplementedError

"""Formulas in torch ops, which the compiler turns into one pass over memory each."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainyard.errors import first_line

Draw = Callable[..., Tensor]  # gives random values of a shape, on the run's device and in its format
ROUNDINGS = 8  # by which a kernel may differ from its formula, at the size of the largest value
_compiled: dict["Formula", Callable[..., Any]] = {}


@dataclass(frozen=True, eq=False)
class Formula:
    """It runs outside autograd. `example` gives arguments of a usual size, which the compiler tunes its kernel for."""

    function: Callable[..., Any]
    example: Callable[[Draw], tuple[Any, ...]]
    checked: dict[Any, Callable[..., Any]] = field(default_factory=dict)

    @property
    def is_compiled(self) -> bool:
        return self in _compiled

    def __call__(self, *arguments: Any) -> Any:
        if self not in _compiled:
            return self.function(*arguments)
        # The compiler would make another kernel for each way in which a tensor can take part in autograd.
        return _compiled[self](*(part.detach() if isinstance(part, Tensor) else part for part in arguments))

    def kernel(self, device: torch.device, dtype: torch.dtype) -> Callable[..., Any]:
        """Raises an error if it cannot be compiled, or computes something else."""
        if (device, dtype) not in self.checked:
            kernel = torch.compile(self.function, dynamic=True, options={"compile_threads": 1})  # no pool of processes
            results = (self._on_example(function, device, dtype) for function in (kernel, self.function))
            for found, expected in zip(*results, strict=True):
                if not (found - expected).abs().max() <= ROUNDINGS * torch.finfo(dtype).eps * expected.abs().max():
                    raise ArithmeticError(f"the kernel for {self.function.__name__} differs from torch's ops")
            self.checked[device, dtype] = kernel
        return self.checked[device, dtype]

    @torch.no_grad()
    def _on_example(self, function: Callable[..., Any], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        arguments = self.example(lambda *shape: torch.randn(shape, generator=generator).to(device, dtype))
        return [part for part in tree_leaves(function(*arguments)) if part is not None]


def compile_formulas(formulas: Iterable[Formula], device: torch.device, dtype: torch.dtype) -> str | None:
    """From now on, these and no others run as kernels. If one fails its check none does, and the cause is returned."""
    _compiled.clear()
    try:
        _compiled.update({formula: formula.kernel(device, dtype) for formula in formulas})
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing compiler, header or driver may show in any way
        return first_line(error)
    return None

"""Adapters on stacked experts, as two narrow products. PEFT would add them to a copy of the whole stack."""

from functools import partial
from typing import Any

from torch import Tensor

from trainyard_plugins.models.decoder.grouped import grouped_linear
from trainyard_plugins.models.fused.adapter import NAME
from trainyard_plugins.models.hf.parallel.experts import is_standard, run_grouped


def multiply_apart(wrapper: Any) -> None:
    """Changes PEFT's layer for one stack in place."""
    experts = wrapper.get_base_layer()
    if is_standard(experts):
        run_grouped(experts)
        experts.added_products[wrapper.parameter_name] = partial(_low_rank, wrapper, experts.is_transposed)
        wrapper.forward = partial(_inner, wrapper)


def _inner(wrapper: Any, *args: Any, **kwargs: Any) -> Tensor:
    return wrapper.base_layer(*args, **kwargs)


def _low_rank(wrapper: Any, is_transposed: bool, rows: Tensor, ends: Tensor) -> Tensor:
    a = wrapper.lora_A[NAME].weight.unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[NAME].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    # A reads the inputs, unless an earlier PEFT has taken a stack's outputs for them.
    down, up = (a, b) if is_transposed or getattr(wrapper, "_did_swap_in_out_features", False) else (b.mT, a.mT)
    return grouped_linear(grouped_linear(rows, down.contiguous(), ends) * wrapper.scaling[NAME], up.contiguous(), ends)

"""Attention as one operator of torch's.

The compiler does not look inside an operator, so the kernels may read the documents' lengths on the host.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from trainyard.plan.attention import CPU_FLASH, CUDNN, EFFICIENT, FLASH, FLASH_3, FLASH_4, FLEX, TILED, choose_kernel
from trainyard_plugins.base.devices import capability
from trainyard_plugins.base.dtypes import autocast_dtype
from trainyard_plugins.models.attention.across_ranks import attend_across
from trainyard_plugins.models.attention.by_document import CpuFlash, Efficient
from trainyard_plugins.models.attention.documents import Documents
from trainyard_plugins.models.attention.flash import Cudnn, Flash
from trainyard_plugins.models.attention.flex import capped_attention
from trainyard_plugins.models.attention.kernel import Inputs, Kernel, Result
from trainyard_plugins.models.attention.tiled import Tiled

KERNELS: dict[str, Kernel] = {FLASH: Flash(), EFFICIENT: Efficient(), CPU_FLASH: CpuFlash(), TILED: Tiled()}
KERNELS |= {FLASH_3: Flash("FA3"), FLASH_4: Flash("FA4"), CUDNN: Cudnn()}
approved: dict[tuple[torch.dtype, int], str] = {}  # for a format and a head width, the kernel that passed its trial
kernels_used: set[str] = set()  # by this process, for environment.json


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Each token attends to its document so far. Tensors have the shape [rows, length, heads, head_dim].

    `window` is how many tokens a query sees, itself included. `sinks` holds a score for each head, which takes part
    in every softmax and has no value.
    """
    if has_torch_function_unary(q):  # lets precision.fp32_ops and precision.half_ops name it
        options: dict[str, Any] = {"window": window, "softcap": softcap, "sinks": sinks, "dropout": dropout}
        return handle_torch_function(attend, (q,), q, k, v, documents, scale=scale, **options)
    dtype = autocast_dtype(v)
    seed = torch.randint(1 << 62, ()) if dropout else None
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    rest = (documents.host_bounds, documents.device_bounds, seed, scale, window, softcap, dropout)

    def on_whole_rows(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        tokens = (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
        if softcap and sinks is None and not dropout and approved.get((q.dtype, q.shape[-1])) == FLEX:
            out = capped_attention(*tokens, documents.device_bounds, scale, window, softcap)
        else:
            out, _, _ = torch.ops.trainyard.attention(*tokens, sinks, *rest)
        return out.unflatten(0, q.shape[:2])

    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if documents.cache and documents.cache.is_decoding:
        return documents.cache.attend(q, k, v, scale, window, softcap, sinks)
    if documents.cache:
        documents.cache.keep_prompts(k, v)
    if documents.spread:
        tokens, places = documents.spread
        spread_q, spread_k, spread_v = (part.flatten(0, 1).index_select(0, tokens)[None] for part in (q, k, v))
        return on_whole_rows(spread_q, spread_k, spread_v, sinks)[0].index_select(0, places).unflatten(0, q.shape[:2])
    if documents.ranks.size > 1:
        return attend_across(on_whole_rows, q, k, v, sinks, documents.ranks)
    return on_whole_rows(q, k, v, sinks)


def _kernel_name(inputs: Inputs) -> str:
    q = inputs.q
    name = choose_kernel(
        capability=capability(q.device) if q.device.type == "cuda" else None,
        is_half=q.dtype != torch.float32,
        head_dim=q.shape[-1],
        has_softcap=bool(inputs.softcap),
        has_dropout=bool(inputs.dropout),
    )
    longest = max(inputs.documents.lengths())
    has_window = inputs.window is not None and inputs.window < longest
    if name != FLASH:
        return TILED if has_window or name == FLEX else name
    faster = approved.get((q.dtype, q.shape[-1]), FLASH)
    is_unfit = faster == FLEX or (faster == CUDNN and (has_window or longest < Cudnn.FEWEST_TOKENS))
    return FLASH if is_unfit or inputs.dropout else faster


def _inputs(
    q: Tensor, k: Tensor, v: Tensor, host: Tensor, device: Tensor, seed: Tensor | None, *settings: Any
) -> Inputs:
    scale, window, softcap, dropout = settings
    q, k, v = (part if part.stride(-1) == 1 else part.contiguous() for part in (q, k, v))
    return Inputs(q, k, v, Documents(host, device), scale, window, softcap, dropout, seed)


def _forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs = _inputs(q, k, v, *rest)
    name = _kernel_name(inputs)
    kernels_used.add(name)
    with torch.autocast(q.device.type, enabled=False):
        out, lse, rng_state = KERNELS[name].forward(inputs)
    if sinks is not None:
        with_sinks = torch.logaddexp(lse, sinks.float())
        out, lse = out.mul_((lse - with_sinks).exp_().unsqueeze(-1)), with_sinks
    return out.contiguous(), lse.contiguous(), _empty_rng_state(q) if rng_state is None else rng_state


def _backward(gradient: Tensor, out: Tensor, lse: Tensor, rng_state: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    inputs = _inputs(*rest)
    with torch.autocast(out.device.type, enabled=False):
        gradients = KERNELS[_kernel_name(inputs)].backward(inputs, Result(out, lse, rng_state), gradient.contiguous())
    return tuple(part.contiguous() for part in gradients)


def _empty_rng_state(q: Tensor) -> Tensor:
    return q.new_empty(2, dtype=torch.uint64)


def _forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32), _empty_rng_state(q)


def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(part.new_empty(part.shape) for part in arguments[4:7])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, sinks, host, device, seed, *ctx.settings = inputs
    ctx.save_for_backward(sinks, *output, q, k, v, host, device, seed)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    sinks, out, lse, *rest = ctx.saved_tensors
    dq, dk, dv = torch.ops.trainyard.attention_backward(gradient, out, lse, *rest, *ctx.settings)
    sink_gradient = None
    if ctx.needs_input_grad[3]:
        mean_slope = (gradient.float() * out).sum(-1)
        sink_gradient = -((sinks - lse).exp() * mean_slope).sum(0).to(sinks.dtype)
    return dq, dk, dv, sink_gradient, None, None, None, None, None, None, None


# torch.library.custom_op would import the compiler on its first call, which takes seconds.
_REST = "Tensor host, Tensor device, Tensor? seed, float scale, SymInt? window, float? softcap, float dropout"
_THREE = "(Tensor, Tensor, Tensor)"
_library = torch.library.Library("trainyard", "FRAGMENT")
_library.define(f"attention(Tensor q, Tensor k, Tensor v, Tensor? sinks, {_REST}) -> {_THREE}")
_library.define(
    "attention_backward(Tensor gradient, Tensor out, Tensor lse, Tensor rng_state, Tensor q, Tensor k, Tensor v, "
    f"{_REST}) -> {_THREE}"
)
_library.impl("attention", _forward, "CompositeExplicitAutograd")
_library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("trainyard::attention", _forward_shapes, lib=_library)
torch.library.register_fake("trainyard::attention_backward", _backward_shapes, lib=_library)
torch.library.register_autograd("trainyard::attention", _differentiate, setup_context=_save, lib=_library)

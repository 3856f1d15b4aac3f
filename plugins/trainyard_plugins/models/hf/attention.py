"""Our attention function inside a transformers model."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations import sdpa_attention

from trainyard.plan.attention import FLASH_CAPABILITY
from trainyard_plugins.base.batch import Batch
from trainyard_plugins.base.devices import capability
from trainyard_plugins.base.dtypes import autocast_dtype
from trainyard_plugins.base.mesh import ALONE, Axis
from trainyard_plugins.base.patching import patch
from trainyard_plugins.base.sequences import own_tokens
from trainyard_plugins.models.attention import Documents, attend, kernels_used
from trainyard_plugins.models.attention.masked import OwnMask
from trainyard_plugins.models.hf.anatomy import towers
from trainyard_plugins.models.hf.state import mixers_in_blocks

NAME = "trainyard"
_POSITIONS = ("position_ids", "cache_position")  # which have done their work before attention is called


def install_attention(model: Any) -> Collection[str]:
    """Returns the names of the kernels that the model runs."""
    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _window)
    text_config = model.config.get_text_config()
    configs = (module.config for tower in towers(model) for module in tower.modules() if hasattr(module, "config"))
    apart: list[Any] = [
        one for one in configs if hasattr(one, "sub_configs") and one is not model.config and one is not text_config
    ]
    kept = [(config, config._attn_implementation) for config in apart]
    model.set_attn_implementation(NAME)
    for config, own in kept:  # a tower's attention is not causal
        config._attn_implementation_internal = own
    if text_config._attn_implementation != NAME and not mixers_in_blocks(model):  # Mamba has none
        raise NotImplementedError("this family has an attention of its own")
    return kernels_used


def keep_own_attention(model: Any) -> Collection[str]:
    _avoid_the_math_kernel()
    return [f"transformers' {model.config._attn_implementation}"]


@cache
def _avoid_the_math_kernel() -> None:
    """Only CUDA's flash kernel takes shared KV heads. Where it cannot run, transformers has to repeat them."""

    def shares_heads(mask: Tensor | None, key: Tensor, *more: Tensor) -> bool:
        if key.is_cuda and (autocast_dtype(key) == torch.float32 or capability(key.device) < FLASH_CAPABILITY):
            return False
        return original(mask, key, *more)

    original = patch(sdpa_attention, "use_gqa_in_sdpa", shares_heads)


def attention_arguments(batch: Batch, real_tokens: Tensor | None, ranks: Axis = ALONE) -> dict[str, Any]:
    """`real_tokens` reaches a balancing loss. Attention goes by the documents alone."""
    # Without a mask, transformers would search the positions for documents, and wait for the device to do so.
    mask = torch.ones_like(batch["position_ids"], dtype=torch.bool) if real_tokens is None else real_tokens
    return {"documents": Documents.of(batch, ranks), "attention_mask": own_tokens(mask, ranks)}


def _window(local_size: int | None = None, **_: Any) -> int | None:
    """Stands in for a layer's mask. Some families tell their window to the mask, and not to the attention function."""
    return local_size


@contextmanager
def masks_checked() -> Iterator[None]:
    """Makes a forward pass fail if a layer's mask is anything but causal, within its window."""

    def checked(*, mask_function: Any, kv_length: int, attention_mask: Tensor, **options: Any) -> int | None:
        keys = torch.arange(kv_length, device=attention_mask.device)
        queries, first = torch.cat([keys[:1], keys[-2:]])[:, None], keys[0]
        window = _window(**options)
        ours = (keys <= queries) & (keys > queries - (window or kv_length))
        # Qwen2-MoE asks for a mask with a window of 0, which no layer uses.
        if window != 0 and (mask_function(first, first, queries, keys) != ours).any():
            raise NotImplementedError("this family has a mask of its own")
        return window

    AttentionMaskInterface.register(NAME, checked)
    try:
        yield
    finally:
        AttentionMaskInterface.register(NAME, _window)


@contextmanager
def masks_followed() -> Iterator[None]:
    """For one row with images. A layer whose mask is more than causal within its window gets that mask."""

    def followed(*, mask_function: Any, kv_length: int, attention_mask: Tensor | None, **options: Any) -> Any:
        device = options["device"] if attention_mask is None else attention_mask.device
        keys, window = torch.arange(kv_length, device=device), _window(**options)
        sees = partial(mask_function, keys[0], keys[0])
        looks_ahead = sees(keys[:-1], keys[1:]).any()
        is_other = (sees(keys[-1:], keys) != (keys >= kv_length - (window or kv_length))).any()
        return OwnMask(sees) if looks_ahead | is_other else window

    AttentionMaskInterface.register(NAME, followed)
    try:
        yield
    finally:
        AttentionMaskInterface.register(NAME, _window)


@contextmanager
def attention_wrapped(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls `wrapper` in place of our attention function, with that function before its arguments."""
    AttentionInterface.register(NAME, partial(wrapper, _attention))
    try:
        yield
    finally:
        AttentionInterface.register(NAME, _attention)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: int | OwnMask | None,
    *,
    documents: Documents,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    unread = [attention_mask, *(value for name, value in others.items() if name not in _POSITIONS)]
    if any(isinstance(argument, Tensor) for argument in unread):
        raise NotImplementedError("this family gives its attention a mask, a bias or indices")
    if isinstance(attention_mask, OwnMask):
        if softcap or s_aux is not None:
            raise NotImplementedError("this family gives its attention a mask with a cap or sinks")
        return attention_mask.attend(query, key, value, documents, scaling, dropout).transpose(1, 2), None
    width = value.shape[-1]
    if width < key.shape[-1]:  # latent attention has narrower values, and the kernels take one width
        value = F.pad(value, (0, key.shape[-1] - width))
    q, k, v = (part.transpose(1, 2) for part in (query, key, value))
    options: dict[str, Any] = {"window": attention_mask, "softcap": softcap, "sinks": s_aux, "dropout": dropout}
    return attend(q, k, v, documents, scale=scaling, **options)[..., :width], None

"""The attention kernels that a run will use."""

from trainyard.plan.attention import FLASH, FLASH_CAPABILITY, FLEX, TILED, choose_kernel
from trainyard.plan.families import shortest_window
from trainyard.plan.survey import PACKED_ROUTES
from trainyard.resolver.draft import Draft, Underivable
from trainyard.resolver.target import target_gpu

TRANSFORMERS = "transformers' own"


def attention_kernels(draft: Draft) -> list[str]:
    """Returns the kernel, followed by the one for documents that are longer than a window, if that is another."""
    config, precision = draft.config, draft.config.precision
    model = draft.model_settings
    if config.model.is_custom or (config.model.is_hugging_face and not model):
        raise Underivable
    if config.model.is_hugging_face and draft.route not in PACKED_ROUTES:
        return [TRANSFORMERS]
    capability = None
    if draft.device == "cuda":
        gpu = target_gpu(draft)
        capability = (gpu and gpu.capability) or FLASH_CAPABILITY
    kernel = choose_kernel(
        capability=capability,
        is_half=precision.dtype != "fp32" and not (precision.autocasts and "attention" in precision.fp32_ops),
        head_dim=draft.known_shape.head_dim if draft.known_shape else model.get("head_dim") or 128,
        has_softcap=config.model.is_hugging_face and bool(model.get("attn_logit_softcapping")),
        has_dropout=config.model.is_hugging_face and has_dropout(draft, "attn_pdrop", "attention_dropout"),
    )
    window = shortest_window(model)
    if kernel not in (FLASH, FLEX, TILED) and window is not None and window < config.data.seq_len:
        return [kernel, TILED]
    return [kernel]


def has_dropout(draft: Draft, *rates: str) -> bool:
    """`rates` are the names of one dropout rate in Hugging Face configs."""
    if draft.config.model.dropout is not None or not draft.facts.model:
        return bool(draft.config.model.dropout)
    return any(draft.model_settings.get(name) for name in rates)

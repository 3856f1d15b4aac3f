"""The number formats, the adapters and the optimizer's settings."""

from collections.abc import Iterator
from typing import Any

from trainyard.config.sections.optimization import BUILT_IN
from trainyard.plan.trainable import lies_in
from trainyard.resolver.draft import Draft, Underivable, with_choices
from trainyard.resolver.target import is_before_ampere

QLORA_RANK = 16
MUON_MOMENTUM = 0.95
TOY_PARAMETERS = 10e6
# The rates of a model of this size. They fall with the cube root of the size, as from Llama's 8B to its 70B.
USUAL_PARAMETERS, SCRATCH_RATE, TUNING_RATE = 8e9, 3e-4, 1e-5
HIGHEST_SCRATCH_RATE, HIGHEST_TUNING_RATE = 3e-3, 5e-5
LORA_RATE, LARGE_LORA_RATE, LARGE_PARAMETERS = 2e-4, 1e-4, 20e9
DPO_SHARE, DPO_LORA_RATE = 1 / 20, 5e-6
GRPO_SHARE = 1 / 10  # of the rate of fine-tuning. Adapters take that rate itself
LION_FACTOR = 3  # its steps all have the full size, so its rate is that much lower and its decay that much higher


def has_starting_weights(draft: Draft) -> bool:
    model = draft.config.model
    return bool(draft.config.train.init_from or (model.repository and model.pretrained))


def with_adapters(draft: Draft) -> Draft:
    config, survey = draft.config, draft.facts.survey
    if config.model.quantize != "none":
        draft = with_choices(draft, {"lora.rank": QLORA_RANK}, "quantised weights train through adapters")
    if draft.config.lora.rank and config.data.added_tokens and config.has_effect("data.added_tokens") and survey:
        layers = survey.embeddings[: 1 if config.task.has_score_head else 2]
        lacking = [layer for layer in layers if not lies_in(layer, survey.whole_modules(config.lora))]
        draft = with_choices(draft, {"lora.modules": lacking}, "only these can learn the added tokens")
    return draft


def precision_options(draft: Draft) -> Iterator[Draft]:
    """Yields the best formats, and then those that take less memory."""
    for dtype, reason in _dtypes(draft):
        option = with_choices(draft, {"precision.dtype": dtype}, reason)
        if not (option.is_open("precision.main_grad") and option.config.has_effect("precision.main_grad")):
            yield option
            continue
        yield with_choices(option, {"precision.main_grad": True}, "a sum in half precision would lose small gradients")
        yield with_choices(option, {"precision.main_grad": False}, "gradients in fp32 fit in no layout")


def _dtypes(draft: Draft) -> list[tuple[str, str]]:
    precision = draft.config.precision
    if not draft.is_open("precision.dtype"):
        return [(precision.dtype, "")]
    if precision.fp8 != "none":
        return [("bf16", "fp8 works on top of it")]
    if precision.tf32:
        return [("fp32", "precision.tf32 acts on it")]
    try:
        if draft.device == "cpu":
            return [("fp32", "most CPUs are fastest in it")]
    except Underivable:
        return [("fp32", "the device is not known")]
    if not is_before_ampere(draft):
        return [("bf16", "GPUs are several times as fast in it")]
    half = ("fp16", "this GPU is several times as fast in it, and has no bf16")
    if draft.saved_dtype == "bfloat16":
        return [("fp32", "this GPU has no bf16, and weights that were saved in it may overflow in fp16"), half]
    return [half]


def with_optimizer(draft: Draft) -> Draft:
    config, optimizer = draft.config, draft.config.optimizer
    if optimizer.is_muon:
        draft = with_choices(draft, {"optimizer.momentum": MUON_MOMENTUM}, "Muon's usual one")
    plain = {name: config[name] for name in ("optimizer.lr", "optimizer.betas", "optimizer.weight_decay")}
    if optimizer._target_ or optimizer.kind not in BUILT_IN or optimizer.kind == "sgd":
        return with_choices(draft, plain, "a first try, as no rule covers this optimizer")
    if config.model.is_custom:
        return with_choices(draft, plain, "a first try, as no rule covers a model of your own")
    parameters = _tuned_parameters(draft)
    if config.data.kind == "sample" and parameters < TOY_PARAMETERS and not has_starting_weights(draft):
        return with_choices(draft, plain, "for a toy on the sample text")
    values, reason = _for_adamw(draft, parameters)  # Muon scales its step to the size of AdamW's
    if optimizer.kind == "lion":
        values["optimizer.lr"] /= LION_FACTOR
        values["optimizer.weight_decay"] = round(LION_FACTOR * values["optimizer.weight_decay"], 6)
        values["optimizer.betas"] = (0.9, 0.99)
    values["optimizer.lr"] = float(f"{values['optimizer.lr']:.2g}")
    size = "model.base_width" if config.has_effect("model.base_head_dim") else "this model's size"
    return with_choices(draft, values, f"for {reason} at {size}")


def _tuned_parameters(draft: Draft) -> float:
    """Under µP the rate is that of the base width, whatever the width is."""
    shape, model = draft.known_shape, draft.config.model
    if shape is None:
        return USUAL_PARAMETERS
    if not (model.base_width and draft.config.has_effect("model.base_width")):
        return shape.parameters
    share, embeddings = model.base_width / shape.hidden, shape.embedding_parameters * (1 if shape.tied else 2)
    return share**2 * shape.layers * (shape.block_parameters - shape.block_vectors) + share * embeddings


def with_base_head(draft: Draft) -> Draft:
    model = draft.config.model
    if not (model.base_width and draft.config.has_effect("model.base_width")):
        return draft
    if "model.heads" in draft.validated.given:
        return with_choices(draft, {"model.base_head_dim": model.hidden / model.heads}, "a wider model has more heads")
    return with_choices(draft, {"model.base_head_dim": model.base_width / model.heads}, "the number of heads stays")


def _for_adamw(draft: Draft, parameters: float) -> tuple[dict[str, Any], str]:
    task, by_size = draft.config.task, (USUAL_PARAMETERS / parameters) ** (1 / 3)
    is_orpo = task.is_dpo and task.loss == "orpo"  # which is fine-tuning, with a penalty
    is_dpo = task.requires.pairs and not (task.has_score_head or is_orpo)
    betas, decay = (0.9, 0.999), 0.0
    if task.is_grpo and has_starting_weights(draft):
        share, reason = (1, "GRPO with LoRA") if draft.config.lora.rank else (GRPO_SHARE, "full GRPO")
        rate = share * min(TUNING_RATE * by_size, HIGHEST_TUNING_RATE)
    elif draft.config.lora.rank and is_dpo:
        rate, reason = DPO_LORA_RATE, "DPO with LoRA"
    elif draft.config.lora.rank:
        is_gentle = parameters >= LARGE_PARAMETERS or task.has_score_head
        rate, reason = LARGE_LORA_RATE if is_gentle else LORA_RATE, "LoRA"
    elif not has_starting_weights(draft):
        rate, reason = min(SCRATCH_RATE * by_size, HIGHEST_SCRATCH_RATE), "training from scratch"
        betas, decay = (0.9, 0.95), 0.1
    else:
        rate, reason = min(TUNING_RATE * by_size, HIGHEST_TUNING_RATE), "full fine-tuning"
        if is_dpo:
            rate, reason = DPO_SHARE * rate, "full DPO"
    return {"optimizer.lr": rate, "optimizer.betas": betas, "optimizer.weight_decay": decay}, reason

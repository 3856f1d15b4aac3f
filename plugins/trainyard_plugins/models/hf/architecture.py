"""A transformers model from its config alone."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
)

from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.plan.shape import Shape
from trainyard.plan.survey import TRAINED_VISION
from trainyard_plugins.models.hf.anatomy import freeze_towers
from trainyard_plugins.models.weights.pretrained import model_file

EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_DROPOUT_NAMES = ("dropout", "pdrop", "dropout_prob", "dropout_rate", "layerdrop")


def load_config(plan: Plan) -> Any:
    """Returns the config at model.path, with the run's dropout and vocabulary."""
    config = grow_vocabulary(read_config(plan.config.model.repository or ""), plan.least_vocab)
    if plan.config.model.sees:
        setattr(config, TRAINED_VISION, list(plan.config.model.train_vision or ()))
    rate = plan.config.model.dropout
    if rate is not None:
        for part in (config, config.get_text_config()):
            for name, value in part.to_dict().items():
                if name.endswith(_DROPOUT_NAMES) and type(value) in (int, float):
                    setattr(part, name, rate)
    # On prompts that loss would depend on how answers are packed.
    balances = False if plan.config.data.has_prompts else plan.config.model.balancing_loss
    if balances is not None and hasattr(config.get_text_config(), "output_router_logits"):
        config.get_text_config().output_router_logits = balances
    return config


def grow_vocabulary(config: Any, least: int) -> Any:
    if least:
        text = config.get_text_config()
        text.vocab_size = max(text.vocab_size, least)
    return config


def untie(config: Any) -> Any:
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return config


def read_config(path: str) -> Any:
    if (file := model_file(path, "config.json")) is None:
        raise Refused(f"{path} has no config.json. Check model.path.")
    try:
        config = AutoConfig.from_pretrained(file.parent, trust_remote_code=False)
    except Exception as error:
        cause = " ".join(str(error).partition("\n\n")[0].split())[:400]
        raise Refused(f"transformers cannot read the config of {path}: {cause}") from error
    vars(config).pop("quantization_config", None)  # such weights are dequantised as they are read
    return config


def decoder_config(shape: Shape, aux_loss_weight: float) -> Any:
    """The built-in decoder as a Llama or, with experts, as a Mixtral."""
    experts = {"num_local_experts": shape.experts, "num_experts_per_tok": shape.experts_per_token}
    return AutoConfig.for_model(
        "mixtral" if shape.experts else "llama",
        vocab_size=shape.vocab,
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.ffn,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        max_position_embeddings=shape.context,
        **({**experts, "router_aux_loss_coef": aux_loss_weight} if shape.experts else {}),
        rms_norm_eps=shape.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_theta},
        tie_word_embeddings=shape.tied,
    )


def text_settings(config: Any) -> dict[str, Any]:
    """Returns the settings of the text side, under the family's own names and under transformers' common ones."""
    text = config.get_text_config()
    settings = text.to_dict()
    return {common: settings[own] for common, own in text.attribute_map.items() if own in settings} | settings


def experts_options(config: Any) -> dict[str, str]:
    """transformers' default for experts, a grouped product, fails on rows that are no multiple of 16 bytes."""
    text = text_settings(config)
    if not any(text.get(name) for name in EXPERT_COUNTS):
        return {}
    inner = text.get("moe_intermediate_size") or text.get("intermediate_size")
    is_unaligned = any(isinstance(width, int) and width % 8 for width in (text.get("hidden_size"), inner))
    return {"experts_implementation": "eager"} if is_unaligned else {}


def from_config(config: Any, **options: str) -> Any:
    """Builds the model that trains: for text alone, it has no towers where transformers has such a class."""
    is_multimodal = type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING and not config.is_encoder_decoder
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not (is_multimodal and hasattr(config, TRAINED_VISION)):
        return build_as(AutoModelForCausalLM, config, options)
    if is_multimodal:
        return build_as(AutoModelForMultimodalLM, config, options)
    raise Refused(f"A {config.model_type} model is not a causal language model. Name one in model.path.")


def published_model(config: Any) -> Any:
    """Returns the skeleton of the class that the config names, which may have towers that do not train."""
    with parameters_on_meta():
        whole = MODEL_FOR_MULTIMODAL_LM_MAPPING.get(type(config), None)
        if whole and whole.__name__ in (config.architectures or [whole.__name__]):
            return build_as(AutoModelForMultimodalLM, config, {})
        return from_config(config)


def build_as(auto_class: Any, config: Any, options: dict[str, str]) -> Any:
    try:
        options = options | experts_options(config)
        model = auto_class.from_config(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False, **options)
    except Exception as error:  # a family checks its config in its own way
        cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
        raise Refused(f"transformers cannot build model.path from its config.json: {cause}.") from error
    freeze_towers(model, getattr(config, TRAINED_VISION, ()))
    return model


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Buffers stay real: some, such as rotary frequencies, are computed and never saved."""

    def move(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(move):  # type: ignore[arg-type]
        yield


def skeleton(config: Any, **options: str) -> Any:
    """Returns the model with no memory for its parameters."""
    with parameters_on_meta():
        return from_config(config, **options)

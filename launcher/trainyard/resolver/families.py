"""Shapes from a Hugging Face config.json. An unknown family gives none: nothing is guessed."""

from collections.abc import Mapping
from typing import Any

from trainyard.resolver.shape import Shape

LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "mixtral")
FAMILIES = (*LLAMA_LIKE, "gpt2", "gpt_neox")


def context_length(config: Mapping[str, Any]) -> int | None:
    length = config.get("max_position_embeddings") or config.get("n_positions")
    return length if isinstance(length, int) else None


def family_shape(config: Mapping[str, Any]) -> Shape | None:
    family = config.get("model_type")
    try:
        if family in LLAMA_LIKE:
            return _llama_like(family, config)
        return _with_layer_norm(family, config) if family in FAMILIES else None
    except (KeyError, TypeError, ValueError, ZeroDivisionError):  # leaves a size to transformers' defaults
        return None


def _llama_like(family: str, config: Mapping[str, Any]) -> Shape:
    hidden, heads, ffn = (int(config[name]) for name in ("hidden_size", "num_attention_heads", "intermediate_size"))
    kv_heads = int((config.get("num_key_value_heads") if family == "llama" else config["num_key_value_heads"]) or heads)
    head_dim = int(config.get("head_dim") or {"gemma2": 256, "qwen3": 128}.get(family, hidden // heads))
    vectors = hidden * (4 if family == "gemma2" else 2) + 2 * head_dim * (family == "qwen3")
    qkv_biases = head_dim * (heads + 2 * kv_heads)
    if family == "qwen2":
        vectors += qkv_biases
    elif config.get("attention_bias") and family in ("llama", "qwen3", "gemma2"):
        vectors += qkv_biases + hidden
    if config.get("mlp_bias") and family == "llama":
        vectors += 2 * ffn + hidden
    rope = config.get("rope_parameters") or config
    return Shape(
        family=family,
        layers=int(config["num_hidden_layers"]),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        ffn=ffn,
        vocab=int(config["vocab_size"]),
        context=int(config["max_position_embeddings"]),
        tied=bool(config.get("tie_word_embeddings", family == "gemma2")),
        experts=int(config["num_local_experts"]) if family == "mixtral" else 0,
        experts_per_token=int(config.get("num_experts_per_tok", 2)) if family == "mixtral" else 1,
        block_vectors=vectors,
        outer_extra=hidden,
        rope_theta=float(rope.get("rope_theta", 1e6 if family == "mixtral" else 1e4)),
        norm_eps=float(config.get("rms_norm_eps", 1e-5 if family == "mixtral" else 1e-6)),
        dtype=config.get("dtype") or config.get("torch_dtype"),
    )


def _with_layer_norm(family: str, config: Mapping[str, Any]) -> Shape:
    gpt2 = family == "gpt2"
    names = ("n_layer", "n_embd", "n_head") if gpt2 else ("num_hidden_layers", "hidden_size", "num_attention_heads")
    layers, hidden, heads = (int(config[name]) for name in names)
    ffn = int((config.get("n_inner") or 4 * hidden) if gpt2 else config["intermediate_size"])
    context = int(config["n_positions" if gpt2 else "max_position_embeddings"])
    attention_biases = 4 * hidden if gpt2 or config.get("attention_bias", True) else 0
    return Shape(
        family=family,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        ffn=ffn,
        vocab=int(config["vocab_size"]),
        context=context,
        tied=bool(config.get("tie_word_embeddings", gpt2)),
        mlp_matrices=2,
        block_vectors=4 * hidden + attention_biases + ffn + hidden,
        outer_extra=2 * hidden + context * hidden * gpt2,
        dtype=config.get("dtype") or config.get("torch_dtype"),
    )

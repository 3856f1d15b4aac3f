"""Makes a small model of the same build as a large one, so that it can be run during a check.

Configs name their sizes freely, so this goes by the ends of the names. Nothing rests on its being right: a miniature
that does not run is passed over.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from trainyard_plugins.models.hf.architecture import from_config

VOCAB = 320
SMALL_PARAMETERS = 30_000_000
DEPTHS = (2, 4, 8, 16)
_HEADS = re.compile(r"(heads|^n_head)(_\w+)?$")
_KV_HEADS = re.compile(r"(kv|key_value)_(n_)?heads|^(mamba_)?n_groups$")
# These are tied to the numbers of heads, so they all shrink by one factor.
_WIDTHS = re.compile(
    r"hidden_size(_global)?$|^(n_embd|d_model|dim|emb_dim|lru_width|mamba_d_ssm|adapter_(in|out)_dim)$|embed\w*_(dim|size)$"
)
_DEPTH = re.compile(r"^(num_(hidden_|decoder_)?layers|n_layers?|decoder_layers|encoder_layers|depth|num_blocks)$")
_VOCABULARY = re.compile(r"vocab(_size)?(_per_layer_input)?$")
_MOST = (
    (re.compile(r"intermediate_size|ffn?_(hidden_size|dim)|^(n_inner|dff|d_inner|d_ff)$|(lora|time_step)_rank"), 32),
    (_VOCABULARY, VOCAB),
    (re.compile(r"vocab_size_base$"), VOCAB),
    (re.compile(r"experts_per_tok|^(moe_)?(top_?)?k(_experts)?$|shared_(experts|layers)$"), 2),
    (re.compile(r"_experts$|expert_num$"), 4),
    (re.compile(r"^(n_group|topk_group|num_expert_group)$"), 1),
    (re.compile(r"(state_size|d_state|chunk_size)$"), 16),
)


def miniatures(config: Any, tp: int = 1) -> Iterator[Any]:
    """Yields configs of small models that have every kind of layer that the large one has, shallowest first.

    Their heads can be split over `tp` ranks, if those of the large one can.
    """
    kinds = _kinds_of_module(config)
    for depth in (*DEPTHS, None):
        with suppress(Exception):  # a config may refuse these sizes in any way
            small = type(config).from_dict(_shrunk(config.to_dict(), depth, tp))
            if _kinds_of_module(small) >= kinds and parameter_count(small) <= 4 * SMALL_PARAMETERS:
                yield small


def with_vocabulary(small: dict[str, Any], large: dict[str, Any]) -> dict[str, Any]:
    """Returns a miniature's settings with the large model's vocabulary, so that it takes that model's tokens."""
    settings = dict(small)
    for name in small.keys() & large.keys():
        if isinstance(small[name], dict) and isinstance(large[name], dict):
            settings[name] = with_vocabulary(small[name], large[name])
        elif _VOCABULARY.search(str(name)):
            settings[name] = large[name]
    return settings


def parameter_count(config: Any) -> int:
    with torch.device("meta"):
        return from_config(config).num_parameters()


def _kinds_of_module(config: Any) -> set[object]:
    with torch.device("meta"):
        modules = {type(module) for module in from_config(config).modules()}
    return modules | set(getattr(config.get_text_config(), "layer_types", None) or ())


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _shrunk(settings: dict[str, Any], depth: int | None, tp: int, factor: int | None = None) -> dict[str, Any]:
    counts = {name: value for name, value in settings.items() if _is_count(value)}
    heads = [value for name, value in counts.items() if _HEADS.search(name) and not _KV_HEADS.search(name)]
    widths = [value for name, value in counts.items() if _WIDTHS.search(name)]
    if heads:
        common = math.gcd(*heads)
        factor = common // next(left for left in (2 * tp, tp, 1) if common % left == 0)
    factor = factor or max(1, max(widths, default=0) // 64)
    layers = {value for name, value in counts.items() if _DEPTH.search(name)}

    def shrink(name: str, value: Any) -> Any:
        name = str(name)
        if name == "per_layer_config" and value:
            kept = {index: own for index, own in value.items() if int(index) < (depth or math.inf)}
            return {index: {key: shrink(key, size) for key, size in own.items()} for index, own in kept.items()}
        if isinstance(value, dict):
            return _shrunk(value, depth, tp, factor)
        if isinstance(value, list) and "layer" in name and len(value) not in layers:  # the numbers of some layers
            return [item for item in value if not (depth and _is_count(item) and item >= depth)]
        if isinstance(value, list):
            return [shrink(name, item) for item in (value[:depth] if len(value) in layers else value)]
        if not _is_count(value):
            return value
        if name.endswith(("_id", "_ids", "_token_index")) and "layer" not in name:
            return value if value < VOCAB else VOCAB - 1 - value % 32
        if _DEPTH.search(name):
            return min(value, depth or value)
        for pattern, most in _MOST:
            if pattern.search(name):
                return min(value, most)
        if _KV_HEADS.search(name) and value % tp == 0:
            return max(1, value // factor // tp) * tp
        if _HEADS.search(name) or _KV_HEADS.search(name) or _WIDTHS.search(name):
            return max(1, value // factor)
        return value

    return {name: shrink(name, value) for name, value in settings.items()}

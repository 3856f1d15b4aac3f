"""Answers the launcher's questions about a config.json."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from trainyard.config.sections.model import Lora
from trainyard.errors import Refused, first_line
from trainyard.plan.families import context_length
from trainyard.plan.shape import SCORE, Shape
from trainyard.plan.survey import PACKED_ROUTES, ROUTES, TRAINED_VISION, Survey
from trainyard.versions import installed
from trainyard_plugins.base.blueprint import persistent_buffers
from trainyard_plugins.models.converters.lora import adaptable_layers, expert_adapters, layer_widths
from trainyard_plugins.models.hf.anatomy import text_blocks, tied_names, vision_parts
from trainyard_plugins.models.hf.architecture import (
    EXPERT_COUNTS,
    from_config,
    grow_vocabulary,
    read_config,
    text_settings,
    untie,
)
from trainyard_plugins.models.hf.classifier import has_plain_classifier
from trainyard_plugins.models.hf.parallel.context_parallel import splits_exactly
from trainyard_plugins.models.hf.parallel.experts import expert_stacks
from trainyard_plugins.models.hf.published_weights import PublishedWeights
from trainyard_plugins.models.hf.starting_weights import weights_from_files
from trainyard_plugins.models.hf.state import mixers_in_blocks
from trainyard_plugins.models.hf.survey.kept import kept_bytes
from trainyard_plugins.models.hf.survey.miniature import SMALL_PARAMETERS, miniatures, with_vocabulary
from trainyard_plugins.models.hf.survey.probe import Probe, quietly
from trainyard_plugins.models.hf.survey.split_survey import survey_splitting
from trainyard_plugins.models.hf.survey.tower import tower_sizes
from trainyard_plugins.models.weights.pretrained import WeightFiles

TRIAL_TOKENS = 32


def answer(config_json: str, least_vocab: int, weights: str | Path | None) -> dict[str, Any]:
    with TemporaryDirectory() as folder, quietly(), torch.random.fork_rng(devices=[]):
        Path(folder, "config.json").write_text(config_json)
        try:
            config = grow_vocabulary(read_config(folder), least_vocab)
            about_weights = _about_weights(config, Path(weights), least_vocab) if weights else {}
            found = replace(survey(config), **about_weights)
        except Refused as error:
            found = Survey(problem=str(error).replace(folder, "model.path"))
    return json.loads(json.dumps(asdict(found), default=str))


def _about_weights(config: Any, folder: Path, least_vocab: int) -> dict[str, Any]:
    """Reads the files' headers as a rank will. It unties the config where the files do."""
    with torch.device("meta"):
        model = from_config(config)
    try:
        files = WeightFiles(str(folder))
        holds_classifier = SCORE in files.shapes
        weights_from_files(model, files, least_vocab, seed=0, has_score=holds_classifier)
        if PublishedWeights(model, files).contradict_tying():
            untie(config)
    except Refused as error:
        return {"weights_problem": str(error)}
    return {"holds_classifier": holds_classifier}


def survey(config: Any) -> Survey:
    with torch.device("meta"):
        model = from_config(config)
    shape, tensors = _shape(model), dict(model.named_parameters()) | persistent_buffers(model)
    layers = adaptable_layers(model) if installed("peft") else {}
    sees = hasattr(config, TRAINED_VISION)
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    found = Survey(
        shape=shape,
        trained={name: list(tensor.shape) for name, tensor in tensors.items() if tensor.requires_grad},
        untrained={name: list(tensor.shape) for name, tensor in tensors.items() if not tensor.requires_grad},
        linear_layers={name: list(layer_widths(layer)) for name, layer in layers.items()},
        settings=text_settings(model.config),
        aliases=tied_names(model),
        embeddings=[name for name, module in model.named_modules() if module in embeddings],
        stacked_layers=_stacked_layers(model) if layers else {},
        expert_stacks={name: model.get_parameter(name).numel() for name in expert_stacks(model)},
        vision=vision_parts(model) if sees else {},
        tower=tower_sizes(model) if sees else {},
        carries_state=bool(mixers_in_blocks(model)),
        has_classifier=has_plain_classifier(model, config),
    )
    is_small = shape.parameters <= SMALL_PARAMETERS
    cause = "no small model of its build could be made"
    for small in [config] if is_small else miniatures(config):
        try:
            tried = _trial(found, small, min(TRIAL_TOKENS, shape.context or TRIAL_TOKENS))
        except Refused:
            raise
        except Exception as error:  # a model that needs more than tokens may fail in any way
            cause = first_line(error)
            continue
        assert tried.route is not None
        miniature = with_vocabulary(small.to_dict(), config.to_dict())
        splitting, kept = survey_splitting(model, config, tried.route), kept_bytes(config, tried.route)
        return replace(tried, miniature=miniature, splitting=splitting, kept=kept)
    if is_small or cause == _failure_on_meta(model):
        raise Refused(f"In transformers, this model does not train on tokens alone: {cause}. Name another model.")
    return replace(found, untried=f"a miniature of it did not run: {cause}")


def _stacked_layers(model: Any) -> dict[str, list[int]]:
    """Asks PEFT for the adapters of rank 1."""
    try:
        wrappers = expert_adapters(model, Lora(rank=1, experts=True))
    except Refused:
        return {}
    return {name: [layer.num_experts, layer.in_features, layer.out_features] for name, layer in wrappers.items()}


def _failure_on_meta(model: Any) -> str | None:
    """If the model itself fails in the words of its miniature, the miniature's sizes are not the cause."""
    try:
        model(input_ids=torch.zeros(1, 2, dtype=torch.long, device="meta"), use_cache=False)
    except Exception as error:
        return first_line(error)
    return None


def _trial(found: Survey, config: Any, seq_len: int) -> Survey:
    """Runs the model forward and backward, and adds what that shows."""

    def build(**options: str) -> Any:
        torch.manual_seed(0)
        return from_config(config, **options)

    probe = Probe(build, seq_len, torch.device("cpu"))
    model = build().train()
    logits = model(input_ids=probe.document[None], use_cache=False).logits
    if logits.shape[:-1] != (1, len(probe.document)):
        raise ValueError("it does not give one prediction for each token")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    torch.autograd.grad(logits.sum(), trained, allow_unused=True)
    nests_backward = any(parameter.grad is not None for parameter in trained)
    if probe.looks_ahead():
        is_encoder = getattr(config, "is_decoder", None) is False
        fix = 'Set "is_decoder": true in its config.json, or name' if is_encoder else "Name"
        raise Refused(
            f"In this model each token sees later ones, so it would learn to copy them. {fix} a causal model."
        )
    route = probe.fastest_route(ROUTES)
    splits_sequence = route in PACKED_ROUTES and splits_exactly(build, seq_len, torch.device("cpu"))
    return replace(found, route=route, nests_backward=nests_backward, splits_sequence=splits_sequence)


def _shape(model: Any) -> Shape:
    """The counts are exact. The widths serve the estimates of activations and time, and are the usual names' values."""
    settings = text_settings(model.config)

    def size(*names: str, default: int) -> int:
        values = [settings.get(name) for name in names]
        return next((value for value in values if type(value) is int and value > 0), default)

    blocks = [list(block.parameters()) for block in text_blocks(model)] or [list(model.parameters())]
    in_blocks = [parameter for block in blocks for parameter in block]
    hidden, heads = size("hidden_size", default=1), size("num_attention_heads", default=1)
    experts = size(*EXPERT_COUNTS, default=0)
    ffn = size("intermediate_size", "ffn_dim", default=4 * hidden)
    head = model.get_output_embeddings()
    return Shape(
        family=model.config.model_type,
        layers=len(blocks),
        hidden=hidden,
        heads=heads,
        kv_heads=size("num_key_value_heads", default=heads),
        head_dim=size("qk_head_dim", "head_dim", default=max(1, hidden // heads)),
        ffn=size("moe_intermediate_size", default=ffn) if experts else ffn,
        vocab=size("vocab_size", default=1),
        context=context_length(settings) or 0,
        tied=getattr(head, "weight", None) is getattr(model.get_input_embeddings(), "weight", False),
        experts=experts,
        experts_per_token=size("num_experts_per_tok", "num_experts_per_token", "top_k_experts", default=1)
        if experts
        else 1,
        block_vectors=0,
        outer_extra=0,
        dtype=model.config.to_dict().get("dtype"),
        counted=model.num_parameters(),
        counted_frozen=model.num_parameters() - model.num_parameters(only_trainable=True),
        counted_block=max(sum(parameter.numel() for parameter in block) for block in blocks),
        counted_matrix=max(parameter.numel() for parameter in in_blocks),
    )

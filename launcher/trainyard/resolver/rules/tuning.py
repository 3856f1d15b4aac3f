"""Training a part of a model: 4-bit and frozen weights, and what LoRA trains or starts from."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from trainyard.errors import did_you_mean, nearest
from trainyard.plan.adapter import PeftAdapter, adapter_mismatch, untied_in
from trainyard.plan.shape import SCORE
from trainyard.plan.survey import DOWN, UP, Survey
from trainyard.plan.trainable import freezes, lies_in, named_by, whole_modules
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import ERROR, NOTE, WARNING, Changes, Problem
from trainyard.resolver.rules.rule import rule
from trainyard.resolver.trained import own_tensors, trained_tensors
from trainyard.storage import as_stored
from trainyard.versions import install_command, installed

_LORA_KEYS = ("lora.rank", "lora.alpha", "lora.targets", "lora.experts", "lora.modules")
# With any of these set in its config, an adapter is not plain LoRA on the model as it was published.
_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@rule("quantize", keys=("model.quantize", "lora.rank"))
def quantize(draft: Draft) -> Iterator[Problem]:
    """Quantised weights cannot train, so adapters do. They are rounded in blocks that run along whole rows."""
    config, survey, unquantized = draft.config, draft.facts.survey, {"model.quantize": "none"}
    if config.model.quantize == "none":
        return
    if not config.lora.rank:
        yield Problem(
            "Quantised weights are frozen, so nothing would train. QLoRA needs model=hf and lora.rank.",
            [{"lora.rank": 16}, {"model": "hf", "lora.rank": 16}, unquantized],
        )
    elif config.parallel.tp > 1:
        yield Problem(
            "tp would cut the blocks in which weights are rounded, and so train another model. "
            "Stage 3 spreads quantised weights over the ranks.",
            [{"parallel.tp": 1, "sharding.stage": 3}, {"parallel.tp": 1}, unquantized],
            ("model.quantize", "parallel.tp"),
        )
    elif config.precision.fp8 != "none":
        yield Problem(
            "A quantised layer has no fp8 product.",
            [{"precision.fp8": "none"}, unquantized],
            ("model.quantize", "precision.fp8"),
        )
    elif survey and survey.stacked_layers and not (survey.expert_stacks and draft.quantizes_experts):
        share = survey.quantized_parameters(config.lora) / draft.shape.parameters
        cause = "these adapters began so" if survey.expert_stacks else "they are not two products around an activation"
        yield Problem(
            f"The stacked experts are not quantised, as {cause}. Only {share:.0%} of this model is quantised.",
            severity=NOTE,
        )


@rule("qlora-extra", keys=("model.quantize",))
def qlora_extra(draft: Draft) -> Iterator[Problem]:
    """The formats are bitsandbytes'."""
    if draft.config.model.quantize != "none" and not installed("bitsandbytes"):
        message = f"bitsandbytes is not installed. Run: {install_command('qlora')}"
        yield Problem(message, [{"model.quantize": "none"}], severity=ERROR if draft.needs_packages_here else WARNING)


def _unmatched(key: str, targets: Iterable[str], wrong: list[str], names: Iterable[str]) -> Problem:
    names = list(names)
    parts = list(dict.fromkeys(part for name in names for part in name.split(".")[:-1] if not part.isdigit()))
    meant = [nearest(target, parts) if target in wrong else target for target in targets]
    return Problem(
        f"{wrong[0]} names no part of this model.{did_you_mean(wrong[0], parts)} Give the end of a module's name, or "
        f"a pattern for all of it, such as {names[len(names) // 2].rpartition('.')[0]}.",
        [{key: list(dict.fromkeys(filter(None, meant)))}, {key: []}],
        (key,),
    )


@rule("frozen-parts", keys=("model.freeze", "model.train_only"))
def frozen_parts(draft: Draft) -> Iterator[Problem]:
    """Each entry names a part of the model, and something is left to train on every rank."""
    config, survey = draft.config, draft.facts.survey
    if not freezes(config):
        return
    thawed: Changes = {key: [] for key in ("model.freeze", "model.train_only") if config[key]}
    for key in ("parallel.pp", "parallel.ep"):
        if config[key] > 1:
            message = (
                f"Under {key} a stage or a group of parameters may have nothing to train, which DeepSpeed refuses."
            )
            yield Problem(message, [{key: 1}, thawed], (*thawed, key))
    tensors, aliases = own_tensors(config, draft.known_shape, survey)
    if not tensors:
        return
    for key in thawed:
        wrong = [target for target in config[key] if not named_by([target], tensors, aliases)]
        if wrong:
            yield _unmatched(key, config[key], wrong, tensors)
            return
    if not trained_tensors(config, draft.known_shape, survey):
        yield Problem("Every parameter is frozen.", [thawed])


@rule("lora-modules", keys=("lora.modules", "model.path"))
def lora_modules(draft: Draft) -> Iterator[Problem]:
    """Each entry names a module with parameters, and some layer is left for the adapters."""
    lora, survey = draft.config.lora, draft.facts.survey
    if not (lora.rank and lora.modules and survey and survey.linear_layers):
        return
    tensors, aliases = own_tensors(draft.config, draft.known_shape, survey)
    names = [name for name in tensors if name != SCORE]
    wrong = [one for one in lora.modules if not whole_modules(replace(lora, modules=(one,)), names, aliases)]
    wrong = [one for one in wrong if not (draft.config.task.has_score_head and lies_in(SCORE, [one]))]
    if wrong and names:
        yield _unmatched("lora.modules", lora.modules, wrong, names)
    elif not any(name.endswith(DOWN) for name in survey.adapter_tensors(replace(lora, experts=False))):
        yield Problem(
            "Every layer in lora.targets lies in lora.modules, so no adapter is left. model.train_only trains parts "
            "of a model without LoRA.",
            [{"lora.modules": []}],
        )


@rule("lora-experts", keys=("lora.experts", "model.path"))
def lora_experts(draft: Draft) -> Iterator[Problem]:
    """PEFT's adapter for a stack of experts has no dropout, and its two matrices hold all experts."""
    config, survey, without = draft.config, draft.facts.survey, {"lora.experts": False}
    if not (config.lora.rank and config.lora.experts):
        return
    if survey and survey.linear_layers and not survey.stacked_layers:
        yield Problem("This model has no stacked experts that PEFT can adapt.", [without])
        return
    for key, off in (("lora.dropout", 0), ("parallel.tp", 1), ("parallel.ep", 1)):
        if config[key] != off:
            yield Problem(
                f"Adapters on stacked experts do not work with {key}.", [{key: off}, without], ("lora.experts", key)
            )


@rule("lora-init-from", keys=("lora.init_from", *_LORA_KEYS))
def lora_init_from(draft: Draft) -> Iterator[Problem]:
    """An adapter goes on training with its own rank, scale and layers. Anything else would be another model."""
    config, adapter, survey = draft.config, draft.facts.adapter, draft.facts.survey
    if not adapter or draft.facts.run.saved_step:
        return
    keys = ("lora.init_from",)
    if adapter.problem or (cause := _not_plain_lora(adapter)):
        yield Problem(adapter.problem or f"This adapter is not plain LoRA: {cause}. Merge it with PEFT.", keys=keys)
        return
    if not (survey and survey.linear_layers and config.model.is_hugging_face):
        return
    if not config.task.has_score_head and (tied := untied_in(adapter, survey.aliases)):
        yield Problem(
            f"The model ties {tied[0]} to {tied[1]}, and under this adapter they differ, so one would be lost. "
            "Merge it with PEFT, set tie_word_embeddings to false in the merged config.json, and name that folder in "
            "model.path.",
            keys=keys,
        )
        return
    its_own = _keys_of(adapter, survey)
    alpha = config.lora.alpha or 2 * config.lora.rank
    if config.lora.rank != its_own["lora.rank"] or not math.isclose(alpha, its_own["lora.alpha"]):
        cause = f"it has rank {its_own['lora.rank']} and alpha {its_own['lora.alpha']:g}"
    else:
        cause = adapter_mismatch(adapter, trained_tensors(config, draft.known_shape, survey), survey.aliases)
    if cause:
        changed = {key: value for key, value in its_own.items() if value != as_stored(config[key])}
        yield Problem(
            f"The adapter does not fit this run: {cause}. Use its model and keys.", [changed] if changed else []
        )
    elif any(name.endswith(DOWN) for name in draft.facts.init_from.shapes):
        message = "The checkpoint in train.init_from has adapters too, which would replace these. Keep one of them."
        yield Problem(message, keys=(*keys, "train.init_from"))
    elif _last_part(adapter.config.get("base_model_name_or_path")) not in ("", _last_part(config.model.path)):
        yield Problem(
            f"The adapter was trained on {adapter.config['base_model_name_or_path']}. Make sure that model.path is "
            "that model.",
            keys=(*keys, "model.path"),
            severity=WARNING,
        )


def _last_part(path: object) -> str:
    return str(path or "").rstrip("/").rpartition("/")[2]


def _not_plain_lora(adapter: PeftAdapter) -> str | None:
    settings = adapter.config
    if settings.get("peft_type") != "LORA":
        return f"its peft_type is {settings.get('peft_type')}"
    if not all(isinstance(settings.get(name), int | float) and settings[name] > 0 for name in ("r", "lora_alpha")):
        return "it lacks r or lora_alpha"
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        return f"{settings['init_lora_weights']} changed the frozen weights"
    return next((f"it sets {name}" for name in _VARIANTS if settings.get(name)), None)


def _keys_of(adapter: PeftAdapter, survey: Survey) -> Changes:
    """Returns the keys that describe the adapter."""
    rank, alpha = adapter.config["r"], adapter.config["lora_alpha"]
    layers = [key.removesuffix(DOWN) for key in adapter.shapes if key.endswith(DOWN)]
    linear = [layer for layer in layers if not layer.removesuffix(".base_layer").endswith(".experts")]
    ends = sorted({layer.rpartition(".")[2] for layer in linear})
    if sum(layer.rpartition(".")[2] in ends for layer in survey.linear_layers) != len(linear):
        ends = [layer for layer in survey.linear_layers if layer in linear]
    whole = {key.rpartition(".")[0] for key in adapter.shapes if not key.endswith((DOWN, UP))}
    return {
        "lora.rank": rank,
        "lora.alpha": alpha * math.sqrt(rank) if adapter.config.get("use_rslora") else alpha,
        "lora.targets": [] if len(linear) == len(survey.linear_layers) else ends,
        "lora.experts": len(linear) < len(layers),
        "lora.modules": sorted({module.rpartition(".")[2] for module in whole}),
    }

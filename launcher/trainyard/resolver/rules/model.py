"""The model's files and dimensions."""

from collections.abc import Iterator
from typing import Any

from trainyard.errors import did_you_mean, nearest
from trainyard.host.weight_files import SAFETENSORS, leading_file
from trainyard.plan.families import DECODER_FAMILIES, decoder_gaps, family_shape, quantization_method
from trainyard.plan.shape import names_layer
from trainyard.plan.survey import PACKED, PACKED_ROUTES
from trainyard.plan.trainable import lies_in
from trainyard.resolver.draft import Draft, divisors
from trainyard.resolver.findings import ERROR, NOTE, WARNING, Problem
from trainyard.resolver.rules.rule import rule


@rule("model-path", keys=("model.kind", "model.path"))
def model_path(draft: Draft) -> Iterator[Problem]:
    """A Hugging Face model is a folder with config.json and weights, or a name that the hub knows."""
    model, found = draft.config.model, draft.facts.model
    if model.is_custom:
        return
    if found is None:
        if model.kind == "hf":
            yield Problem("model=hf needs model.path: a name on the Hugging Face hub, or a folder.")
    elif found.problem:
        yield Problem(found.problem)
    elif found.unreachable:
        yield Problem(
            f"Not checked: the model, as the hub did not serve {model.path} and it is not in the cache. "
            "Check the name and the connection, or name a folder.",
            severity=ERROR if draft.facts.launching else NOTE,
        )
    elif "model_type" not in found.config:
        yield Problem(f"{model.path} has no config.json that names a model_type, so it is not a model.")
    elif found.folder and model.pretrained and not leading_file(found.files):
        yield Problem(
            f"{model.path} holds a config, but no weights in {SAFETENSORS}. Put them there or, to train from random "
            "weights, set model.pretrained=false."
        )
    elif model.pretrained and "adapter_config.json" in found.files:
        yield Problem(
            f"{model.path} holds an adapter beside the model. transformers would load both, and this run only the "
            "model. Merge the adapter with PEFT, or move it away."
        )
    elif model.pretrained and _cannot_be_dequantised(found.config):
        yield Problem(
            f"The weights of {model.path} are quantised, and only MXFP4, block-wise fp8 and bitsandbytes' 4 bits can "
            "be read. Name the original model."
        )


def _cannot_be_dequantised(config: dict[str, Any]) -> bool:
    return bool(config.get("quantization_config")) and not quantization_method(config["quantization_config"])


@rule("decoder-takes-model", keys=("model.kind", "model.path"))
def decoder_takes_model(draft: Draft) -> Iterator[Problem]:
    """model=llama computes what the model at model.path computes in transformers, or is refused."""
    model, found = draft.config.model, draft.facts.model
    if not (model.is_built_in and found):
        return
    family = found.config.get("model_type")
    if not family:
        return
    draft.require("data.seq_len", "model.dropout")
    as_it_is = [{"model": "hf"}, {"model.kind": "hf"}]
    if family not in DECODER_FAMILIES:
        takes = ", ".join(DECODER_FAMILIES)
        yield Problem(f"{model.path} is a {family} model, and the built-in decoder takes only {takes}.", as_it_is)
    elif gaps := list(decoder_gaps(found.config, draft.config.data.seq_len)):
        yield Problem(f"{model.path} has {' and '.join(gaps)}, which the built-in decoder has not.", as_it_is)
    elif family_shape(found.config) is None:
        yield Problem(
            f"The config.json of {model.path} lacks one of the model's sizes, or has an impossible one.", as_it_is
        )
    elif found.config.get("attention_dropout") and model.dropout is None:
        yield Problem(
            f"{model.path} has dropout inside its attention. The built-in decoder has it on each layer's output, "
            "at the rate model.dropout.",
            [*as_it_is, {"model.dropout": 0}],
        )
    elif draft.was_set("model.aux_loss_weight") and not draft.shape.experts:
        yield Problem(
            f"model.aux_loss_weight has no effect here: {model.path} has no experts.",
            [{"~model.aux_loss_weight": None}],
            ("model.aux_loss_weight",),
            WARNING,
        )


@rule("model-weights", keys=("model.path", "model.pretrained"))
def model_weights(draft: Draft) -> Iterator[Problem]:
    """The files in a model's folder must be whole, and hold each tensor that its config calls for."""
    found, survey, model = draft.facts.model, draft.facts.survey, draft.config.model
    if not (found and found.folder and model.pretrained) or _cannot_be_dequantised(found.config):
        return
    if survey and survey.weights_problem:
        yield Problem(survey.weights_problem)
    elif not survey and model.is_built_in and "model_type" in found.config:
        yield Problem("Not checked: the model's weights, as transformers is not installed.", severity=NOTE)
    elif survey and survey.shape and model.is_built_in and draft.shape.tied and not survey.shape.tied:
        yield Problem(
            f"The config.json of {model.path} ties the output layer to the embedding, and its weights differ there.",
            [{"model": "hf"}],
        )


@rule("language-model", keys=("model.kind", "model.path"))
def language_model(draft: Draft) -> Iterator[Problem]:
    """transformers must build the model, and a miniature of it must train on tokens without seeing later ones."""
    survey = draft.facts.survey if draft.config.model.is_hugging_face else None
    if survey and survey.problem:
        yield Problem(survey.problem)
    elif survey and survey.untried:
        yield Problem(f"Not checked: that the model trains as a language model, as {survey.untried}.", severity=NOTE)


@rule("nested-backward", keys=("model.path", "sharding.stage"))
def nested_backward(draft: Draft) -> Iterator[Problem]:
    """Reversible layers run backward passes of their own, and DeepSpeed would take each for the end of the whole."""
    if draft.facts.survey and draft.facts.survey.nests_backward and draft.config.sharding.stage > 0:
        yield Problem(
            "This model's layers run their own backward passes, which ZeRO cannot follow.", [{"sharding.stage": 0}]
        )


@rule("unproven-family", keys=("model.path",), severity=NOTE)
def slower_route(draft: Draft) -> Iterator[Problem]:
    """Packing must change nothing that a model computes. Where it would, the model takes a slower route."""
    if draft.route in (None, PACKED):
        return
    how = "" if draft.route in PACKED_ROUTES else "gets each packed document as a row of its own, and "
    family = draft.model_settings["model_type"]
    yield Problem(f"A {family} model {how}forms its full logits. That is exact, and takes more time and memory.")


@rule("lora-added-tokens", keys=("lora.rank", "data.added_tokens"))
def lora_added_tokens(draft: Draft) -> Iterator[Problem]:
    """New tokens start with like rows in the embedding and the output layer, and only training tells them apart."""
    config = draft.config
    if not (config.lora.rank and config.data.added_tokens and config.has_effect("data.added_tokens")):
        return
    draft.require("lora.modules")
    survey = draft.facts.survey
    layers = survey.embeddings[: 1 if config.task.has_score_head else 2] if survey else []
    lacking = [layer for layer in layers if survey and not lies_in(layer, survey.whole_modules(config.lora))]
    if lacking or not (layers or config.lora.modules):
        yield Problem(
            "LoRA leaves the embedding and the output layer as they are, so it cannot learn the added tokens. "
            "Name both in lora.modules.",
            [{"lora.modules": [*config.lora.modules, *lacking]}, {"lora.rank": 0}],
        )


@rule("balancing-loss", keys=("model.balancing_loss", "model.path"))
def balancing_loss(draft: Draft) -> Iterator[Problem]:
    """The loss is the family's own, with the weight that the model's config gives it."""
    config, survey = draft.config, draft.facts.survey
    is_asked = config.has_effect("model.balancing_loss") and config.model.balancing_loss
    if is_asked and survey and survey.settings and not survey.settings.get("router_aux_loss_coef"):
        yield Problem(
            "This model has no balancing loss: its config gives no router_aux_loss_coef above 0.",
            [{"~model.balancing_loss": None}],
        )


@rule("lora-targets", keys=("lora.targets", "model.path"))
def lora_targets(draft: Draft) -> Iterator[Problem]:
    """Each target names a linear layer of the blocks. PEFT would pass over one that does not."""
    lora, layers = draft.config.lora, draft.facts.survey and draft.facts.survey.linear_layers
    if not (lora.rank and layers):
        return
    names = list(dict.fromkeys(layer.rpartition(".")[2] for layer in layers))
    if wrong := [target for target in lora.targets if not any(names_layer(target, layer) for layer in layers)]:
        meant = [nearest(target, names) if target in wrong else target for target in lora.targets]
        yield Problem(
            f"The blocks of this model have no linear layer {wrong[0]}.{did_you_mean(wrong[0], names)} "
            f"They have {', '.join(names)}. A pattern must match a whole name, such as {next(iter(layers))}.",
            [{"lora.targets": list(dict.fromkeys(filter(None, meant)))}],
        )


@rule("model-heads", keys=("model.hidden", "model.heads", "model.kv_heads"))
def model_heads(draft: Draft) -> Iterator[Problem]:
    """Heads share out the hidden width in even sizes, as rotary needs pairs. Each KV head serves equally many."""
    model = draft.config.model
    if not draft.config.has_effect("model.heads"):
        return
    if model.hidden % (2 * model.heads):
        pair = 2 * model.heads
        yield Problem(
            f"A hidden width of {model.hidden} does not give {model.heads} heads of one even size.",
            [{"model.hidden": max(1, round(model.hidden / pair)) * pair}],
            keys=("model.hidden", "model.heads"),
        )
    if model.heads % model.kv_heads:
        yield Problem(
            f"{model.heads} heads cannot be shared evenly among {model.kv_heads} KV heads.",
            [{"model.kv_heads": n} for n in reversed(divisors(model.heads)) if n < model.kv_heads],
            keys=("model.heads", "model.kv_heads"),
        )


@rule("experts-per-token", keys=("model.experts", "model.experts_per_token"))
def experts_per_token(draft: Draft) -> Iterator[Problem]:
    """A token cannot visit more experts than there are."""
    model = draft.config.model
    if draft.config.has_effect("model.experts_per_token") and model.experts_per_token > model.experts:
        yield Problem(
            f"A token cannot visit {model.experts_per_token} of {model.experts} experts.",
            [{"model.experts_per_token": model.experts}],
        )


@rule("context-length", keys=("data.seq_len",))
def context_length_holds_sequence(draft: Draft) -> Iterator[Problem]:
    """A sequence may not be longer than the model's context: its positions would not exist."""
    draft.require("model.context")
    context = draft.context_length
    if context and draft.config.data.seq_len > context:
        yield Problem(
            f"Sequences of {draft.config.data.seq_len} tokens are longer than the model's context of {context}.",
            [{"data.seq_len": context}],
            keys=("data.seq_len", "model.path" if draft.facts.model else "model.context"),
        )


@rule("tokenizer-fits-vocab", keys=("data.tokenizer", "model.vocab"))
def tokenizer_fits_vocab(draft: Draft) -> Iterator[Problem]:
    """Every token that the tokenizer can give needs a row in the embedding."""
    if not draft.config.model.is_custom and draft.tokenizer_vocab > draft.shape.vocab:
        yield Problem(
            f"The tokenizer has {draft.tokenizer_vocab:,} tokens, and the model only {draft.shape.vocab:,}. "
            "Name the model's own in data.tokenizer.",
            [{"data.tokenizer": None}, {"model.vocab": draft.tokenizer_vocab}],
        )

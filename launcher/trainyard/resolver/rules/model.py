"""The model's files and dimensions."""

from collections.abc import Iterator

from trainyard.resolver.draft import Draft, divisors
from trainyard.resolver.families import context_length
from trainyard.resolver.findings import ERROR, NOTE, Problem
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
    elif model.is_built_in:
        yield Problem("The built-in decoder takes no model.path.", [{"model": "hf"}, {"~model.path": None}])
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
    elif found.folder and model.pretrained and not any(n.endswith((".safetensors", ".bin")) for n in found.files):
        yield Problem(f"{model.path} holds a config, but no weights.", [{"model.pretrained": False}])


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
    if draft.config.model.is_custom:
        return
    context = context_length(draft.facts.model.config) if draft.facts.model else draft.shape.context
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
            f"The tokenizer has {draft.tokenizer_vocab:,} tokens, and the model only {draft.shape.vocab:,}.",
            [{"data.tokenizer": None}, {"model.vocab": draft.tokenizer_vocab}, {"data.tokenizer": "bytes"}],
        )

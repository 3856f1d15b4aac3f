"""The weights that train.init_from names."""

from collections.abc import Iterator
from pathlib import Path

from trainyard.config.overrides import format_changes
from trainyard.host.downloads import VOCABULARIES
from trainyard.plan.shape import SCORE, decoder_tensors
from trainyard.plan.trainable import freezes, had_frozen_weights, has_frozen_weights
from trainyard.resolver.choices.parent import parents_values
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import Changes, Problem
from trainyard.resolver.rules.rule import rule
from trainyard.runs.checkpoints import first_mismatch, without_output_layer
from trainyard.storage import as_stored

# With another value, the same tensors would be another model. A longer context is a choice, and so may differ.
_OF_THE_FUNCTION = ("model.heads", "model.kv_heads", "model.norm_eps", "model._target_", "train.seed")
_OTHERWISE = "or export that run and name the folder in model.path."


@rule("init-from", keys=("train.init_from",))
def init_from(draft: Draft) -> Iterator[Problem]:
    """A new run can start from a run folder's newest checkpoint, or from one checkpoint, if it is of the same model."""
    found, resumes = draft.facts.init_from, draft.facts.run.saved_step
    if resumes and not has_frozen_weights(draft.config):
        return
    if problem := found.problem or (not resumes and draft.facts.changes.problem):
        yield Problem(problem)
    elif not found.shapes:
        return
    elif cause := _other_tensors(draft) or (not resumes and _other_files(draft)):
        yield Problem(
            f"The checkpoint in train.init_from is of another model: {cause}. Leave out the model and lora keys, "
            f"which are then that run's, {_OTHERWISE}"
        )
    elif not resumes and (settings := _other_settings(draft)):
        yield Problem(
            f"The weights in train.init_from were trained with {' '.join(format_changes(settings))}, and would be "
            f"another model now. Go back to that, {_OTHERWISE}",
            [settings],
            ("train.init_from", *settings),
        )


def _other_settings(draft: Draft) -> Changes:
    config, parents = draft.config, parents_values(draft)
    kept = {name: parents[name] for name in _OF_THE_FUNCTION if name in parents and config.has_effect(name)}
    if parents.get("lora.rank") and config.lora.rank:
        kept["model.quantize"] = parents.get("model.quantize", "none")
        alpha = parents.get("lora.alpha") or 2 * parents["lora.rank"]
        if alpha != (config.lora.alpha or 2 * config.lora.rank):
            kept["lora.alpha"] = alpha
    if _rests_on_files(draft) and "model.pretrained" in parents:
        kept["model.pretrained"] = parents["model.pretrained"]
    added = parents.get("data.added_tokens") or []
    if config.data.is_built_in and list(config.data.added_tokens[: len(added)]) != added:
        kept["data.added_tokens"] = added
    return {name: value for name, value in kept.items() if value != as_stored(config[name])}


def _rests_on_files(draft: Draft) -> bool:
    return had_frozen_weights(parents_values(draft))


def _other_files(draft: Draft) -> str | None:
    changes, parents, model = draft.facts.changes, parents_values(draft), draft.facts.model
    if model and changes.of_model:
        return changes.of_model
    path, commit = parents.get("model.path"), parents.get("model.revision")
    if path and _rests_on_files(draft) and "weights" not in changes.recorded:
        is_same = Path(path).expanduser().resolve() == Path(draft.config.model.path or "").expanduser().resolve()
        if not is_same or (commit and model and commit not in (model.commit, draft.config.model.revision)):
            return f"its frozen weights are those of {path}" + (f" at {commit}" if commit else "")
    tokenizer, stored = changes.of.get("tokenizer", ""), draft.facts.init_from.plan.get("config", {})
    reads_text = draft.config.data.is_built_in and "tokens" not in (draft.config.data.kind, stored.get("data.kind"))
    if reads_text and "tokenizer" in changes.recorded and draft.tokenizer == "bytes":
        return "it has another tokenizer than bytes"
    is_edited = any(f"{name} is not" in tokenizer for name in VOCABULARIES)
    return tokenizer if reads_text and is_edited else None


def _other_tensors(draft: Draft) -> str | None:
    """Says how the checkpoint's tensors differ from the model's, as far as those are known here."""
    model, lora, survey, saved = draft.config.model, draft.config.lora, draft.facts.survey, draft.facts.init_from.shapes
    if draft.config.data.added_tokens and not draft.prepared:  # the embedding's size is not known yet
        return None
    if model.is_built_in and draft.known_shape:
        needed, allowed = decoder_tensors(draft.known_shape), {}
    elif model.is_hugging_face and survey and survey.trained:
        needed, allowed = survey.trained, survey.untrained
        if lora.rank:  # a checkpoint may hold the frozen weights, or the adapters
            needed, allowed = {}, needed | allowed | survey.adapter_tensors(lora)
    else:
        return None
    if freezes(draft.config):
        needed, allowed = {}, needed | allowed
    if draft.config.task.has_score_head:
        allowed = allowed | {SCORE: [1, draft.shape.hidden]}
        return first_mismatch(without_output_layer(saved), without_output_layer(needed), needed | allowed)
    return first_mismatch(saved, needed, needed | allowed)

"""A run that starts from another's weights is of that run's model, with no key repeated."""

import os
from typing import Any

from trainyard.config.schema import KEYS
from trainyard.plan.trainable import had_frozen_weights
from trainyard.resolver.draft import Draft, with_choices
from trainyard.storage import as_stored

INHERITED = "as in train.init_from"
# They say how a run trains, and not what its model is.
_FREE = ("model.dropout", "model.balancing_loss", "lora.dropout", "lora.init_from")
MODEL_KEYS = [name for name in KEYS if name.startswith(("model.", "lora.")) and name not in _FREE]
INHERITED_KEYS = (*MODEL_KEYS, "data.tokenizer", "data.added_tokens", "data.chat_template", "train.seed")
_PATH_KEYS = ("model.path", "data.tokenizer", "data.chat_template")
_DEFAULT_PRESET = "conf/model/tiny.yaml"


def with_parents_model(draft: Draft) -> Draft:
    if draft.facts.run.plan:
        return draft
    values, settings = parents_values(draft), draft.validated.settings
    model, parent = draft.config.model, draft.facts.init_from.plan.get("config", {})
    if "model" in settings.choices or not settings.origin("model.kind").where.startswith(_DEFAULT_PRESET):
        values = {name: values[name] for name in values if name not in settings.values}  # the user's option stands
    if model.path and model.path not in (values.get("model.path"), parent.get("model.path")):
        values.pop("model.revision", None)
    if not draft.config.data.has_messages:
        values.pop("data.chat_template", None)
    differing = {name: value for name, value in values.items() if value != as_stored(draft.config[name])}
    return with_choices(draft, differing, INHERITED)


def parents_values(draft: Draft) -> dict[str, Any]:
    """Returns those that had an effect on its model. Its paths are made to hold from this folder."""
    plan = draft.facts.init_from.plan
    if not plan:
        return {}
    stored = {name: value for name, value in plan["config"].items() if name not in plan["references"]}
    values = {name: stored[name] for name in INHERITED_KEYS if name in stored and name in plan["learning"]}
    values["data.chat_template"] = stored.get("data.chat_template")
    is_drawn = not (stored.get("model.path") and stored.get("model.pretrained"))
    if not (is_drawn and had_frozen_weights(values)):
        values.pop("train.seed", None)  # or its frozen weights were drawn from it
    for name in _PATH_KEYS:
        there = os.path.join(plan["working_dir"], values.get(name) or "")  # noqa: PTH118 - it may be a name on the hub
        if values.get(name) and plan["working_dir"] != draft.facts.machine.working_dir and os.path.exists(there):  # noqa: PTH110
            values[name] = there
    return values

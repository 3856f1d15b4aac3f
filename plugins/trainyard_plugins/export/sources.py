"""Where an export takes the files that training did not make: the run's own copies, or else the originals."""

from dataclasses import dataclass, replace
from pathlib import Path

from trainyard.config.schema import changed_config
from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.plan.trainable import has_frozen_weights
from trainyard.runs.basis import Basis, Named, other_model
from trainyard_plugins.models.weights.pretrained import model_file


@dataclass(frozen=True)
class Sources:
    model: str | None  # has config.json, and what a server reads beside it
    tokenizer: str | None  # None for bytes
    template: str | None  # as in data.chat_template

    def model_file(self, name: str) -> Path | None:
        return model_file(self.model, name) if self.model else None


def with_sources(plan: Plan) -> tuple[Plan, Sources]:
    """Refuses a model that has changed. One that is gone may not be needed, if the checkpoint has all its weights."""
    config, named = plan.config, Named.of(plan.config)
    basis = Basis(config.run.dir or "")
    copy = basis.copy_of("model")
    if change := basis.model_change(named):
        is_gone = not named.files("weights") and not (named.files("model") and basis.change("model", named))
        if not (is_gone and copy) or (has_frozen_weights(config) and config.model.pretrained):
            raise Refused(other_model(change, "name the place where they are with --model-path"))
        plan = replace(plan, config=changed_config(config, {"model.path": str(copy), "model.revision": None}))
    template = basis.trusted("template", named) or config.data.chat_template
    return plan, Sources(str(copy) if copy else named.model, basis.trusted("tokenizer", named), template)

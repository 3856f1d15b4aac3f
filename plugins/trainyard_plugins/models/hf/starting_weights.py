"""Where a transformers model's first weights come from. No rank holds more than one whole tensor of them."""

import copy
import re
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainyard.plan import Plan
from trainyard.plan.shape import SCORE
from trainyard_plugins.base.blueprint import persistent_buffers
from trainyard_plugins.base.boxes import Box, Overlaid, TensorSource
from trainyard_plugins.base.seeds import derive_seed
from trainyard_plugins.models.hf.anatomy import output_layer_names
from trainyard_plugins.models.hf.architecture import load_config, parameters_on_meta, skeleton, untie
from trainyard_plugins.models.hf.published_weights import PublishedWeights
from trainyard_plugins.models.weights.grown import grown
from trainyard_plugins.models.weights.pretrained import WeightFiles


def starting_config(plan: Plan) -> Any:
    """As in from_pretrained, an output layer that the files hold with values of its own is not tied."""
    config, asked = load_config(plan), plan.config.model
    ties = any(getattr(part, "tie_word_embeddings", False) for part in (config, config.get_text_config()))
    if not (ties and asked.pretrained):
        return config
    published = PublishedWeights(skeleton(config), WeightFiles(asked.repository or ""))
    return untie(config) if published.contradict_tying() else config


def starting_weights(model: Any, plan: Plan) -> TensorSource:
    """Returns those of a skeleton with no adapters yet, by the names of its parameters and saved buffers."""
    asked, seed = plan.config.model, plan.config.train.seed
    if not asked.pretrained:
        return RandomWeights(model, seed)
    return weights_from_files(
        model, WeightFiles(asked.repository or ""), plan.least_vocab, seed, plan.config.task.has_score_head
    )


def weights_from_files(
    model: Any, files: WeightFiles, least_vocab: int, seed: int, has_score: bool = False
) -> TensorSource:
    """Refuses files that lack a tensor, unless the family computes it. A reward model gets a new output layer."""
    published = PublishedWeights(model, files)
    buffers = persistent_buffers(model)
    shapes = {name: tuple(tensor.shape) for name, tensor in (dict(model.named_parameters()) | buffers).items()}
    optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    if has_score:
        optional = [*optional, *(f"^{name}$" for name in (SCORE, *output_layer_names(model)))]
    computed = {
        name
        for name in shapes
        if published.shape(name) is None and (name in buffers or any(re.search(pattern, name) for pattern in optional))
    }
    stored = {name: shape for name, shape in shapes.items() if name not in computed}
    return Overlaid(computed, RandomWeights(model, seed), grown(published, stored, least_vocab))


class RandomWeights:
    """The family's own initialisation, one parameter at a time, each from the seed and its name."""

    def __init__(self, model: Any, seed: int) -> None:
        self.model_class, self.config, self.seed = type(model), copy.deepcopy(model.config), seed

    @cached_property
    def model(self) -> Any:
        with torch.random.fork_rng(devices=[]), parameters_on_meta():
            torch.default_generator.manual_seed(derive_seed(self.seed, "buffers"))
            return self.model_class(self.config)

    def read(self, name: str, box: Box) -> Tensor:
        path, _, leaf = name.rpartition(".")
        owner = self.model.get_submodule(path)
        if not (placeholder := getattr(owner, leaf)).is_meta:  # a buffer
            return placeholder[box.slices()]
        values = torch.full(placeholder.shape, torch.nan)
        setattr(owner, leaf, nn.Parameter(values))
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(derive_seed(self.seed, name))
            self._initialise(self.model, self.model, path.split(".") if path else [])
        setattr(owner, leaf, placeholder)
        return (self._whole_model[name] if values.isnan().any() else values)[box.slices()]

    def _initialise(self, model: Any, module: nn.Module, path: list[str]) -> None:
        """Children first, as in transformers: a block may draw again what its layer has drawn."""
        model = module if isinstance(module, PreTrainedModel) else model
        if path:
            self._initialise(model, module.get_submodule(path[0]), path[1:])
        model._init_weights(module)

    @cached_property
    def _whole_model(self) -> dict[str, Tensor]:
        """Serves a parameter that only its module's constructor gives a value."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(self.seed, "weights"))
            return self.model_class(self.config).state_dict()

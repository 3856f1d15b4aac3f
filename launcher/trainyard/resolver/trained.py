"""The parameters that a run trains, as far as the check knows them."""

import math

from trainyard.config.schema import Config
from trainyard.plan.groups import first_match, is_block_matrix, takes_muon
from trainyard.plan.shape import SCORE, Shape, decoder_aliases, decoder_tensors
from trainyard.plan.survey import Survey
from trainyard.plan.trainable import Aliases, freezes, frozen_names
from trainyard.runs.checkpoints import without_output_layer

Tensors = dict[str, list[int]]  # shapes, by name


def trained_tensors(config: Config, shape: Shape | None, survey: Survey | None) -> Tensors:
    """The result is empty if they are not known, as for a model of the user's."""
    if config.lora.rank and config.model.is_hugging_face and survey:
        return _with_score(config, shape, survey.adapter_tensors(config.lora))
    tensors, aliases = own_tensors(config, shape, survey)
    frozen = frozen_names(config, tensors, aliases)
    return {name: size for name, size in tensors.items() if name not in frozen}


def own_tensors(config: Config, shape: Shape | None, survey: Survey | None) -> tuple[Tensors, Aliases]:
    """Returns those of the model itself, frozen or not, and the further names of those that are tied."""
    tensors, aliases = {}, {}
    if config.model.is_built_in and shape:
        tensors, aliases = decoder_tensors(shape), decoder_aliases(shape)
    elif config.model.is_hugging_face and survey:
        tensors, aliases = survey.trained, survey.aliases
    return _with_score(config, shape, tensors), {} if config.task.has_score_head else aliases


def _with_score(config: Config, shape: Shape | None, tensors: Tensors) -> Tensors:
    if tensors and shape and config.task.has_score_head:
        return {name: tensors[name] for name in without_output_layer(tensors)} | {SCORE: [1, shape.hidden]}
    return tensors


def quantized_parameters(config: Config, survey: Survey | None) -> int:
    return survey.quantized_parameters(config.lora) if survey and config.model.quantize != "none" else 0


def quantized_experts(config: Config, survey: Survey | None) -> int:
    return survey.quantized_experts(config.lora) if survey and config.model.quantize != "none" else 0


def trained_share(config: Config, shape: Shape | None, survey: Survey | None) -> float:
    """Returns the share of the model's parameters that model.freeze and model.train_only leave to train."""
    if not freezes(config):
        return 1.0
    whole = sum(map(math.prod, own_tensors(config, shape, survey)[0].values()))
    return sum(map(math.prod, trained_tensors(config, shape, survey).values())) / whole if whole else 1.0


def muon_tensors(config: Config, trained: Tensors) -> Tensors:
    return {
        name: shape
        for name, shape in trained.items()
        if takes_muon(first_match(config.optimizer.groups, name), shape, is_block_matrix(name, shape))
    }

"""Finds the matrices of a user's model that lie between its embeddings and its output layer."""

import re
from collections.abc import Sequence

from torch import nn

from trainyard.plan.groups import has_matrices

_TABLE = re.compile("emb|pos|token|bias")  # in the name of a bare parameter that is added, and not multiplied by
_NOT_LINEAR = (nn.Embedding, nn.EmbeddingBag, nn.modules.conv._ConvNd, nn.LayerNorm, nn.RMSNorm)


def hidden_matrices(model: nn.Module, layers: Sequence[nn.Module]) -> set[str]:
    """Returns their names. `layers` are the model's parts in the order of their calls, if it lists them."""
    modules = [module for layer in layers or [model] for module in layer.modules()]
    outer = set(_output_layer(modules))
    for module in modules:
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(module, _NOT_LINEAR) or _TABLE.search(name):
                outer.add(parameter)
    matrices = ((name, parameter) for name, parameter in model.named_parameters() if has_matrices(parameter.shape))
    return {name for name, parameter in matrices if parameter not in outer}


def _output_layer(modules: Sequence[nn.Module]) -> list[nn.Parameter]:
    """It is the last linear layer with an output for each token. Without tokens, it is the last of all."""
    linear = [module for module in modules if isinstance(module, nn.Linear)]
    vocab = next((module.num_embeddings for module in modules if isinstance(module, nn.Embedding)), None)
    candidates = [layer for layer in linear if layer.out_features == vocab] or linear
    return list(candidates[-1].parameters()) if candidates else []

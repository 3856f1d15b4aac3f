"""Gives trained tensors the names and the form that they have in the files at model.path."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from trainyard.errors import Refused, RunFailed
from trainyard.plan import Plan
from trainyard_plugins.base.dtypes import DTYPES
from trainyard_plugins.models.hf.architecture import read_config
from trainyard_plugins.models.hf.published_weights import PublishedWeights
from trainyard_plugins.models.weights.pretrained import WeightFiles

Named = Iterator[tuple[str, Tensor]]


class DefaultForm:
    """The form in which transformers saves the family. It serves where there are no files to follow."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def stored(self, blocks: Iterable[dict[str, Tensor]]) -> Named:
        for tensors in blocks:
            yield from revert_weight_conversion(self.model, tensors).items()

    def untouched(self) -> Named:
        """Yields what the files hold beside the model that trains, such as a tower or a draft head."""
        yield from ()


class PublishedForm(DefaultForm):
    def __init__(self, model: Any, files: WeightFiles) -> None:
        self.model, self.files, self.published = model, files, PublishedWeights(model, files)
        # As after from_pretrained: only what was done to these files is undone.
        model._weight_conversions = [entry for entry in self.published.table if entry.was_used()]

    def stored(self, blocks: Iterable[dict[str, Tensor]]) -> Named:
        for tensors in blocks:
            rearranged = {}
            for name, tensor in tensors.items():
                if self.published.shape(name) is not None and not self.published.keys_of(name):
                    rearranged[name] = tensor
                for key in self.published.keys_of(name):
                    yield key, tensor
            for key, tensor in revert_weight_conversion(self.model, rearranged).items():
                yield self._in_files(key), tensor

    def _in_files(self, key: str) -> str:
        """transformers adds or removes the base model's prefix as it loads, and does not undo that."""
        prefix = f"{self.model.base_model_prefix}."
        for candidate in (key, prefix + key, key.removeprefix(prefix)):
            if candidate in self.files.shapes:
                return candidate
        raise RunFailed(f"transformers would save {key}, which the files at model.path do not have.")

    def untouched(self) -> Named:
        for key in self.published.unused:
            yield key, self.files.read_whole(key)


def published_files(plan: Plan) -> WeightFiles | None:
    """Returns None if the run started from no files, or if they are gone. A checkpoint may be enough."""
    asked = plan.config.model
    if not (asked.repository and asked.pretrained):
        return None
    try:
        return WeightFiles(asked.repository)
    except Refused:
        return None


def published_dtypes(plan: Plan) -> tuple[str, dict[str, str]]:
    """Returns the format of most of the pretrained weights, and each tensor that is kept in a wider one."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    files = published_files(plan)
    if files is None:
        return names.get(read_config(plan.config.model.repository or "").dtype, "fp32"), {}
    stored = {name: names[dtype] for name, dtype in files.dtypes().items() if dtype in names}
    elements = Counter[str]()
    for name, shape in files.shapes.items():
        elements[stored.get(name, "bf16")] += math.prod(shape)  # quantised weights are computed in bf16
    usual = max(elements, key=elements.__getitem__)
    return usual, {name: dtype for name, dtype in stored.items() if dtype == "fp32" != usual}

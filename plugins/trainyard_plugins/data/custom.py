"""The user's own dataset: anything with a length and items."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import default_collate

from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.registry import call_plugin, load_plugin
from trainyard_plugins.base.batch import Batch
from trainyard_plugins.base.seeds import seed_generators
from trainyard_plugins.data.pair_rows import PairRows
from trainyard_plugins.data.samples import Samples


class DatasetSamples(Samples):
    """An item is a mapping of tensors, or a pair that becomes `inputs` and `labels`."""

    def __init__(self, dataset: Any, name: str) -> None:
        if not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__") or len(dataset) == 0:
            raise Refused(f"The dataset {name} must have __len__ and __getitem__, and at least one item.")
        self.dataset: Any = dataset
        self.name = name
        held_out = getattr(dataset, "held_out", None)
        self.held_out = None if held_out is None else DatasetSamples(held_out, f"{name}.held_out")

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        items = [self._item(index, seed) for index in indices]
        return {field: self._stacked(field, items) for field in items[0]}

    def _item(self, index: int, seed: int) -> Mapping[str, Any]:
        seed_generators(seed, index)
        item = self.dataset[index]
        if isinstance(item, tuple | list) and len(item) == 2:
            return {"inputs": item[0], "labels": item[1]}
        if not isinstance(item, Mapping):
            raise Refused(
                f"Item {index} of {self.name} is a {type(item).__name__}. "
                "Give a dict of tensors, or a pair of inputs and labels."
            )
        return item

    def _stacked(self, field: str, items: Sequence[Mapping[str, Any]]) -> torch.Tensor:
        try:
            stacked = default_collate([item[field] for item in items])
        except (KeyError, RuntimeError, TypeError):
            stacked = None
        if not isinstance(stacked, torch.Tensor):
            raise Refused(
                f"The items of {self.name} cannot be stacked in their field {field}. "
                "Make it a number, an array or a tensor of one shape in every item, or leave it out."
            )
        return stacked


def load_samples(plan: Plan) -> Samples:
    """A subclass of Samples is made from the Plan. Any other plugin is made from data.args, and gives items."""
    asked = plan.config.data
    seed_generators("dataset")  # not the run's seed: runs that are compared must hold out the same items
    plugin: Any = load_plugin("datasets", asked.kind, asked._target_)
    if Samples in getattr(plugin, "__mro__", ()):
        samples = plugin(plan)
        if asked.is_built_in and plan.data and plan.data.images:
            from trainyard_plugins.data.images.loading import WithImages  # transformers is an extra

            samples = WithImages(samples, plan)
        is_pairs = asked.is_built_in and asked.kind == "preference"
        return PairRows(samples, plan.data.pad_token) if is_pairs and plan.data else samples
    return DatasetSamples(
        call_plugin("datasets", asked.kind, asked._target_, **asked.args), asked._target_ or asked.kind
    )


def dataset_length(kind: str, target: str | None, args: dict[str, Any]) -> dict[str, object]:
    """Answers the launcher, which needs it for train.epochs."""
    seed_generators("dataset")
    try:
        dataset = call_plugin("datasets", kind, target, **args)
    except Refused as error:
        return {"problem": str(error)}
    if not isinstance(dataset, Sized) or len(dataset) == 0:
        return {"problem": f"The dataset {target or kind} must have __len__, and at least one item."}
    return {"samples": len(dataset)}

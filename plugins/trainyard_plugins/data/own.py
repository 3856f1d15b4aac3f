"""The user's own dataset: anything with a length and items."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

from torch.utils.data import default_collate

from trainyard.errors import Refused
from trainyard.registry import call_plugin, load_plugin, takes
from trainyard.resolver.plan import Plan
from trainyard_plugins.data.order import Samples
from trainyard_plugins.tasks import Batch


class DatasetSamples:
    """An item is a mapping of tensors, or a pair that becomes `inputs` and `labels`."""

    def __init__(self, dataset: Any, name: str) -> None:
        if not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__") or len(dataset) == 0:
            raise Refused(f"The dataset {name} must have __len__ and __getitem__, and at least one item.")
        self.dataset: Any = dataset
        held_out = getattr(dataset, "held_out", None)
        self.held_out = None if held_out is None else DatasetSamples(held_out, f"{name}.held_out")

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, indices: Sequence[int]) -> Batch:
        stacked = default_collate([self.dataset[index] for index in indices])
        return dict(stacked) if isinstance(stacked, Mapping) else dict(zip(("inputs", "labels"), stacked, strict=True))


def load_samples(plan: Plan) -> Samples:
    """A data plugin is made from the plan and gives batches, or is made from data.args and gives items."""
    asked = plan.config.data
    if takes(plugin := load_plugin("datasets", asked.kind, asked._target_), "plan"):
        return plugin(plan)
    return DatasetSamples(
        call_plugin("datasets", asked.kind, asked._target_, **asked.args), asked._target_ or asked.kind
    )

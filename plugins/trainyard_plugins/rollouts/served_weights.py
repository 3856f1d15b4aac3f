"""Writes the weights of a running job as an export, for a server to load."""

from pathlib import Path
from typing import Any

from torch import Tensor

from trainyard.errors import RunFailed, TrainyardError
from trainyard.plan import Plan
from trainyard_plugins.base.boxes import Box
from trainyard_plugins.base.heartbeat import beat
from trainyard_plugins.base.mesh import Axis
from trainyard_plugins.data.source import Weights
from trainyard_plugins.export.hugging_face import write_model
from trainyard_plugins.export.shards import Converter
from trainyard_plugins.export.sources import with_sources

SHARD_BYTES = 2 << 30


def sends_adapter(plan: Plan) -> bool:
    """Says whether the model is the one at model.path with plain adapters. Any other is sent whole."""
    model, lora = plan.config.model, plan.config.lora
    is_published = model.pretrained and model.quantize == "none" and not plan.config.train.init_from
    return bool(lora.rank and is_published and not (lora.modules or lora.experts))


class _AsCheckpoint:
    """On the first rank. It tells the others which tensor to bring next."""

    path = "the model"

    def __init__(self, weights: Weights, ranks: Axis) -> None:
        self.weights, self.ranks = weights, ranks
        self.shapes = weights.shapes | {name: tuple(buffer.shape) for name, buffer in weights.buffers.items()}

    def read(self, kind: str, name: str, box: Box) -> Tensor:
        return self.read_whole(kind, name)[box.slices()]

    def read_whole(self, _kind: str, name: str) -> Tensor:
        if name in self.weights.buffers:
            return self.weights.buffers[name].cpu()
        beat("writing weights for the server", is_long=True)
        self.ranks.gather(name)
        return self.weights.whole(name).cpu()


def write_weights(plan: Plan, weights: Weights, folder: Path, ranks: Axis) -> None:
    """A collective."""
    checkpoint: Any = _AsCheckpoint(weights, ranks)
    problem = None
    if ranks.rank == 0:
        try:
            folder.mkdir(parents=True)
            plan, sources = with_sources(plan)
            converter = Converter(plan.config.precision.dtype)
            write_model(plan, sources, [checkpoint], folder, converter, sends_adapter(plan), SHARD_BYTES)
        except (OSError, TrainyardError) as error:
            problem = f"The weights for rollout.server could not be written to {folder}: {error}"
        ranks.gather(None)
    else:
        while name := ranks.gather(None)[0]:
            beat("writing weights for the server", is_long=True)
            weights.whole(name)
    if problem := ranks.gather(problem)[0]:
        raise RunFailed(problem)

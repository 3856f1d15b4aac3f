"""Runs a model with its tower on packed rows. The family itself puts the images among the tokens, and places them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainyard_plugins.base.batch import FILLER, MARKED, PIXELS, Batch, DeviceBatch, on_host
from trainyard_plugins.models.attention import Documents
from trainyard_plugins.models.hf.attention import masks_followed


def has_images(batch: Batch) -> bool:
    return any(name.startswith(PIXELS) for name in batch)


@contextmanager
def seeing(model: Any, inputs: dict[str, Any], batch: Batch) -> Iterator[dict[str, Any]]:
    """Gives the model's inputs with the images. All rows become one, and a filler is its last document."""
    host, tokens = on_host(batch), inputs["input_ids"].flatten()
    filler = batch.get(FILLER, tokens[:0])
    positions = torch.cat([host["position_ids"].flatten(), torch.arange(len(filler))])[None]
    placed, tokens = DeviceBatch({"position_ids": positions}, tokens.device), torch.cat([tokens, filler])[None]
    mask = F.pad(inputs["attention_mask"].flatten(), (0, len(filler)), value=True)[None]
    own = {"input_ids": tokens, "attention_mask": mask.long(), "documents": Documents.of(placed), "use_cache": False}
    for name, value in batch.items():
        if name.startswith(PIXELS):
            own[name.removeprefix(PIXELS)] = value
        elif name.startswith(MARKED):
            own[name.removeprefix(MARKED)] = torch.isin(tokens, value).long()

    def from_each_start(_decoder: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """A family that gives images several axes has counted on through the row."""
        given, plain = named.get("position_ids"), placed["position_ids"]
        starts = torch.arange(plain.shape[1], device=plain.device) - plain[0]
        return arguments, named | {"position_ids": plain if given is None else given - given[..., starts]}

    with model.get_decoder().register_forward_pre_hook(from_each_start, with_kwargs=True), masks_followed():
        yield own


def in_rows(values: Tensor, rows: torch.Size) -> Tensor:
    """Undoes that for a result with a vector for each token."""
    return values if values.shape[:2] == rows else values[0, : rows.numel()].unflatten(0, rows)

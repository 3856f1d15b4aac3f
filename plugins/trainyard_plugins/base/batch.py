"""A micro-batch, and its way to the device."""

import torch
from torch import Tensor

IGNORED = -100  # the label of a token that does not count
Batch = dict[str, Tensor]
# The fields about images have no rows. PIXELS and MARKED go before one of the model's arguments: for the pixels of
# all documents, and for the tokens at which that argument is 1. FILLER has the tokens of an image that is in no row.
OF_IMAGES = "images/"
PIXELS, MARKED, FILLER, IMAGE_SAMPLES = (OF_IMAGES + name for name in ("pixels/", "marked/", "filler", "samples"))


class DeviceBatch(Batch):
    """A batch on the device that remembers its host copy, where counts and bounds can be read without a wait."""

    def __init__(self, host: Batch, device: torch.device) -> None:
        super().__init__({name: send(tensor, device) for name, tensor in host.items()})
        self.host = host


class CachedBatch(Batch):
    """A batch whose attention goes through a cache of keys and values."""

    def __init__(self, fields: Batch, cache: object) -> None:
        super().__init__(fields)
        self.cache = cache


def on_host(batch: Batch) -> Batch:
    return batch.host if isinstance(batch, DeviceBatch) else batch


def with_positions(batch: Batch, tokens: Tensor) -> Batch:
    """Returns a batch that has `position_ids`. Where the data gives none, each row is one document."""
    if "position_ids" in batch:
        return batch
    return DeviceBatch({"position_ids": torch.arange(tokens.shape[1]).repeat(len(tokens), 1)}, tokens.device)


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns the tensor in memory from which `device` can fetch it while the host goes on."""
    return tensor.pin_memory() if device.type == "cuda" and not tensor.is_cuda else tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    return pinned(tensor, device).to(device, non_blocking=True)

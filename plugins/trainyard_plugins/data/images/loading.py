"""Gives rows the pixels of their images, which threads decode a step ahead."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import torch

from trainyard.errors import RunFailed
from trainyard.host.cores import usable_cores
from trainyard.host.hub import tokenizer_name
from trainyard.plan import Plan
from trainyard_plugins.base.batch import FILLER, IMAGE_SAMPLES, Batch
from trainyard_plugins.base.dtypes import DTYPES
from trainyard_plugins.data.images.decoding import BadImage, decode, read_file
from trainyard_plugins.data.images.processor import Processor
from trainyard_plugins.data.notes import WHERE
from trainyard_plugins.data.rows import Rows

MOST_THREADS, FILLER_SIDE = 8, 64


class WithImages(Rows):
    def __init__(self, rows: Rows, plan: Plan, processor: Processor | None = None) -> None:
        vars(self).update(vars(rows))
        config = plan.config
        self.processor = processor or Processor(
            tokenizer_name(config), config.data.max_pixels, config.data.added_tokens
        )
        self.dtype, self.micro_size = DTYPES[config.precision.weights], plan.batch.micro_size
        # Ranks that gather or reduce the tower's weights together must all run it.
        self.fills = plan.world_size > 1 and bool(config.sharding.stage == 3 or config.model.train_vision)
        self._threads = ThreadPoolExecutor(max(1, min(MOST_THREADS, usable_cores() // plan.procs_per_node)), "images")
        self._ahead: dict[tuple[int, ...], Future[Batch]] = {}
        if isinstance(rows.held_out, Rows):
            self.held_out = WithImages(rows.held_out, plan, self.processor)

    def images_of(self, index: int) -> list[list[Any]]:
        """Returns those of each of a sample's documents."""
        note = self.note(index)
        documents = zip(note.get("images", ()), note.get(WHERE, ()), strict=True)
        return [list(map(_image, digests, sources)) for digests, sources in documents]

    def expect(self, indices: Iterable[int]) -> None:
        """It is told of a step whose pixels may be here already, and of the next."""
        waiting = list(indices)
        batches = (tuple(waiting[at : at + self.micro_size]) for at in range(0, len(waiting), self.micro_size))
        self._ahead = {some: self._ahead.get(some) or self._threads.submit(self._pixels, some) for some in batches}

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        ahead = self._ahead.get(tuple(indices))
        return super().batch(indices, seed) | (ahead.result() if ahead else self._pixels(indices))

    def _pixels(self, indices: Sequence[int]) -> Batch:
        images = [some for index in indices for some in self.images_of(index) if some]
        if not images:
            return self._filler if self.fills else {}
        return self.processor.fields(images, self.dtype)[0] | {IMAGE_SAMPLES: torch.tensor(indices)}

    @cached_property
    def _filler(self) -> Batch:
        from PIL import Image

        fields, tokens = self.processor.fields([[Image.new("RGB", (FILLER_SIDE, FILLER_SIDE), "red")]], self.dtype)
        return fields | {FILLER: tokens}


def _image(digest: str, source: dict[str, str]) -> Any:
    try:
        content = read_file(source["path"]) if "path" in source else base64.b64decode(source["base64"])
        if hashlib.sha256(content).hexdigest() != digest:
            raise BadImage("has changed since the data was prepared. Put it back, and resume.")
        return decode(content)
    except BadImage as error:
        raise RunFailed(f"{source['place']}: the image {source.get('path', '')} {error}") from None

"""Gives one document its images, as the processor makes them for that document alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainyard.plan import Plan
from trainyard_plugins.base.batch import IMAGE_SAMPLES, MARKED, PIXELS, Batch
from trainyard_plugins.data.custom import load_samples


class PlainImages:
    def __init__(self, plan: Plan) -> None:
        samples: Any = load_samples(plan) if plan.data and plan.data.images else None
        self.rows = getattr(samples, "rows", samples)  # pairs have theirs inside

    def of_documents(self, batch: Batch, count: int) -> list[list[Any]]:
        if IMAGE_SAMPLES not in batch:
            return [[]] * count
        found: list[list[Any]] = []
        for index, positions in zip(batch[IMAGE_SAMPLES].tolist(), batch["position_ids"], strict=True):
            own, documents = self.rows.images_of(index), int((positions == 0).sum())
            found += [*own, *[[]] * documents][:documents]
        return found

    def arguments(self, tokens: Tensor, images: Sequence[Any]) -> dict[str, Tensor]:
        fields = self.rows.processor.fields([images], torch.float32)[0] if images else {}
        marked = {name: torch.isin(tokens, ids).long()[None] for name, ids in fields.items() if name.startswith(MARKED)}
        return {name.removeprefix(PIXELS).removeprefix(MARKED): value for name, value in (fields | marked).items()}

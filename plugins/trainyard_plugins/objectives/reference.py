"""The reference's log-probabilities of pairs. They are those of the starting weights, computed once and kept."""

import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor

from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.runs.checkpoints import REFERENCE
from trainyard.storage import content_checksum, drafting, file_checksum
from trainyard_plugins.base.batch import Batch
from trainyard_plugins.data.order import evaluation_rounds
from trainyard_plugins.data.pair_rows import PairRows
from trainyard_plugins.data.rows import checksums_file
from trainyard_plugins.data.source import BatchSource, Preparation, SourceContext
from trainyard_plugins.objectives.objective import Prediction

VERSION = 1
SAVE_SECONDS = 60
# Of a document's log-probability. Another layout rounds otherwise, and other weights differ by far more.
TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 3e-2, "fp8": 1e-1}


Known = dict[int, np.ndarray]  # for a row, the log-probability of each of its documents


class WithReference(BatchSource):
    """Adds the field `reference`, which holds each document's value at its scored token."""

    def __init__(self, context: SourceContext, log_probs: Callable[[Prediction, Batch], Tensor]) -> None:
        super().__init__(context)
        self.log_probs = log_probs
        self.known: dict[Any, Known] = {}  # by the samples: those of training, and the held-out ones

    def fields(self, batch: Batch, samples: Any, indices: Sequence[int]) -> Batch:
        values = np.concatenate([self.known[samples][samples.rows.row_of(index)] for index in indices])
        return {
            "reference": torch.zeros(batch["scored"].shape).masked_scatter(batch["scored"], torch.from_numpy(values))
        }

    def prepare(self, preparation: Preparation) -> bool:
        file = _File(self.plan, preparation.folder if self.mesh.world.rank == 0 else None)
        parts = list(filter(None, dict.fromkeys((self.samples, self.samples.held_out))))
        self.known = dict(zip(parts, self.mesh.host_world.gather(file.read(parts))[0], strict=True))
        if preparation.resumes and not self._missing(preparation.batches):  # it has some only if it was extended
            return True
        with preparation.starting_weights():
            if not self._is_of_these_weights():
                if preparation.resumes:
                    raise Refused(
                        "This run needs its reference for more pairs, and the weights at model.path or train.init_from "
                        "are no longer those that it started from. Put them back, or keep the steps and held-out data."
                    )
                self.known = {part: {} for part in parts}
            return self._complete(file, preparation)

    def _missing(self, batches: int) -> list[tuple[PairRows, list[int]]]:
        """Returns a sample for each unknown row that is held out, or is in the first global `batches`."""
        found, numbers = [], range(self.plan.course.number, batches)
        for part, known in self.known.items():
            indices: Sequence[int] = range(len(part))
            if part is not self.samples.held_out and len(numbers) * self.plan.batch.global_size < len(part):
                indices = [index for number in numbers for index in self.order.batch(number)]
            by_row = {part.rows.row_of(index): index for index in indices}
            found.append((part, [index for row, index in by_row.items() if row not in known]))
        return [(part, indices) for part, indices in found if indices]

    def _complete(self, file: "_File", preparation: Preparation) -> bool:
        missing, saved = self._missing(preparation.batches), time.monotonic()
        if not missing:
            return True
        done, total = 0, sum(len(rows) for _, rows in missing)
        preparation.say(f"Computing the reference's log-probabilities for {total:,} sequences.")
        batch, size = self.mesh.batch, self.plan.batch.micro_size
        for part, indices in missing:
            for places, _ in evaluation_rounds(len(indices), size, batch.size, batch.rank):
                found = self._compute(part, [[indices[place] for place in micro] for micro in places])
                done += len(found.keys() - self.known[part].keys())
                self.known[part] |= found
                if any(self.mesh.host_world.gather(preparation.wants_to_stop())):
                    file.write(self.known)
                    return False
                if time.monotonic() - saved > SAVE_SECONDS:  # a job that is cut short goes on from here
                    file.write(self.known)
                    preparation.say(f"The reference has {done:,} of {total:,} sequences.")
                    saved = time.monotonic()
        file.write(self.known)
        return True

    def _compute(self, part: Any, micro_batches: Sequence[Sequence[int]]) -> Known:
        """Returns the values that all ranks have found."""
        batches, mine = [part.batch(indices) for indices in micro_batches], Known()
        for indices, batch, values in zip(micro_batches, batches, self.predict(batches, self.log_probs), strict=True):
            by_row = values.flatten().split(batch["scored"].sum(1).tolist())
            mine |= {part.rows.row_of(index): row.numpy() for index, row in zip(indices, by_row, strict=True)}
        gathered = self.mesh.host_world.gather(mine if self.mesh.reports_loss and self.mesh.is_last_stage else {})
        return {row: values for found in gathered for row, values in found.items()}

    def _is_of_these_weights(self) -> bool:
        """Computes one of the known rows again."""
        (part, known), precision = next(iter(self.known.items())), self.plan.config.precision
        index = next((index for index in range(len(part)) if part.rows.row_of(index) in known), None)
        if index is None:
            return True
        ((row, values),) = self._compute(part, [[index]]).items()
        tolerance = TOLERANCES[precision.dtype if precision.fp8 == "none" else "fp8"]
        return np.allclose(values, known[row], rtol=tolerance, atol=tolerance)


class _File:
    """Keeps the values in the run folder, if there is one."""

    def __init__(self, plan: Plan, folder: Path | None) -> None:
        self.path = folder and folder / REFERENCE
        self.start = content_checksum({name: value for name, value in plan.learning.items() if _decides_start(name)})

    def read(self, parts: Sequence[Any]) -> list[Known]:
        """A file that is missing, damaged or of another start gives nothing, and its values are computed again."""
        about, arrays = None, {}
        if self.path:
            with suppress(OSError, SafetensorError), safe_open(self.path, "np") as file:
                about, arrays = file.metadata(), {name: file.get_tensor(name) for name in file.offset_keys()}
        found: list[Known] = [{} for _ in parts]
        if about == self._about(arrays):
            for name, known in zip(_names(parts), found, strict=True):
                if f"{name}/rows" in arrays:
                    values = np.split(arrays[f"{name}/log_probs"], arrays[f"{name}/ends"][:-1])
                    known.update(zip(arrays[f"{name}/rows"].tolist(), values, strict=True))
        return found

    def write(self, parts: dict[Any, Known]) -> None:
        if not self.path:
            return
        arrays = {}
        for name, known in zip(_names(parts), parts.values(), strict=True):
            if known:
                arrays[f"{name}/rows"] = np.array(list(known), np.int64)
                arrays[f"{name}/ends"] = np.cumsum([len(values) for values in known.values()])
                arrays[f"{name}/log_probs"] = np.concatenate(list(known.values()))
        with drafting(self.path) as draft:
            draft.write_bytes(save(arrays, self._about(arrays)))

    def _about(self, arrays: dict[str, np.ndarray]) -> dict[str, str]:
        checksum = zlib.crc32(b"".join(name.encode() + arrays[name].tobytes() for name in sorted(arrays)))
        return {"version": str(VERSION), "start": str(self.start), "checksum": str(checksum)}


def _names(parts: Iterable[PairRows]) -> list[str]:
    """Held-out data may change with a resume, so each part is stored under the checksum of its rows."""
    return [f"{file_checksum(checksums_file(part.rows.parts[0].path))}.{number}" for number, part in enumerate(parts)]


def _decides_start(name: str) -> bool:
    return name.startswith(("model.", "lora.", "precision.")) or name in ("train.init_from", "train.seed")

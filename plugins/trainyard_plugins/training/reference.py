"""The reference's log-probabilities for DPO. They are those of the starting weights, computed once and kept."""

import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.runs.checkpoints import REFERENCE
from trainyard.storage import content_checksum, file_checksum, flush_to_disk
from trainyard_plugins.base.batch import Batch, PairBatch
from trainyard_plugins.base.mesh import Mesh
from trainyard_plugins.data.order import evaluation_rounds, sample_indices
from trainyard_plugins.data.pair_rows import PairRows
from trainyard_plugins.data.rows import checksums_file

VERSION = 1
SAVE_SECONDS = 60
# Of a document's log-probability. Another layout rounds otherwise, and other weights differ by far more.
TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 3e-2, "fp8": 1e-1}


class ReferencePass:
    """Its methods are collectives. `forward` runs micro-batches through the network, without gradients."""

    def __init__(
        self,
        plan: Plan,
        mesh: Mesh,
        samples: PairRows,
        forward: Callable[[Sequence[Batch]], float],
        run: Path | None,
        resumes: bool,
    ) -> None:
        self.plan, self.mesh, self.samples, self.forward = plan, mesh, samples, forward
        self.path = run and run / REFERENCE
        parts = [part for part in dict.fromkeys((samples, samples.held_out)) if isinstance(part, PairRows)]
        # Held-out data may change with a resume, so each part is stored under the checksum of its rows.
        self.parts = {
            str(file_checksum(checksums_file(part.rows.path))) + f".{n}": part for n, part in enumerate(parts)
        }
        self.start = str(
            content_checksum({name: plan.learning[name] for name in plan.learning if _decides_start(name)})
        )
        self.resumes = resumes
        for name, stored in mesh.host_world.gather(self._read() if mesh.world.rank == 0 else None)[0].items():
            self.parts[name].reference = stored

    def missing(self, batches: int) -> list[tuple[PairRows, list[int]]]:
        """Returns a sample for each unknown row that is held out, or is in the first global `batches`."""
        found = []
        for part in self.parts.values():
            indices: Sequence[int] = range(len(part))
            if part is not self.samples.held_out and batches * self.plan.batch.global_size < len(part):
                indices = sample_indices(
                    self.plan.config.train.seed, len(part), range(batches * self.plan.batch.global_size)
                )
            by_row = {part.rows.row_of(index): index for index in indices}
            found.append((part, [index for row, index in by_row.items() if row not in part.reference]))
        return [(part, indices) for part, indices in found if indices]

    def complete(self, batches: int, notify: Callable[[str], None], wants_to_stop: Callable[[], bool]) -> bool:
        """The network must have the starting weights. Returns False if a rank asked to stop first."""
        if not self._is_of_these_weights():
            if self.resumes:
                raise Refused(
                    "This run needs its reference for more pairs, and the weights at model.path or train.init_from are "
                    "no longer those that it started from. Put them back, or keep the steps and the held-out data."
                )
            for part in self.parts.values():
                part.reference = {}
        missing, saved = self.missing(batches), time.monotonic()
        done, total = 0, sum(len(rows) for _, rows in missing)
        if missing:
            notify(f"Computing the reference's log-probabilities for {total:,} sequences.")
        batch, size = self.mesh.batch, self.plan.batch.micro_size
        for part, indices in missing:
            for places, _ in evaluation_rounds(len(indices), size, batch.size, batch.rank):
                found = self._compute(part, [[indices[place] for place in micro] for micro in places])
                done += len(found.keys() - part.reference.keys())
                part.reference |= found
                if any(self.mesh.host_world.gather(wants_to_stop())):
                    self._write()
                    return False
                if time.monotonic() - saved > SAVE_SECONDS:  # a job that is cut short goes on from here
                    self._write()
                    notify(f"The reference has {done:,} of {total:,} sequences.")
                    saved = time.monotonic()
        if missing:
            self._write()
        return True

    def _compute(self, part: PairRows, micro_batches: Sequence[Sequence[int]]) -> dict[int, np.ndarray]:
        """Returns the values that all ranks have found, by row."""
        batches: list[PairBatch] = [part.batch(indices) for indices in micro_batches]
        self.forward(batches)
        mine: dict[int, np.ndarray] = {}
        for indices, batch in zip(micro_batches, batches, strict=True):
            if batch.log_probs is not None and self.mesh.reports_loss:
                by_row = batch.log_probs.cpu().flatten().split(batch["scored"].sum(1).tolist())
                mine |= {part.rows.row_of(index): row.numpy() for index, row in zip(indices, by_row, strict=True)}
        return {row: values for found in self.mesh.host_world.gather(mine) for row, values in found.items()}

    def _is_of_these_weights(self) -> bool:
        """Computes one of the known rows again."""
        part, precision = self.samples, self.plan.config.precision
        index = next((index for index in range(len(part)) if part.rows.row_of(index) in part.reference), None)
        if index is None:
            return True
        ((row, values),) = self._compute(part, [[index]]).items()
        tolerance = TOLERANCES[precision.dtype if precision.fp8 == "none" else "fp8"]
        return np.allclose(values, part.reference[row], rtol=tolerance, atol=tolerance)

    def _read(self) -> dict[str, dict[int, np.ndarray]]:
        """A file that is missing, damaged or of another start gives nothing, and its values are computed again."""
        if not self.path:
            return {}
        try:
            with safe_open(self.path, "np") as file:
                about, arrays = file.metadata(), {name: file.get_tensor(name) for name in file.offset_keys()}
        except (OSError, SafetensorError):
            return {}
        if about != self._about(arrays):
            return {}
        stored = {}
        for name in self.parts:
            if f"{name}/rows" in arrays:
                values = np.split(arrays[f"{name}/log_probs"], arrays[f"{name}/ends"][:-1])
                stored[name] = dict(zip(arrays[f"{name}/rows"].tolist(), values, strict=True))
        return stored

    def _about(self, arrays: dict[str, np.ndarray]) -> dict[str, str]:
        checksum = zlib.crc32(b"".join(name.encode() + arrays[name].tobytes() for name in sorted(arrays)))
        return {"version": str(VERSION), "start": self.start, "checksum": str(checksum)}

    def _write(self) -> None:
        if not self.path or self.mesh.world.rank != 0:
            return
        arrays = {}
        for name, part in self.parts.items():
            if part.reference:
                arrays[f"{name}/rows"] = np.array(list(part.reference), np.int64)
                arrays[f"{name}/ends"] = np.cumsum([len(values) for values in part.reference.values()])
                arrays[f"{name}/log_probs"] = np.concatenate(list(part.reference.values()))
        draft = self.path.with_name(f".{REFERENCE}")
        draft.write_bytes(save(arrays, self._about(arrays)))
        flush_to_disk(draft)
        draft.replace(self.path)


def _decides_start(name: str) -> bool:
    return name.startswith(("model.", "lora.", "precision.")) or name in ("train.init_from", "train.seed")

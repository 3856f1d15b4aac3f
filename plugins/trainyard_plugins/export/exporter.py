"""Fills a new folder from a checkpoint."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from trainyard.errors import Refused, RunFailed
from trainyard.plan import Plan
from trainyard.storage import move_folder
from trainyard_plugins.checkpoints.reader import BUFFER, Checkpoint
from trainyard_plugins.checkpoints.resume import open_named
from trainyard_plugins.export.averages import mean_of
from trainyard_plugins.export.card import model_card
from trainyard_plugins.export.loading import load_line, server_remarks
from trainyard_plugins.export.shards import Converter, write_shards
from trainyard_plugins.export.sources import with_sources
from trainyard_plugins.training.unsplit import unsplit_model


@dataclass(frozen=True)
class Exported:
    step: int
    steps: list[int]  # of all that were averaged
    parameters: int
    dtype: str
    load_with: str
    remarks: list[str]  # what a server will refuse


def export(
    plan: Plan, saved: Sequence[Path], out: Path, dtype: str | None, adapter: bool, shard_bytes: int
) -> Exported:
    """Writes the mean of `saved`. The paths are absolute: the Plan's own start where the run was started."""
    try:
        with plan.in_working_dir(), _filling(out) as draft:
            plan, sources = with_sources(plan)
            checkpoints = list(map(open_named, saved))
            converted = Converter(dtype) if dtype else _as_in_source(plan, adapter)
            if plan.config.model.is_custom:
                write_shards(draft, converted(_own_tensors(plan, checkpoints)), shard_bytes)
                parameters = converted.elements
                load_with = f"safetensors.torch.load_file on each file in {out}, then your model's load_state_dict"
            else:
                from trainyard_plugins.export.hugging_face import write_model

                parameters = write_model(plan, sources, checkpoints, draft, converted, adapter, shard_bytes)
                load_with = load_line(plan, out, adapter)
            steps = [checkpoint.progress["step"] for checkpoint in checkpoints]
            (draft / "README.md").write_text(model_card(plan, steps, adapter), encoding="utf-8")
    except (OSError, SafetensorError) as error:
        raise RunFailed(f"The export to {out} failed, and was removed: {error}.") from error
    return Exported(steps[0], steps, parameters, converted.dtype, load_with, server_remarks(plan, adapter))


def _as_in_source(plan: Plan, adapter: bool) -> Converter:
    if adapter or not (plan.config.model.repository and plan.config.model.pretrained):  # PEFT keeps adapters in fp32
        return Converter("fp32")
    from trainyard_plugins.export.published_form import published_dtypes  # transformers is an extra

    return Converter(*published_dtypes(plan))


@contextmanager
def _filling(out: Path) -> Iterator[Path]:
    """The files appear in `out` once all are whole, and the config that marks a model comes last."""
    is_new, draft = not out.exists(), out / ".unfinished-export"
    draft.mkdir(parents=True)
    try:
        yield draft
        if others := [path.name for path in out.iterdir() if path != draft]:
            raise Refused(f"{others[0]} appeared in {out} during the export. Name a new or empty folder.")
        for file in sorted(draft.iterdir(), key=lambda path: path.name in ("config.json", "adapter_config.json")):
            (move_folder if file.is_dir() else Path.rename)(file, out / file.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new:
            with suppress(OSError):  # it holds the export
                out.rmdir()


def _own_tensors(plan: Plan, checkpoints: Sequence[Checkpoint]) -> Iterator[tuple[str, Tensor]]:
    """The model is built again for its frozen parameters, which no checkpoint holds."""
    blueprints, sources = zip(*(unsplit_model(plan, checkpoint) for checkpoint in checkpoints), strict=True)
    for part in blueprints[0].placements.values():
        yield part.name, mean_of(weights.read(part.name, part.box) for weights in sources)
    for name in blueprints[0].buffers:
        yield name, checkpoints[0].read_whole(BUFFER, name)

"""What a rank does for `trainyard eval`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.runs.folder import RunFolder
from trainyard.storage import read_json, write_json
from trainyard_plugins.base.mesh import build_mesh
from trainyard_plugins.checkpoints.resume import open_named
from trainyard_plugins.training.sampling import SampleAnswers
from trainyard_plugins.training.trainer import Trainer


def job(plan: Plan, folder: RunFolder, _wants_to_stop: Callable[[], bool]) -> None:
    mesh, asked = build_mesh(plan.parallel, plan.device), read_json(folder.path / "asked.json")
    path = asked["checkpoint"]
    trainer = Trainer(plan, open_named(Path(path), mesh.host) if path else None)
    if not trainer.samples.held_out:
        if path and not asked["takes_all"]:
            raise Refused("This run has no held-out data. Name some in data.eval_path.")
        trainer.samples.held_out = trainer.samples  # nothing of it is trained on here
    trainer.prepare(folder.path, steps=0)
    metrics: dict[str, Any] = {"step": trainer.steps_done, **trainer.held_out_metrics()}
    if plan.config.train.sample_prompts:
        metrics["samples"] = SampleAnswers(trainer).answers()
    if mesh.world.rank == 0:
        write_json(folder.path / "result.json", metrics)

"""Times a layout: a short run on the user's own cluster, which saves and tracks nothing."""

import hashlib
import io
import shutil
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

from trainyard.clusters.torchrun import torchrun_command
from trainyard.config.overrides import run_dir_override
from trainyard.config.sections.tracking import TrackerConfig
from trainyard.jobs.train import launch
from trainyard.launch.start import check_and_prepare
from trainyard.plan import Plan
from trainyard.resolver.checker import Checker
from trainyard.resolver.draft import Draft
from trainyard.runs import journal
from trainyard.runs.folder import DEFAULT_PARENT, RunFolder, State


@dataclass(frozen=True)
class Measurement:
    seconds: float | None = None  # of the median step, once warm
    peak_bytes: int | None = None  # on rank 0
    error: str | None = None
    state: State = "finished"


def trial_folder(draft: Draft, overrides: Sequence[str], steps: int) -> RunFolder:
    """It lies beside the run's own, where the nodes can see it. The same trial always gets the same one."""
    config = draft.config
    parent = RunFolder(config.run.dir).path.parent if config.run.dir else Path(DEFAULT_PARENT)
    digest = hashlib.sha256(ascii((config, list(overrides), steps)).encode()).hexdigest()
    return RunFolder(parent / f"measure-{digest[:10]}")


def measure(checker: Checker, overrides: Sequence[str], folder: RunFolder, steps: int, stream: TextIO) -> Measurement:
    """A trial that has finished in this folder is not run again."""
    if folder.read_status().get("state") != "finished":
        report = check_and_prepare(checker, [*overrides, run_dir_override(folder.path), "checkpoint.store=null"])
        if report.plan is None:
            return Measurement(error=report.causes, state="failed")
        result = launch(replace(report, plan=_trial(report.plan, steps)), ["trainyard", "train"], io.StringIO())
        if result.state == "prepared":
            print(f"Start this on each node:\n\n  {torchrun_command(report.plan, folder)}\n", file=stream)
        if result.state != "finished":
            return Measurement(error=result.error, state=result.state)
    warm = [journal.record_of(folder.metrics, step) for step in range(steps // 3 + 1, steps + 1)]
    records = [record for record in warm if record]
    if not records:
        return Measurement(error=f"{folder.metrics} has lost its steps.", state="failed")
    return Measurement(statistics.median(each["step_seconds"] for each in records), records[-1]["peak_memory_bytes"])


def _trial(plan: Plan, steps: int) -> Plan:
    config = plan.config
    train = replace(config.train, eval_every=0, evals_per_epoch=0, patience=None, sample_prompts=())
    config = replace(
        config,
        train=replace(train, profile_step=None, callbacks=(), on_spike="warn"),
        checkpoint=replace(config.checkpoint, every=0, minutes=0, per_epoch=0, keep_every=0),
        cluster=replace(config.cluster, max_restarts=0),
        tracker=TrackerConfig(),
    )
    data = plan.data and replace(plan.data, held_out_samples=0)
    # A trial that fails says so. In another layout it would time something else.
    return replace(
        plan,
        config=config,
        data=data,
        steps=steps,
        keeps_result=False,
        course=replace(plan.course, number=0),
        fallbacks=[],
        chosen={},
    )


def remove_trial(folder: RunFolder) -> None:
    shutil.rmtree(folder.path, ignore_errors=True)

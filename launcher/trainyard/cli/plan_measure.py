"""`plan --measure`: runs the best layouts for some steps, ranks them by that, and keeps what it learns."""

import math
import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import NamedTuple

from trainyard.cli.options import command_words, make_checker, print_json
from trainyard.config.overrides import merge_overrides
from trainyard.errors import Refused, RunFailed
from trainyard.planner.measuring import Measurement, measure, remove_trial, trial_folder
from trainyard.planner.table import Listed, layout_json, table
from trainyard.resolver.draft import Draft
from trainyard.resolver.estimates.fitting import Measured, fit
from trainyard.resolver.estimates.hardware import Hardware, assumed_hardware
from trainyard.resolver.estimates.step_time import efforts, slowest_stage
from trainyard.resolver.facts.timing import Calibration, calibration_file, store_calibration
from trainyard.units import format_amount, format_bytes

# How far one constant, and the speed of the whole machine, may well be off, as logarithms.
SPREAD, SHARED_SPREAD = 0.3, 1.0


class Trial(NamedTuple):
    listed: Listed
    overrides: list[str]
    found: Measurement


def measure_layouts(layouts: Sequence[Listed], draft: Draft, overrides: list[str], arguments: Namespace) -> int:
    hardware = assumed_hardware(draft)
    trials = _run_trials(layouts, draft, overrides, arguments)
    timed = [trial for trial in trials if trial.found.seconds]
    if not timed:
        raise RunFailed(f"No layout ran. The first failed so: {trials[0].found.error}")
    trials.sort(key=lambda trial: trial.found.seconds or math.inf)
    kept_in, remark = _keep(timed, hardware, draft)
    if arguments.json:
        print(remark, file=sys.stderr)
        listed = [layout_json(trial.listed) | _measured_json(trial.found) for trial in trials]
        print_json(
            {"ok": True, "times_are_estimates_for": hardware.gpu.name, "calibration": kept_in, "layouts": listed}
        )
        return 0
    print(f"Layouts on {draft.world_size} x {hardware.gpu.name}, by their measured time:\n")
    print(table([trial.listed for trial in trials], [_cells(trial.found, draft) for trial in trials]))
    for trial in trials[len(timed) :]:
        print(f"\n{shlex.join(trial.listed.overrides) or 'The layout as it is'}: {trial.found.error}")
    command = shlex.join(["trainyard", "train", *command_words(arguments)[2:], *trials[0].overrides])
    print(f"\n{remark} The fastest:\n\n  {command}")
    return 0


def _run_trials(layouts: Sequence[Listed], draft: Draft, overrides: list[str], arguments: Namespace) -> list[Trial]:
    trials, finished, steps = [], [], arguments.steps
    for number, listed in enumerate(layouts, 1):
        changes = listed.overrides
        applied = merge_overrides(overrides, changes)
        folder = trial_folder(draft, applied, steps)
        what = shlex.join(changes) or "the layout as it is"
        print(f"Timing {number} of {len(layouts)}, {steps} steps in {folder.path}: {what}", file=sys.stderr, flush=True)
        found = measure(make_checker(arguments, launching=True), applied, folder, steps, sys.stderr)
        if found.state not in ("finished", "failed", "prepared"):
            raise RunFailed(f"The trial in {folder.path} is {found.state}. The same command goes on from there.")
        trials.append(Trial(listed, applied, found))
        if found.state == "finished":
            finished.append(folder)
    if any(trial.found.state == "prepared" for trial in trials):
        raise RunFailed("Run the torchrun commands above, one after another, and then this command again.")
    for folder in finished:  # one that failed keeps its logs
        remove_trial(folder)
    return trials


def _keep(timed: Sequence[Trial], hardware: Hardware, draft: Draft) -> tuple[str | None, str]:
    """Stores the constants that fit these runs. Returns their file, if there is one, and a sentence that says so."""
    if draft.device == "cuda" and not (hardware.has_figures or draft.runs_here):
        return None, "Nothing was kept for later checks: set cluster.gpu to say which GPU this is."
    runs = [Measured(efforts(trial.listed.layout.work, hardware.gpu), trial.found.seconds or 0) for trial in timed]
    constants = fit(runs, hardware.constants, SPREAD, SHARED_SPREAD)
    error = max(abs(slowest_stage(run.stages, constants).total / run.seconds - 1) for run in runs)
    earlier = hardware.calibration.runs if hardware.calibration else 0
    path = calibration_file(draft.config.check.calibration)
    try:
        store_calibration(path, hardware.name, Calibration(constants, earlier + len(runs), error))
    except (OSError, Refused) as refusal:
        return None, f"Nothing was kept for later checks: {refusal}"
    return str(path), f"Later checks for {hardware.name} use what was measured, from {path}."


def _measured_json(found: Measurement) -> dict[str, object]:
    return {"measured_step_seconds": found.seconds, "measured_peak_bytes": found.peak_bytes, "error": found.error}


def _cells(found: Measurement, draft: Draft) -> dict[str, str]:
    peak = "peak tensors" if draft.device == "cuda" else "peak of process"
    return {
        "measured": format_amount(found.seconds) if found.seconds else "failed",
        peak: format_bytes(found.peak_bytes) if found.peak_bytes else "",
    }

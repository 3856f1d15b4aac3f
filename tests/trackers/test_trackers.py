"""Against the real libraries: W&B offline, MLflow on local files."""

import json
import math
import os
import struct
import sys
import threading

import pytest

from tests.support.commands import losses, succeeded, trainyard, wait_until
from tests.support.plans import SMALL, plan_for
from trainyard import check
from trainyard.runs.folder import RunFolder
from trainyard_plugins.trackers import Tracking

SECRET = "hunter2-is-the-password"


@pytest.fixture(autouse=True)
def nothing_leaves_this_machine(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true", "SECRET": SECRET}
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    settings |= {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def launch(folder, steps, *overrides, loss=1.0):
    """Feeds a tracker these steps, and gives its warnings."""
    folder.mkdir(exist_ok=True)
    plan = plan_for(*SMALL, "train.steps=5", "data.cache_dir=${oc.env:SECRET}", *overrides)
    warnings = []
    tracking = Tracking(plan, RunFolder(folder), steps[0] - 1, warnings.append)
    for step in steps:
        evaluated = {"eval_loss": 0.5} if step == 5 else {}
        tracking.after_step({"step": step, "loss": loss / step, "grad_norm": math.inf, "skipped": False, **evaluated})
    tracking.finish()
    return warnings


def stop_and_resume(folder, *overrides):
    """Step 3 comes after the last checkpoint, and so runs twice."""
    assert launch(folder, [1, 2, 3], *overrides) == []
    assert launch(folder, [3, 4, 5], *overrides, "checkpoint.keep=7") == []


def bytes_under(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


def scalars(folder, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(name)]


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    stop_and_resume(run := tmp_path / "run", "tracker=tensorboard")

    assert scalars(run, "loss") == [(step, pytest.approx(1 / step)) for step in range(1, 6)]
    assert scalars(run, "eval_loss") == [(5, 0.5)]
    assert b"${oc.env:SECRET}" in bytes_under(run)
    assert SECRET.encode() not in bytes_under(run)


def test_mlflow_continues_the_same_run(tmp_path):
    from mlflow import MlflowClient

    stop_and_resume(tmp_path / "run", "tracker=mlflow", "tracker.project=study", "tracker.uri=store")

    client = MlflowClient((tmp_path / "store").as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("study").experiment_id])
    history = client.get_metric_history(run.info.run_id, "loss")
    assert [(metric.step, metric.value) for metric in history] == [(step, 1 / step) for step in range(1, 6)]
    assert (run.info.run_name, run.info.status) == ("run", "FINISHED")
    assert (run.data.params["data.cache_dir"], run.data.tags["resumed.checkpoint.keep"]) == ("${oc.env:SECRET}", "7")
    assert SECRET.encode() not in bytes_under(tmp_path / "store")


def wandb_records(path):
    """An offline run is a LevelDB log: blocks of chunks, each with a header of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (room := -at % 32768) in range(1, 7):
            at += room
            continue
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last of several
            yield Record.FromString(pending)
            pending = b""


def test_wandb_continues_the_same_run(tmp_path):
    stop_and_resume(run := tmp_path / "run", "tracker=wandb", "tracker.name=first", "+tracker.args.tags=[trial]")

    records = [record for path in sorted(run.glob("wandb/offline-*/*.wandb")) for record in wandb_records(path)]
    starts = {(r.run.run_id, r.run.display_name, r.run.project, *r.run.tags) for r in records if r.HasField("run")}
    steps = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert starts == {(json.loads((run / "tracker.json").read_text())["id"], "first", "trainyard", "trial")}
    assert [(step["step"], step["loss"]) for step in steps] == [(step, 1 / step) for step in (1, 2, 3, 3, 4, 5)]
    assert b"${oc.env:SECRET}" in bytes_under(run)
    assert SECRET.encode() not in bytes_under(run)


class Unreliable:
    """A tracker of the user's, which fails as it is told to."""

    seen = None
    released = threading.Event()

    def __init__(self, run, fails, token=""):
        self.fails, Unreliable.seen = fails, []
        if fails == "start" or (fails == "first start" and not (run.folder / "tried").exists()):
            (run.folder / "tried").touch()
            sys.exit(f"the token {token} is wrong")

    def log(self, step, metrics):
        if self.fails == "log" and step < 3:
            raise ConnectionError("no answer")
        if self.fails == "hang":
            self.released.wait()
        self.seen.append(step)

    def close(self, outcome):
        self.seen.append(outcome)


def unreliable(fails):
    return [f"tracker._target_={__name__}.Unreliable", f"+tracker.args.fails={fails}"]


def test_a_tracker_that_cannot_start_warns_without_the_secret(tmp_path):
    (warning,) = launch(tmp_path / "run", [1, 2], *unreliable("start"), "+tracker.args.token=${oc.env:SECRET}")

    assert warning.startswith("The tracker could not start (SystemExit: the token *** is wrong)")


def test_one_that_starts_later_gets_every_step(tmp_path, monkeypatch):
    monkeypatch.setattr("trainyard_plugins.trackers.tracking.FIRST_PAUSE_SECONDS", 0)
    warnings = []
    tracking = Tracking(plan_for(*SMALL, *unreliable("'first start'")), RunFolder(tmp_path), 0, warnings.append)
    tracking.after_step({"step": 1, "loss": 1.0})

    wait_until(lambda: warnings)
    tracking.finish()

    assert Unreliable.seen == [1, "stopped"]


def test_a_tracker_that_fails_for_a_while_warns_once_and_goes_on(tmp_path):
    (warning,) = launch(tmp_path / "run", [1, 2, 3, 4], *unreliable("log"))

    assert "ConnectionError: no answer" in warning
    assert Unreliable.seen == [3, 4, "stopped"]


def test_a_tracker_that_hangs_holds_up_neither_the_steps_nor_the_end(tmp_path):
    (warning,) = launch(tmp_path / "run", [1, 2], *unreliable("hang"), "tracker.timeout_seconds=0.1")
    Unreliable.released.set()

    assert "did not finish within 0.1 s" in warning


def test_a_run_that_fails_is_marked_so(tmp_path):
    tracking = Tracking(plan_for(*SMALL, *unreliable("never")), RunFolder(tmp_path), 0, pytest.fail)
    tracking.after_step({"step": 1, "loss": 1.0})

    tracking.abort()

    assert Unreliable.seen == [1, "failed"]


@pytest.mark.parametrize("kind", ["tensorboard", "wandb", "mlflow"])
def test_a_missing_library_is_refused_with_the_install_command(monkeypatch, kind):
    monkeypatch.setitem(sys.modules, kind, None)

    (error,) = check([f"tracker={kind}"]).errors

    assert f"Run: pip install '{kind}" in error.message and error.message.count(">=") == 1


def test_mistyped_and_idle_tracker_keys_are_reported():
    (error,) = check(["tracker.kind=wanbd"]).errors

    assert error.fix == ["tracker.kind=wandb"]
    assert [finding.keys for finding in check(["tracker=wandb", "tracker.uri=a"]).findings] == [["tracker.uri"]]


@pytest.mark.slow
def test_a_real_run_on_two_ranks_is_tracked_once(tmp_path):
    run = tmp_path / "run"
    for steps in (2, 4):
        overrides = ["tracker=tensorboard", "cluster.procs_per_node=2", f"train.steps={steps}", f"run.dir={run}"]
        succeeded(trainyard("train", *SMALL, *overrides))

    assert scalars(run, "loss") == [(step, pytest.approx(loss)) for step, loss in enumerate(losses(run), 1)]

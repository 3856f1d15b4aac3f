"""The same command again, after whatever happened to the run."""

import json
import os
import resource
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.commands import losses, metrics, start, succeeded, trainyard, wait_until
from tests.support.plans import SMALL
from trainyard import check
from trainyard.errors import Refused
from trainyard.plan.data import SAMPLE
from trainyard.runs.checkpoints import list_checkpoints
from trainyard_plugins.base.mesh import Axis
from trainyard_plugins.checkpoints.resume import newest_intact

STEPS = 30  # the sample has about 170 sequences of this length, so an epoch ends near step 15
RUN = [*SMALL, "cluster.procs_per_node=2", "sharding.stage=2", f"train.steps={STEPS}", "optimizer.lr=3e-3"]
RUN += ["data=text", f"data.path={SAMPLE}", "data.seq_len=48", "checkpoint.every=2", "schedule.warmup_steps=4"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    succeeded(trainyard("train", *RUN, f"run.dir={folder}"))
    return folder


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def saved_steps(folder):
    return [saved.step for saved in list_checkpoints(folder / "checkpoints")]


def kill_all_when(condition, folder):
    """Freezes every process of the run, and kills them if the condition still holds."""
    with start("train", *RUN, f"run.dir={folder}") as launcher:
        wait_until(lambda: len(metrics(folder)) > 0 and len(psutil.Process(launcher.pid).children(True)) >= 3)
        family = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]

        def send(number):
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

        while launcher.poll() is None:
            if condition():
                send(signal.SIGSTOP)
                if condition():
                    send(signal.SIGKILL)
                    break
                send(signal.SIGCONT)
        assert launcher.wait() == -signal.SIGKILL


def test_the_run_folder_holds_what_ran(unbroken):
    names = {"step", "loss", "grad_norm", "lr", "loss_scale", "skipped", "tokens_per_second", "optimizer_seconds"}
    environment = json.loads((unbroken / "environment.json").read_text())

    assert [record["step"] for record in metrics(unbroken)] == list(range(1, STEPS + 1))
    assert all(names | {"mfu", "peak_memory_bytes"} <= set(record) for record in metrics(unbroken))
    assert (environment["kernel"], environment["backend"]) == ("cpu", "gloo")
    assert {"trainyard", "torch", "deepspeed"} <= set(environment["packages"])
    assert saved_steps(unbroken) == [28, 30]
    assert all((unbroken / "logs" / f"rank-{rank}.log").exists() for rank in (0, 1))
    assert check(config_dir=unbroken).plan.learning == check(RUN).plan.learning


@pytest.mark.slow
@pytest.mark.cold
def test_killed_during_a_save_and_past_an_epoch_it_has_the_losses_of_an_unbroken_run(unbroken, tmp_path):
    per_epoch = json.loads((unbroken / "plan.json").read_text())["data"]["samples"] / 12

    kill_all_when(lambda: saved_steps(tmp_path) and any(tmp_path.glob("checkpoints/.draft-*/*")), tmp_path)
    kill_all_when(lambda: saved_steps(tmp_path)[-1:] > [per_epoch] and len(metrics(tmp_path)) % 2, tmp_path)
    assert per_epoch < saved_steps(tmp_path)[-1] < STEPS
    result = succeeded(trainyard("train", *RUN, f"run.dir={tmp_path}"))

    assert "Resuming after step" in result.stdout
    assert [(r["step"], r["loss"], r["lr"]) for r in metrics(tmp_path)] == [
        (r["step"], r["loss"], r["lr"]) for r in metrics(unbroken)
    ]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-00000028", "step-00000030"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("rank-00001.safetensors", flip_a_bit),
        pytest.param("rank-00000.safetensors", Path.unlink, marks=pytest.mark.slow),
        pytest.param("manifest.json", flip_a_bit, marks=pytest.mark.slow),
    ],
)
def test_a_damaged_checkpoint_is_noticed_and_the_one_before_it_used(unbroken, copy, file, damage):
    damage(copy / "checkpoints" / "step-00000030" / file)

    result = succeeded(trainyard("train", *RUN, "cluster.procs_per_node=3", "sharding.stage=3", f"run.dir={copy}"))

    assert f"is damaged: {file}" in result.stdout and "Resuming after step 28" in result.stdout
    assert losses(copy) == pytest.approx(losses(unbroken), rel=1e-4)
    assert len(list(copy.glob("checkpoints/damaged-*"))) == 1
    assert "is deprecated" not in (copy / "logs" / "rank-0.log").read_text()  # at stage 3 it would be, at every step


@pytest.mark.slow
def test_with_no_whole_checkpoint_it_does_not_start_over(unbroken, copy):
    for path in copy.glob("checkpoints/*/rank-00000.safetensors"):
        flip_a_bit(path)

    result = trainyard("train", *RUN, f"run.dir={copy}")

    assert result.returncode == 2 and "No whole checkpoint is left" in result.stdout
    with pytest.raises(Refused, match="No whole checkpoint is left"):  # the check leaves large ones to the ranks
        newest_intact(copy / "checkpoints", Axis(), print)
    assert saved_steps(copy) == [28, 30] and losses(copy) == losses(unbroken)


def assert_nothing_is_lost(result, unbroken, copy):
    assert result.returncode == 1
    assert "could not be written" in result.stderr and "Traceback" not in result.stderr
    assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == ["step-00000028", "step-00000030"]
    for path in unbroken.glob("checkpoints/*/*"):
        assert (copy / path.relative_to(unbroken)).read_bytes() == path.read_bytes()


@pytest.mark.slow
@pytest.mark.cold
def test_a_save_that_fails_loses_no_earlier_checkpoint_and_the_run_goes_on_later(unbroken, copy):
    longer = ["train", *RUN, "train.steps=33", "checkpoint.keep=1", f"run.dir={copy}"]

    result = trainyard(*longer, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))

    assert_nothing_is_lost(result, unbroken, copy)
    succeeded(trainyard(*longer))
    assert [record["step"] for record in metrics(copy)] == list(range(1, 34))
    assert saved_steps(copy) == [33]


@pytest.mark.slow
def test_a_full_disk_loses_no_earlier_checkpoint(unbroken, copy):
    used = sum(path.stat().st_size for path in unbroken.glob("checkpoints/*/*"))
    disk = copy / "checkpoints"
    mounted = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={used + 100_000}", "tmpfs", disk], capture_output=True
    )
    if mounted.returncode and not os.environ.get("CI"):
        pytest.skip("mounting a small disk takes root")
    mounted.check_returncode()
    try:
        shutil.copytree(unbroken / "checkpoints", disk, dirs_exist_ok=True)
        result = trainyard("train", *RUN, "train.steps=33", "checkpoint.keep=1", f"run.dir={copy}")
        assert "No space left" in result.stderr
        assert_nothing_is_lost(result, unbroken, copy)
    finally:
        subprocess.run(["umount", disk], check=True)


@pytest.mark.parametrize(
    "change",
    ["optimizer.lr=1e-4", "batch.global_size=24", "model.layers=3", "train.seed=1", "precision=bf16", "data.seq_len=8"],
)
def test_a_change_that_would_make_the_resume_wrong_is_refused(unbroken, change):
    asked = [*RUN, f"run.dir={unbroken}", change]

    (finding,) = check(asked).errors

    assert finding.rule == "resume-matches"
    assert any(key.startswith(change.partition("=")[0]) for key in finding.keys)
    may_branch = change.startswith(("optimizer.lr", "batch."))
    assert ("train.branch_from=" if may_branch else "train.init_from=") in finding.message
    assert check([*asked, *finding.fix]).ok


@pytest.mark.parametrize(
    "change",
    [
        "train.steps=99",
        "train.epochs=5",
        "sharding.stage=0",
        "parallel.tp=2",
        "batch.micro_size=1",
        "checkpoint.keep=9",
    ],
)
def test_the_layout_and_the_length_may_change(unbroken, change):
    assert check([*RUN, f"run.dir={unbroken}", change]).ok


def test_other_text_is_refused(copy, tmp_path):
    (text := tmp_path / "book.txt").write_text("Another story altogether. " * 40)

    result = trainyard("train", *RUN, f"data.path={text}", f"run.dir={copy}")

    assert result.returncode == 2 and "its tokens were others" in result.stdout


@pytest.mark.parametrize(
    "file", ["plan.json", pytest.param("checkpoints/step-00000030/manifest.json", marks=pytest.mark.slow)]
)
def test_a_newer_format_is_refused(copy, file):
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | {"version": 99}))

    result = trainyard("train", *RUN, "train.steps=31", f"run.dir={copy}")

    assert result.returncode == 2
    assert "format version 99" in result.stdout + result.stderr
    assert saved_steps(copy) == [28, 30]

"""Signals, and ranks that fail. Every process here is a real one."""

import json
import os
import pty
import signal
import subprocess
import threading
from contextlib import suppress

import pytest

from tests.support.commands import COMMAND, losses, succeeded, trainyard, wait_until
from tests.support.scene import (
    PATIENCE,
    SECRET,
    STEPS,
    command_lines,
    files_that_hold,
    unbroken_losses,
    with_secret,
)
from trainyard.host.cores import usable_cores
from trainyard.runs.folder import RunFolder
from trainyard.runs.lock import FolderLock

TWO_RANKS = "cluster.procs_per_node=2"


def status_of(scene):
    return json.loads(succeeded(trainyard("status", scene.run, "--json")).stdout)


@pytest.mark.slow
def test_a_live_run_keeps_its_folder_and_secrets_and_ctrl_c_saves_it(scene, start):
    words = [*scene.words, TWO_RANKS, "cluster.env.TOKEN=${oc.env:MY_TOKEN}"]
    environment = {name: value for name, value in with_secret().items() if name != "OMP_NUM_THREADS"}
    scene.ask("hold")
    launcher = start("train", *words, env=environment, start_new_session=True)
    scene.wait_until_held(launcher)

    second = trainyard("train", *words, env=environment)
    assert second.returncode == 2
    assert f"in use by process {launcher.pid}" in second.stderr
    assert status_of(scene)["state"] == "running"
    assert [scene.seen_by(rank)["threads"] for rank in (0, 1)] == [max(1, usable_cores() // 2)] * 2
    assert scene.seen_by(1)["environment"]["TOKEN"] == SECRET
    assert not [line for line in command_lines() if SECRET in " ".join(line)]

    os.killpg(launcher.pid, signal.SIGINT)  # as a terminal sends it
    output, errors = launcher.communicate(timeout=PATIENCE)

    assert launcher.returncode == 130, errors
    assert scene.checkpoints()[-1] == len(losses(scene.run)) < STEPS
    assert f"Stopped at step {scene.checkpoints()[-1]}" in output
    assert f"step  1/{STEPS}  loss " in output
    assert not {"\033", "\r"} & set(output)
    assert errors == ""
    assert not files_that_hold(SECRET, scene.run)
    assert not scene.processes()


@pytest.mark.slow
def test_on_a_terminal_there_is_one_display_and_sigterm_saves(scene):
    ours, theirs = pty.openpty()
    shown = []

    def read_all():
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown.append(chunk)

    scene.ask("hold")
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([*COMMAND, "train", *scene.words], stdout=theirs, stderr=theirs, env=environment) as launcher:
        os.close(theirs)
        (reader := threading.Thread(target=read_all)).start()
        try:
            scene.wait_until_held(launcher)
            wait_until(lambda: b"tokens/s" in b"".join(shown))
        finally:
            launcher.terminate()
    reader.join()
    os.close(ours)

    assert launcher.returncode == 143
    assert scene.checkpoints()[-1] == len(losses(scene.run)) < STEPS
    lines = b"".join(shown).decode().split("\r\n")
    lines.remove(next(line for line in lines if "A step takes" in line))
    advice = sum("This run is slow" in line for line in lines)  # as it is on a busy machine
    assert len([line for line in lines if "tokens/s" in line]) <= 2 + advice  # redrawn in place, around each message
    assert not [line for line in lines if "DeepSpeed" in line or "norm before" in line]


def test_a_rank_that_raises_ends_all_with_its_own_error_and_no_restart(scene):
    scene.ask("raise")

    failed = trainyard("train", *scene.words, TWO_RANKS, "cluster.max_restarts=2")

    assert failed.returncode == 1
    assert failed.stderr.startswith("error: Rank 1 failed with ValueError: the real cause")
    assert "Traceback" not in failed.stderr
    assert "Restart" not in failed.stdout
    assert not scene.processes()
    assert "the real cause" in status_of(scene)["error"]
    assert "Traceback" in succeeded(trainyard("logs", scene.run, "--rank=1", "--lines=100")).stdout


@pytest.mark.slow
def test_a_rank_that_is_killed_ends_all_and_is_named(scene):
    scene.ask("die")

    failed = trainyard("train", *scene.words, TWO_RANKS)

    assert failed.returncode == 1
    assert failed.stderr.startswith("error: Rank 1 was killed (SIGKILL)")
    assert "memory" in failed.stderr
    assert not scene.processes()


@pytest.mark.slow
def test_a_rank_that_is_slow_to_exit_has_not_failed_and_no_group_times_out_before_the_watchdog(scene):
    scene.ask("linger")

    succeeded(trainyard("train", *scene.words, "parallel.pp=2", "cluster.hang_timeout_seconds=7200"))

    assert scene.status()["state"] == "finished"
    assert len(timeouts := scene.seen_by(1)["timeouts"]) > 2 and min(timeouts) > 7200


@pytest.mark.slow
def test_a_killed_launcher_leaves_no_process_and_no_lock(scene, start):
    scene.ask("hang")
    launcher = start("train", *scene.words, TWO_RANKS)
    scene.wait_until_held(launcher)
    assert len(scene.processes()) >= 3

    launcher.kill()

    scene.assert_no_process_is_left()
    assert "launcher was killed" in status_of(scene)["error"]
    with FolderLock(RunFolder(scene.run).lock) as lock:
        assert lock.owner()["pid"] == os.getpid()


@pytest.mark.slow
def test_a_lost_rank_restarts_the_run_with_the_losses_of_an_unbroken_one(scene):
    scene.ask("die")

    done = succeeded(trainyard("train", *scene.words, TWO_RANKS, "cluster.max_restarts=1"))

    assert "Restart 1 of 1" in done.stdout
    assert losses(scene.run) == pytest.approx(unbroken_losses(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "options"), [("hold", []), ("hang", ["--now"])])
def test_cancel_stops_a_run_from_another_shell(scene, start, fault, options):
    scene.ask(fault)
    launcher = start("train", *scene.words)
    scene.wait_until_held(launcher)

    status = json.loads(succeeded(trainyard("cancel", scene.run, "--json", *options)).stdout)

    assert status["state"] == "stopped"
    assert (status["step"] in scene.checkpoints()) == (not options)
    assert launcher.wait(PATIENCE) == 143
    assert not scene.processes()

import json
import re
import textwrap

import pytest

from tests.support.commands import COMMAND, losses, succeeded, wait_until
from tests.support.scene import (
    ODD,
    PATIENCE,
    SECRET,
    SHORT,
    STEPS,
    Scene,
    command_lines,
    files_that_hold,
    unbroken_losses,
    with_secret,
)
from trainyard.config.overrides import format_changes

pytestmark = pytest.mark.slow
TWO_NODES = ["cluster=slurm", "cluster.nodes=2"]
HELD = "cluster.sbatch=['--hold']"


def final_status(servers, run):
    wait_until(lambda: not servers.queue(), PATIENCE)
    return servers.answer("status", run)


def test_two_nodes_give_the_one_node_losses_and_odd_text_stays_text(servers, tmp_path):
    scene = Scene(tmp_path, ODD)
    comment = ODD.replace("\n", " #")
    changes = {"cluster.env.ODD": ODD, "cluster.sbatch": [f"--comment={comment}"], "cluster.setup": ["export UP=1"]}
    words = [*scene.words, *TWO_NODES, *format_changes(changes), "cluster.env.TOKEN=${oc.env:MY_TOKEN}"]
    options = {"env": with_secret(), "cwd": tmp_path}
    scene.ask("hold")

    follower = servers.start("train", *words, "--wait", **options)
    scene.wait_until_held(follower)

    (job,) = servers.queue()
    shown = next(f for f in servers.answer("check", *words, **options)["findings"] if f["rule"] == "batch-script")
    script = textwrap.dedent(shown["message"].partition("\n\n")[2])
    assert servers.run("scontrol", "write", "batch_script", job, "-").stdout.strip() == script
    assert servers.run("squeue", "--noheader", "--format=%k").stdout == comment + "\n"
    assert not [line for line in command_lines() if SECRET in " ".join(line)]
    scene.release()
    output, errors = follower.communicate(timeout=PATIENCE)

    assert follower.returncode == 0, output + errors
    assert f"step {STEPS}/{STEPS}" in output
    assert losses(scene.run) == pytest.approx(unbroken_losses(), rel=1e-5)
    environments = [scene.seen_by(rank)["environment"] for rank in (0, 1)]
    assert [(e["SLURMD_NODENAME"], e["ODD"], e["TOKEN"], e["UP"]) for e in environments] == [
        (node, ODD, SECRET, "1") for node in ("n1", "n2")
    ]
    assert f"step {STEPS}/{STEPS}" in servers.trainyard("logs", scene.run).stdout
    assert not files_that_hold(SECRET, scene.run)
    assert not list(tmp_path.rglob("ran"))


def test_a_run_survives_every_way_that_slurm_takes_its_nodes(servers, scene):
    scene.ask("hold")
    job = servers.answer("train", *scene.words, *TWO_NODES)["job"]
    interruptions = [
        ["scontrol", "requeue", job],
        ["scancel", "--batch", "--signal=USR1", job],  # the warning before the time limit
        ["scancel", "--signal=TERM", job],  # pre-emption with a grace time, which reaches the step alone
    ]
    for command in interruptions:
        scene.wait_until_held()
        reached = len(losses(scene.run))
        succeeded(servers.run(*command))
        wait_until(lambda: scene.status()["state"] != "running", PATIENCE)
        assert (scene.status()["state"], scene.status()["restarts"]) == ("queued", 0)
        assert scene.checkpoints()[-1] > reached

    scene.wait_until_held()
    servers.crash_and_boot("n2")
    scene.release()

    status = final_status(servers, scene.run)
    assert (status["state"], status["restarts"], status["job"]) == ("finished", 1, job), status
    assert losses(scene.run) == pytest.approx(unbroken_losses(), rel=1e-5)


def test_a_requeued_job_keeps_its_default_folder_and_two_nodes_prune_it_once(servers, scene):
    words = [word for word in scene.words if not word.startswith("run.dir=")]
    scene.ask("hold")
    job = servers.answer("train", *words, *TWO_NODES, "checkpoint.keep=1", cwd=scene.root)["job"]
    (scene.run,) = scene.root.glob("runs/*")
    scene.wait_until_held()

    succeeded(servers.run("scontrol", "requeue", job))
    wait_until(lambda: scene.status()["state"] != "running", PATIENCE)
    scene.release()

    assert final_status(servers, scene.run)["state"] == "finished"
    assert list(scene.root.glob("runs/*")) == [scene.run]
    assert scene.checkpoints() == [STEPS]


def test_a_job_outlives_the_node_that_ran_its_script_and_can_be_cancelled(servers, scene):
    scene.ask("hold")
    servers.answer("train", *scene.words, *TWO_NODES)
    scene.wait_until_held()

    succeeded(servers.control("crash", "n1"))
    # As a site's health check would. Left to itself, Slurm takes minutes to miss a young job's script.
    succeeded(servers.run("scontrol", "update", "nodename=n1", "state=down", "reason=crashed"))
    succeeded(servers.control("boot", "n1"))
    wait_until(lambda: scene.status()["restarts"] == 1, PATIENCE)
    scene.wait_until_held()
    assert servers.answer("status", scene.run)["state"] == "running"
    cancelled = servers.answer("cancel", scene.run)

    assert cancelled["state"] == "stopped"
    assert scene.checkpoints()[-1] == cancelled["step"]
    assert losses(scene.run) == pytest.approx(unbroken_losses()[: cancelled["step"]], rel=1e-5)
    assert final_status(servers, scene.run)["state"] == "stopped"  # it did not requeue


def test_scancel_is_not_taken_for_preemption(servers, scene):
    scene.ask("hold")
    job = servers.answer("train", *scene.words, "cluster=slurm")["job"]
    scene.wait_until_held()

    succeeded(servers.run("scancel", job))

    status = final_status(servers, scene.run)
    assert (status["state"], status["step"]) == ("stopped", scene.checkpoints()[-1])


def test_a_waiting_job_owns_its_folder_until_it_is_cancelled(servers, scene):
    words = [*scene.words, "cluster=slurm", HELD]
    job = servers.answer("train", *words)["job"]

    assert "JobHeld" in servers.answer("status", scene.run)["detail"]
    for again in (words, scene.words):
        refused = servers.trainyard("train", *again)
        assert refused.returncode == 2
        assert f"in use by Slurm job {job}" in refused.stderr
    assert servers.answer("cancel", scene.run)["state"] == "stopped"
    assert not servers.queue()


def test_a_job_refuses_other_versions_than_were_submitted(servers, scene):
    job = servers.answer("train", *scene.words, "cluster=slurm", HELD)["job"]
    submitted = json.loads((path := scene.run / "submitted.json").read_text())
    submitted["packages"]["torch"] = "2.0.0"
    path.write_text(json.dumps(submitted))

    succeeded(servers.run("scontrol", "release", job))

    status = final_status(servers, scene.run)
    assert (status["state"], status["step"]) == ("failed", 0)
    assert re.search(r"Node n\d has torch \S+ in place of 2\.0\.0", status["error"])


def test_inside_an_allocation_nothing_is_submitted(servers, scene):
    train = [*COMMAND, "train", *scene.words, *TWO_NODES, "cluster.procs_per_node=2", "--json"]

    done = succeeded(servers.run("salloc", "--nodes=2", "--ntasks-per-node=2", *train))

    assert json.loads(done.stdout) | {"state": "finished", "job": None} == json.loads(done.stdout)
    assert [scene.seen_by(rank)["environment"]["SLURMD_NODENAME"] for rank in range(4)] == ["n1", "n1", "n2", "n2"]
    assert losses(scene.run) == pytest.approx(unbroken_losses(), rel=1e-5)


@pytest.mark.parametrize(
    ("allocation", "device", "nodes", "seen"),
    [
        ("--ntasks-per-node=2 --gpus-per-task=1", "cuda", 2, "0,1"),
        ("--gpus=4 --ntasks-per-gpu=1", "cuda", 2, "0,1"),
        ("--gpus=4", "cuda", 1, "0,1"),
        ("--gpus=4", "cpu", 1, ""),
        ("--gres=gpu:2 --gpu-bind=map_gpu:0 --cpus-per-gpu=1", "cuda", 2, "0,1"),
        ("--gres=gpu:2", "cuda", 2, "0,1"),
    ],
)
def test_each_agent_gets_the_gpus_of_its_ranks_however_the_allocation_was_asked_for(
    servers, scene, allocation, device, nodes, seen
):
    # The GPUs are Slurm's alone, so a script stands in for the agent and notes what it was given.
    agent = scene.root / "agent"
    agent.write_text(f'#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES$SLURM_TRES_BIND" > {scene.root}/seen-$SLURM_PROCID\n')
    agent.chmod(0o755)
    ranks = [f"cluster.nodes={nodes}", "cluster.procs_per_node=2", f"cluster.device={device}"]
    train = [*COMMAND, "train", *scene.words, "cluster=slurm", *ranks, f"cluster.python={agent}"]
    newer_slurm = ["env", "SLURM_TRES_BIND=gres/gpu:per_task:1"]

    done = servers.run("salloc", "--nodes=2", *allocation.split(), *newer_slurm, *train)

    assert [file.read_text().strip() for file in scene.root.glob("seen-*")] == [seen] * nodes, done.stderr


def test_a_wrong_partition_gets_the_right_ones(servers, scene):
    refused = servers.trainyard("train", *scene.words, "cluster=slurm", "cluster.partition=mian")

    assert refused.returncode == 2
    assert "Set cluster.partition to one of: main, urgent." in refused.stderr
    assert "Traceback" not in refused.stderr
    assert not scene.run.exists()


def test_slurm_grants_the_gpus_of_the_plan(servers, scene):
    gpus = ["cluster.device=cuda", "cluster.procs_per_node=2", "cluster.cpus_per_rank=2", "cluster.time=1:00:00"]

    job = servers.answer("train", *scene.words, *TWO_NODES, *gpus, HELD)["job"]

    asked = servers.run("squeue", "--noheader", f"--jobs={job}", "--format=%D %c %l %b").stdout
    assert re.fullmatch(r"2 4 1:00:00 gres.gpu:2\n", asked)


def test_a_run_folder_that_the_nodes_do_not_see_is_named(servers):
    failed = servers.trainyard("train", *SHORT, *TWO_NODES, f"run.dir={servers.node_local}/run", "--wait")

    assert failed.returncode == 1
    assert f"Its first node must see {servers.node_local}/run" in failed.stderr


def test_a_job_that_is_always_warned_before_it_gets_on_is_not_requeued_for_ever(servers, scene):
    began = 'until grep -q running "$TRAINYARD_FOLDER/status.json"; do sleep 0.1; done'
    warns = format_changes({"cluster.setup": [f"({began}; scancel --batch --signal=USR1 $SLURM_JOB_ID) &"]})

    ended = servers.trainyard("train", *scene.words, *warns, "cluster=slurm", "--wait")

    assert ended.returncode == 1
    assert "3 times in a row" in ended.stderr
    assert len(losses(scene.run)) <= 3

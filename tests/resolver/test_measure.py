"""`plan --measure`, and the file in which it keeps what it learns."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.clusters.servers import running_servers
from tests.resolver.asking import H100S, LLAMA, check, found
from tests.support.commands import succeeded, trainyard
from trainyard.cli import plan_measure
from trainyard.planner.measuring import Measurement
from trainyard.resolver.checker import Checker
from trainyard.resolver.estimates.constants import FITTED
from trainyard.resolver.estimates.step_time import step_time
from trainyard.resolver.estimates.workload import Workload
from trainyard.resolver.target import target_gpu

CLUSTER = f"{LLAMA} {H100S} cluster.nodes=4 cluster=slurm"
SLOW_CLUSTER = replace(FITTED, hopper_matrix_efficiency=0.4, memory_efficiency=0.3, network_efficiency=0.3)
TINY = ["model.layers=2", "data.seq_len=16", "batch.global_size=4", "cluster.device=cpu", "cluster.procs_per_node=2"]


def true_seconds(draft):
    return step_time(Workload.of(draft), target_gpu(draft), SLOW_CLUSTER).total


@pytest.fixture
def slow_cluster(monkeypatch, machine, tmp_path):
    """Stands in for the GPUs, on which the second layout dies. Gives the overrides that name a new file."""
    runs = []

    def measure(checker, overrides, *_):
        runs.append(overrides)
        if len(runs) == 2:
            return Measurement(error="Rank 0 ran out of memory.", state="failed")
        return Measurement(true_seconds(check("", *overrides).draft), 1 << 30)

    monkeypatch.setattr(plan_measure, "measure", measure)
    monkeypatch.setattr("trainyard.cli.plan.make_checker", lambda *_, **__: Checker())  # with no Slurm at hand
    return f"{CLUSTER} check.calibration={tmp_path}/team/speeds.json"


def test_later_checks_of_other_layouts_follow_the_measurement(cli, slow_cluster):
    other = "parallel.tp=4 parallel.pp=2 train.recompute=true"
    before = check(f"{slow_cluster} {other}")

    *timed, failed = json.loads(cli("plan", "--measure", "--json", *slow_cluster.split())[1])["layouts"]

    after, truth = check(f"{slow_cluster} {other}").to_json()["plan"]["time"], true_seconds(before.draft)
    seconds = [layout["measured_step_seconds"] for layout in timed]
    assert len(seconds) == after["measured_runs"] == 3 and seconds == sorted(seconds)
    assert failed["error"] == "Rank 0 ran out of memory."
    assert before.to_json()["plan"]["time"]["step_seconds"] < 0.7 * truth
    assert after["step_seconds"] == pytest.approx(truth, rel=0.15)
    assert "holds no measurements" in found(before, "calibration").message
    assert check(f"{slow_cluster} cluster.gpu=h200_141gb").to_json()["plan"]["time"]["measured_runs"] == 0


def entry(**constants):
    return json.dumps({"version": 1, "hardware": {"h100_80gb": {"constants": constants, "runs": 1, "error": 0}}})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("not JSON", "is not a file of `plan --measure`"),
        ('{"version": 1}', "it lacks 'hardware'"),
        ('{"version": 2, "hardware": {}}', "Upgrade Trainyard"),
        (entry(link_efficiency=0), "link_efficiency is 0, and must be a number above 0"),
        (entry(link_efficiency="0.5"), "link_efficiency is '0.5'"),
        (entry(link_eficiency=0.5), "Did you mean link_efficiency"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_and_left_as_it_is(cli, slow_cluster, tmp_path, content, words):
    path = tmp_path / "team/speeds.json"
    path.parent.mkdir()
    path.write_text(content)

    report = check(slow_cluster)
    code, text, _ = cli("plan", "--measure", "--top", 1, *slow_cluster.split())

    assert report.ok and words in found(report, "calibration").message
    assert code == 0 and "Nothing was kept" in text and path.read_text() == content


@pytest.mark.slow
def test_real_ranks_are_timed_and_leave_only_what_was_learned(tmp_path):
    asked = [*TINY, "check.calibration=speeds.json", "run.dir=work/mine", "tracker=tensorboard"]
    asked += ["data.eval_fraction=0.01", "train.evals_per_epoch=2", "train.patience=1", "checkpoint.per_epoch=2"]

    result = succeeded(trainyard("plan", "--measure", "--top", 2, "--steps", 3, "--json", *asked, cwd=tmp_path))

    fastest, second = json.loads(result.stdout)["layouts"]
    assert 0 < fastest["measured_step_seconds"] <= second["measured_step_seconds"]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["speeds.json", "work"]
    output = succeeded(trainyard("train", *asked, *fastest["overrides"], "train.steps=3", cwd=tmp_path)).stdout
    assert "from 2 measured run(s)" in output
    assert "A step takes" in output and "Rank 0's process" in output and output.count("(estimated: ") == 2


@pytest.mark.slow
@pytest.mark.matrix
def test_trials_go_through_slurms_queue(tmp_path):
    with running_servers() as servers:
        asked = [*TINY, "cluster=slurm", "cluster.nodes=2", "cluster.procs_per_node=1", "check.calibration=speeds.json"]

        (layout,) = servers.answer("plan", "--measure", "--top", 1, "--steps", 3, *asked, cwd=tmp_path)["layouts"]

        assert layout["measured_step_seconds"] > 0
        assert list(json.loads((tmp_path / "speeds.json").read_text())["hardware"]) == ["cpu, slurm, fp32"]


@pytest.mark.slow
@pytest.mark.matrix
def test_under_torchrun_the_user_starts_the_trials(tmp_path):
    words = ["plan", "--measure", "--top", 1, "--steps", 3, *TINY, "cluster=torchrun", "check.calibration=speeds.json"]

    first = trainyard(*words, cwd=tmp_path)
    (command,) = (shlex.split(line) for line in first.stderr.splitlines() if line.startswith("  torchrun "))
    started = [sys.executable, "-m", "torch.distributed.run", *command[1:]]
    succeeded(subprocess.run(started, cwd=tmp_path, capture_output=True, text=True, timeout=600))

    assert first.returncode == 1
    assert "by their measured time" in succeeded(trainyard(*words, cwd=tmp_path)).stdout

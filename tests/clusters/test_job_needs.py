"""The memory and the time to save that a batch job asks for."""

import json
import re
from pathlib import Path

import pytest

from tests.clusters.servers import running_servers
from tests.support.commands import succeeded
from tests.support.plans import SMALL
from trainyard import check
from trainyard.clusters.slurm.queue import script_of
from trainyard.plan import Plan

EIGHT_B, SEVENTY_B = (["cluster=slurm", f"experiment={name}"] for name in ("llama3_8b_node", "llama3_70b_64gpu"))
TINY = [*SMALL, "cluster=slurm"]
HELD = "cluster.sbatch=['--hold']"


@pytest.fixture
def no_slurm(monkeypatch, tmp_path):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture(scope="module")
def counting_servers():
    with running_servers("SelectTypeParameters=CR_CPU_Memory\nPartitionName=short Nodes=ALL MaxTime=30") as servers:
        yield servers


def asked_for(report, option):
    """Returns the values in the script that is shown, having checked that it is the one that is submitted."""
    (shown,) = (finding.message for finding in report.findings if finding.rule == "batch-script")
    values = re.findall(rf"#SBATCH --{option}(\S*)", shown)
    assert values == re.findall(rf"#SBATCH --{option}(\S*)", script_of(report.plan))
    return values


def seconds_ahead(report):
    (seconds,) = asked_for(report, "signal=B:USR1@")
    return int(seconds)


def late_saves(report):
    return [finding for finding in report.warnings if finding.rule == "time-to-save"]


def test_the_job_asks_for_a_save_and_its_processes(no_slurm):
    report = check(EIGHT_B)
    saving_gib = report.to_json()["plan"]["memory"]["host_saving_bytes"] / 2**30

    (memory,) = asked_for(report, "mem=")

    rank_gib = 8 if report.plan.config.train.compile else 6
    assert int(memory.removesuffix("G")) == pytest.approx(1.25 * saving_gib + 8 * rank_gib + 1, abs=1)
    assert saving_gib > 80


@pytest.mark.parametrize(
    ("option", "memory"),
    [("--mem=0", ["=0"]), ("--mem-per-cpu=2G", ["-per-cpu=2G"]), ("--mem-bind=local", ["=3G", "-bind=local"])],
)
def test_a_memory_option_of_the_users_takes_its_place(no_slurm, option, memory):
    assert asked_for(check([*TINY, f"cluster.sbatch=['{option}']"]), "mem") == memory


def test_so_does_a_variable_of_sbatchs(no_slurm, monkeypatch):
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "2G")

    assert asked_for(check(TINY), "mem") == []


def test_a_model_of_unknown_size_gets_the_defaults_and_a_note(no_slurm):
    report = check(["cluster=slurm", "model._target_=torch.nn.Identity"])

    assert (asked_for(report, "mem"), seconds_ahead(report)) == ([], 120)
    assert "memory-request" in [finding.rule for finding in report.findings]


def test_the_time_to_save_follows_the_checkpoint(no_slurm):
    report = check(SEVENTY_B)
    writing = 12 * report.plan.shape.parameters / 500e6

    assert writing + 60 < seconds_ahead(report) < writing + 600
    assert seconds_ahead(check(TINY)) == 120
    assert not late_saves(report)


@pytest.mark.parametrize(
    ("asked", "seconds", "warned"),
    [
        ("cluster.save_ahead_seconds=600", 600, False),
        ("cluster.save_ahead_seconds=120", 120, True),
        ("cluster.time=30", 900, False),
        ("cluster.time=5", 150, True),
    ],
)
def test_a_time_that_is_plainly_too_short_warns_with_a_fix(no_slurm, asked, seconds, warned):
    report = check([*SEVENTY_B, asked])

    assert (seconds_ahead(report), bool(late_saves(report))) == (seconds, warned)
    for warning in late_saves(report):
        assert not late_saves(check([*SEVENTY_B, asked, *warning.fix]))


def test_a_plan_from_before_either_was_derived_gives_its_old_script():
    script = script_of(Plan.load(Path(__file__).parents[1] / "product/stored/format-1/run/plan.json"))

    assert "--signal=B:USR1@120\n" in script
    assert "--mem" not in script


def queued_memory(servers):
    sizes = succeeded(servers.run("squeue", "--noheader", "--format=%m")).stdout.split()
    servers.clear()
    return sizes


@pytest.mark.slow
def test_a_slurm_that_counts_no_memory_takes_a_job_larger_than_its_nodes_state(servers, scene):
    servers.answer("train", *scene.words, "cluster=slurm", "cluster.device=cuda", HELD)

    assert queued_memory(servers) == ["0"]


@pytest.mark.slow
def test_a_slurm_that_counts_memory_grants_it_and_the_run_finishes(counting_servers, scene):
    done = counting_servers.answer("train", *scene.words, "cluster=slurm", "--wait")

    assert done["state"] == "finished"
    assert scene.seen_by(0)["environment"]["SLURM_MEM_PER_NODE"] == "3072"


@pytest.mark.slow
def test_more_memory_than_a_node_has_is_refused_with_the_key(counting_servers, scene):
    refused = counting_servers.trainyard("train", *scene.words, "cluster=slurm", "cluster.device=cuda")

    assert refused.returncode == 2
    assert "cluster.sbatch=['--mem=SIZE']" in refused.stderr


@pytest.mark.slow
@pytest.mark.parametrize("search", [[], ["sweep.trials=2"]])
def test_points_of_unlike_size_share_an_array_with_room_for_the_largest(counting_servers, tmp_path, search):
    small, large = (check([*TINY, f"model.ffn={ffn}"]).plan.node_memory_gib for ffn in (50, 150000))
    words = [*TINY, "model.ffn=50,150000", HELD, f"run.dir={tmp_path}/sweep", *search]

    succeeded(counting_servers.trainyard("sweep", *words))

    assert queued_memory(counting_servers) == [f"{large}G"]
    assert small < large


@pytest.mark.slow
def test_the_partitions_own_limit_leaves_time_to_train_and_bounds_cluster_time(counting_servers):
    def findings(*words):
        report = json.loads(counting_servers.trainyard("check", *words, "--json").stdout)
        return {finding["rule"]: finding["message"] for finding in report["findings"]} | {"fix": report["fix"]}

    large = [*SEVENTY_B, "~cluster.time"]

    assert "USR1@900" in findings(*large, "cluster.partition=short")["batch-script"]
    assert "USR1@900" not in findings(*large)["batch-script"]
    assert (
        "partition's limit"
        in findings(*TINY, "cluster.partition=short", "cluster.save_ahead_seconds=1800")["slurm-time"]
    )
    assert findings(*TINY, "cluster.partition=short", "cluster.time=60")["fix"] == ["cluster.time='00:30:00'"]

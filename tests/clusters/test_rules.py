import math

import pytest

from tests.support.plans import SMALL
from trainyard import check
from trainyard.host.cluster import limit_seconds
from trainyard.resolver.checker import Checker

SLURM = [*SMALL, "cluster=slurm"]
SSH = [*SMALL, "cluster=ssh"]


@pytest.fixture(autouse=True)
def outside_an_allocation(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)


def message(report, rule):
    (found,) = (finding.message for finding in report.findings if finding.rule == rule)
    return found


@pytest.mark.parametrize(
    ("asked", "rule"),
    [
        ([*SLURM, "cluster.sbatch=['--mem=1G','--ntasks=4']"], "sbatch-options"),
        ([*SLURM, "cluster.sbatch=['--gpus=8']"], "sbatch-options"),
        ([*SLURM, "cluster.sbatch=['--no-req']"], "sbatch-options"),
        ([*SLURM, "cluster.sbatch=['-N 4']"], "sbatch-options"),
        ([*SLURM, "cluster.sbatch=['--comment=a\ntouch b']"], "sbatch-options"),
        ([*SLURM, "cluster.partition='a\ntouch b'"], "slurm-values"),
        ([*SLURM, "cluster.time=2h"], "slurm-time"),
        ([*SLURM, "cluster.time=2"], "slurm-time"),
        ([*SLURM, "cluster.env.RANK=3"], "environment-names"),
        ([*SSH, "cluster.hosts=[a,b]", "cluster.nodes=3"], "ssh-hosts"),
        ([*SSH, "cluster.hosts=[a]", "cluster.hostfile=b"], "ssh-hosts"),
    ],
)
def test_a_mistake_gets_one_error_and_a_fix_that_passes(asked, rule):
    (finding,) = check(asked).errors

    assert finding.rule == rule
    assert check([*asked, *finding.fix]).ok


def test_the_script_takes_tasks_and_gpus_from_the_plan_and_hides_secrets(monkeypatch):
    monkeypatch.setenv("ACCOUNT", "not-to-be-shown")
    asked = ["cluster.device=cuda", "cluster.nodes=2", "cluster.procs_per_node=2", "cluster.gpu_type=h100"]
    extra = ["cluster.account=${oc.env:ACCOUNT}", "cluster.setup=['module load cuda']", "cluster.sbatch=['--mem=0']"]

    lines = [line.strip() for line in message(check([*SLURM, *asked, *extra]), "batch-script").splitlines()]

    options = ["--nodes=2", "--cpus-per-task=8", "--gres=gpu:h100:2", '--account="${oc.env:ACCOUNT}"', "--mem=0"]
    assert {f"#SBATCH {option}" for option in options} <= set(lines)
    assert lines[-2] == "module load cuda"


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 5400), ("5:30", 330), ("2:00:01", 7201), ("1-2", 93600), ("1-0:30", 88200), ("0", math.inf), ("1:", None)],
)
def test_times_are_read_as_slurm_reads_them(text, seconds):
    assert limit_seconds(text) == seconds


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a slots=2\nb gpus=2\n", "hostfile:2: write one host a line"),
        ("a slots=2\na slots=2\n", "hostfile:2: a is listed twice"),
        ("# none\n", "No host is named"),
        ("-v slots=2\n", "'-v' is not a host"),
        ("a slots=1\n", "a has 1 slots, too few for 2 ranks"),
    ],
)
def test_a_bad_hostfile_is_explained(tmp_path, content, cause):
    (tmp_path / "hostfile").write_text(content)

    (finding,) = check([*SSH, f"cluster.hostfile={tmp_path}/hostfile", "cluster.procs_per_node=2"]).errors

    assert cause in finding.message


@pytest.mark.parametrize(
    ("more", "nodes", "ranks"),
    [([], 3, 2), (["cluster.nodes=2"], 2, 2), (["cluster.procs_per_node=1"], 3, 1), (["parallel.dp=3"], 3, 1)],
)
def test_a_run_takes_every_host_and_slot_unless_told_otherwise(tmp_path, more, nodes, ranks):
    (tmp_path / "hostfile").write_text("a slots=4\nb slots=2\nc slots=4\n")

    report = check([*SSH, f"cluster.hostfile={tmp_path}/hostfile", *more])

    assert (report.plan.config.cluster.nodes, report.plan.procs_per_node) == (nodes, ranks)
    assert report.warnings == []


def test_an_allocation_bounds_the_nodes_and_replaces_the_script(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")

    assert check([*SLURM, "cluster.nodes=3"]).fix == ["cluster.nodes=2"]
    report = check([*SLURM, "cluster.partition=main"])
    assert "batch-script" not in [finding.rule for finding in report.findings]
    assert ["cluster.partition"] in [finding.keys for finding in report.warnings]


def test_a_machine_without_slurm_may_check_but_not_submit(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))

    assert check(SLURM).ok
    assert [finding.rule for finding in Checker(launching=True).check(SLURM).errors] == ["cluster-client"]


@pytest.mark.parametrize("override", ["cluster.partition=main", "cluster.hosts=[a]", "cluster.interface=eth0"])
def test_a_key_of_another_cluster_is_reported(override):
    assert "has no effect" in message(check([*SMALL, override]), "no-effect")

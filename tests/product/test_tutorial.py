"""The tutorial's shell blocks, run by bash as they are written. Its last part runs on a private Slurm."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clusters.servers import running_servers
from tests.product.test_manual import ROOT, TUTORIAL, blocks
from tests.support.commands import losses, metrics, succeeded, trainyard

pytestmark = pytest.mark.slow
ON_SLURM = "cluster=slurm"


def bash(chosen_blocks):
    """Returns a command that runs the blocks in one shell, with this environment active, until one fails."""
    activate = f'PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"'
    return ["bash", "-ec", "\n".join([activate, *chosen_blocks])]


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """Follows the tutorial up to the cluster, and returns its folder and what was printed."""
    checkout = tmp_path_factory.mktemp("checkout")
    (checkout / "launcher").symlink_to(ROOT / "launcher")
    command = bash(block for block in blocks(TUTORIAL, "sh") if ON_SLURM not in block)
    result = subprocess.run(command, capture_output=True, text=True, cwd=checkout, timeout=900)
    return checkout / "tutorial", succeeded(result).stdout


def test_the_mistake_gives_the_finding_that_is_shown(followed):
    folder, _ = followed
    (example,) = [block for block in blocks(TUTORIAL, "console") if block.startswith("$ trainyard ")]
    line, _, shown = example.partition("\n")

    result = trainyard(*shlex.split(line)[2:], cwd=folder)

    assert result.returncode == 2
    assert shown in result.stdout


def test_the_fine_tune_learns_and_its_export_writes_text(followed):
    folder, printed = followed
    held_out = [record["eval_loss"] for record in metrics(folder / "runs/yard") if "eval_loss" in record]
    prompt = "Every wagon that comes into the yard"

    assert held_out[-1] < held_out[0]
    assert printed.partition(prompt)[2].partition("\n")[0].strip()


def test_the_sweep_finds_the_better_rate(followed):
    folder, printed = followed

    results = json.loads((folder / "sweeps/rates/results.json").read_text())

    assert results["counts"] == {"finished": 2}
    assert "optimizer.lr=0.001" in printed.rpartition("trainyard train")[2]


def test_two_slurm_nodes_give_the_losses_of_the_local_run(followed):
    folder, _ = followed
    command = bash(block for block in blocks(TUTORIAL, "sh") if ON_SLURM in block)

    with running_servers() as servers:  # its login node has no network, and the model is in the cache by now
        succeeded(servers.run(*command, cwd=folder, env=os.environ | {"HF_HUB_OFFLINE": "1"}))

    assert (folder / "runs/cluster/job.json").exists()
    assert losses(folder / "runs/cluster") == pytest.approx(losses(folder / "runs/yard"), rel=1e-5)

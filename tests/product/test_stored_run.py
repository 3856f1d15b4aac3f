"""Run folders of every released format must open and resume. Add to stored/, and never regenerate it."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.commands import losses, succeeded, trainyard

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("stored", sorted(STORED.glob("format-*")), ids=lambda path: path.name)
def test_it_resumes_on_another_layout_with_the_losses_of_the_unbroken_run(stored, tmp_path):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    expected = json.loads((stored / "unbroken.json").read_text())
    again = ["--config-dir", "run", "train.steps=6", "parallel.tp=1", "cluster.procs_per_node=1"]

    before = json.loads(succeeded(trainyard("status", "--json", "run", cwd=tmp_path)).stdout)
    result = succeeded(trainyard("train", *again, cwd=tmp_path))

    assert before["step"] == 3
    assert "Resuming after step 3" in result.stdout
    assert losses(tmp_path / "run") == pytest.approx(expected["losses"], rel=1e-4)

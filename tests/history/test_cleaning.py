"""`trainyard clean` never takes what a run rests on."""

import json
import shutil

import pytest

from tests.data.preparing import plan_of
from tests.support.commands import losses, succeeded, trainyard
from tests.support.plans import SMALL
from trainyard.launch.start import write_plan
from trainyard.runs.checkpoints import list_checkpoints
from trainyard.runs.folder import RunFolder
from trainyard.runs.lock import FolderLock
from trainyard_plugins.data.corpus import Corpus


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """The tests share another."""
    monkeypatch.setenv("TRAINYARD_CACHE", str(tmp_path / "cache"))


def steps_in(run):
    return [saved.step for saved in list_checkpoints(run / "checkpoints")]


@pytest.mark.slow
def test_it_shows_first_and_keeps_what_is_needed(runs):
    began = f"train.init_from={runs}/a/checkpoints/step-00000002"
    succeeded(trainyard("train", *SMALL, began, "train.steps=1", "optimizer.fused=false", f"run.dir={runs}/child"))
    with (runs / "b/checkpoints/step-00000006/rank-00000.safetensors").open("r+b") as file:
        file.write(b"damage")

    shown = succeeded(trainyard("clean", runs)).stdout
    assert "a/checkpoints/step-00000001" in shown
    assert len(steps_in(runs / "a")) == 6
    with FolderLock(RunFolder(runs / "c").lock):
        done = trainyard("clean", runs, "--yes")

    assert "is damaged" in done.stderr
    assert [steps_in(runs / name) for name in "abc"] == [[2, 6], *[[1, 2, 3, 4, 5, 6]] * 2]
    succeeded(trainyard("train", runs / "a", "train.steps=7", "optimizer.fused=false"))
    assert len(losses(runs / "a")) == 7


def test_tokens_stay_while_a_run_anywhere_uses_them(tmp_path):
    plans = {}
    for name in ("kept", "gone", "unused"):
        (book := tmp_path / f"{name}.txt").write_text(f"{name} " * 99)
        plans[name] = plan_of("text", book)
        if name != "unused":
            write_plan(plans[name], RunFolder(tmp_path / "elsewhere" / name))
    other_length = plan_of("text", tmp_path / "kept.txt", seq_len=9)
    shutil.rmtree(tmp_path / "elsewhere/gone")
    (earlier := tmp_path / "cache/data" / ("0" * 24)).mkdir()
    (earlier / "summary.json").write_text(json.dumps({"version": 1, "data": {"format": 3}}))
    (tmp_path / "here").mkdir()

    spare = json.loads(succeeded(trainyard("clean", tmp_path / "here", "--yes", "--json")).stdout)["spare"]

    entries = {plan.data.folder for plan in (plans["gone"], plans["unused"], other_length)}
    assert {one["path"] for one in spare if "/texts/" not in one["path"]} == entries
    assert len(list(tmp_path.glob("cache/data/texts/[!.]*"))) == 1
    assert Corpus(plans["kept"]).batch([0])["input_ids"][0, :4].tolist() == list(b"kept")
    assert earlier.exists()

"""list, compare, status, logs and report."""

import json
import math
import shutil

import pytest

from tests.history.conftest import MARKUP
from tests.support.commands import losses, metrics, succeeded, trainyard, wait_until
from tests.support.pages import Page, in_chromium
from tests.support.plans import SMALL
from trainyard.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture
def said(capsys):
    def run(*words):
        assert main(list(map(str, words))) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in words else printed

    return run


def test_list_shows_how_each_stands_and_what_differs(runs, said, request):
    shutil.copytree(request.config.rootpath / "tests/sweeps/stored_sweep_1", runs / "old")
    shutil.copytree(runs / "a", runs / "broken", symlinks=True)
    (runs / "broken/plan.json").write_text("{")

    rows = {row["dir"].rpartition("/")[2]: row for row in said("list", runs, "--json")["runs"]}

    assert rows.pop("broken")["state"] == "unreadable"
    assert [row["kind"] for row in rows.values()] == ["run", "run", "run", "sweep"]
    first = rows["a"]
    assert (first["state"], first["step"], first["eval_loss"]) == ("finished", 6, metrics(runs / "a")[-1]["eval_loss"])
    assert first["bytes"] >= sum(file.stat().st_size for file in runs.glob("a/checkpoints/step-*/*"))
    assert first["keys"] == {"parallel.dp": "1", "schedule.decay_fraction": "0.2", "batch.micro_size": "12"}
    lines = {line.split()[0]: line for line in said("list", runs).splitlines() if line}
    assert lines["b"].endswith("  schedule.decay_fraction=0.67")
    assert "schedule.decay_fraction=0.2" in lines["Where"]


def test_compare_names_the_keys_the_software_and_the_step(runs, said):
    recorded = json.loads((runs / "b/environment.json").read_text())
    recorded["packages"]["torch"], recorded["code"]["trainyard"] = "2.0", "0" * 64
    (runs / "b/environment.json").write_text(json.dumps(recorded))

    found = said("compare", runs / "a", runs / "b", runs / "c", "--json", "--tolerance=1e-5")

    assert found["keys"]["schedule.decay_fraction"] == ["0.2", "0.67", "0.2"]
    assert (found["data"], found["software"]["torch"][1]) == ({}, "2.0")
    assert found["software"]["code of trainyard"][1] == "0" * 12
    assert found["metrics"]["loss"] == [losses(runs / name)[-1] for name in "abc"]
    assert [parting["step"] for parting in found["partings"]] == [5, None]  # the loss after the fourth update
    assert "a and b part at step 5" in said("compare", runs / "a", runs / "b", "--tolerance=0")


def test_status_logs_and_report_work_while_a_run_trains(tmp_path, start, said):
    words = [*SMALL, "data.eval_fraction=0.1", "train.eval_every=2", "train.steps=100000", f"run.dir={tmp_path}"]
    start("train", *words)
    wait_until(lambda: len(metrics(tmp_path)) > 9)

    status, text = said("status", tmp_path, "--json"), said("status", tmp_path)

    record = metrics(tmp_path)[status["eval_step"] - 1]
    assert (status["state"], status["eval_loss"]) == ("running", record["eval_loss"])
    assert status["seconds_left"] > 100000 * min(one["step_seconds"] for one in metrics(tmp_path)) / 2
    assert all(row in text for row in ("held out", "tokens/s", "time left"))
    assert "/100000  loss " in said("logs", tmp_path)
    said("report", tmp_path)
    assert "running" in Page((tmp_path / "report.html").read_text()).text
    said("cancel", tmp_path, "--now")


def test_chromium_draws_every_chart_and_users_text_stays_text(runs, said):
    named = (runs / "a").rename(runs / "<a href=x>a & b")
    said("report", named)
    said("report", named, runs / "b")

    for file in ("report.html", "comparison.html"):
        page = in_chromium(named / file)
        assert page.count("js-plotly-plot") == len(page.figures) >= 6
        assert MARKUP in page.text
        assert "<a href=x>a & b" in page.text
        assert not [
            tag for tag, attributes in page.tags if tag == "img" or {"src", "href", "xlink:href"} & {*attributes}
        ]
    assert page.count("legendtext") >= 4
    assert "schedule.decay_fraction" in page.text
    assert page.figures["loss"]["data"][0]["y"] == pytest.approx(losses(named), rel=1e-4)


def test_a_long_run_has_a_small_page_that_keeps_its_spike(runs, said):
    last = metrics(runs / "a")[0]
    with (runs / "a/metrics.jsonl").open("w") as file:
        for step in range(1, 100_001):
            loss = {61_234: 9.0, 7: None}.get(step, 2 + 0.1 * math.sin(step))
            file.write(json.dumps(last | {"step": step, "loss": loss, "grad_norm": loss}) + "\n")

    said("report", runs / "a")

    _, highs, means = Page((runs / "a/report.html").read_text()).figures["loss"]["data"]
    assert (runs / "a/report.html").stat().st_size < 3e6
    assert len(means["x"]) <= 1500
    assert max(zip(highs["y"], highs["x"], strict=True)) == (9.0, pytest.approx(61_234, abs=40))


def test_a_folder_as_the_first_word_resumes_from_anywhere(trained, runs, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    before = losses(runs / "a")

    succeeded(trainyard("check", "../runs/a", cwd=elsewhere))
    succeeded(trainyard("plan", "../runs/a", cwd=elsewhere))
    succeeded(trainyard("train", "../runs/a", "train.steps=8", cwd=elsewhere))
    succeeded(trainyard("train", "../runs/a", "run.dir=again", "train.steps=6", cwd=elsewhere))

    assert (losses(runs / "a")[:6], len(losses(runs / "a"))) == (before, 8)
    assert losses(elsewhere / "again") == before
    assert len(losses(trained / "runs/a")) == 6


def test_a_file_as_the_first_word_finds_what_lies_beside_it(tmp_path, said, capsys, monkeypatch):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/book.txt").write_text("words " * 999)
    (tmp_path / "job/my.job.yml").write_text("defaults:\n- data: text\ndata:\n  path: book.txt\n")
    (tmp_path / "theirs.yml").write_text("base_model: a/b\n")
    monkeypatch.chdir(tmp_path)

    config = said("check", "job/my.job.yml", "optimizer.lr=0.5", "--json")["plan"]["config"]

    assert (config["data"]["path"], config["optimizer"]["lr"]) == (str(tmp_path / "job/book.txt"), 0.5)
    for word, cause in (("theirs.yml", "trainyard import"), ("job", "no run's folder"), ("gone.yaml", "no YAML file")):
        assert main(["check", word]) == 2
        assert cause in capsys.readouterr().err


def test_eval_puts_the_starting_model_beside_the_trained_one(trained, runs, tmp_path):
    words = [f"train.init_from={runs / 'a'}", "data=text", f"data.path={trained / 'a.jsonl'}", "data.eval_fraction=0.1"]
    succeeded(trainyard("train", *words, *SMALL[-2:], "train.steps=2", f"run.dir={tmp_path}/tuned"))
    began = metrics(runs / "a")[-1]["eval_loss"]
    succeeded(trainyard("train", runs / "a", "train.steps=8"))  # its newest checkpoint is another now

    tuned, fresh = (
        json.loads(succeeded(trainyard("eval", run, "--base", "--json")).stdout)
        for run in (tmp_path / "tuned", runs / "b")
    )

    assert tuned["base"]["eval_loss"] == pytest.approx(began, rel=1e-6)
    assert tuned["eval_loss"] == pytest.approx(metrics(tmp_path / "tuned")[-1]["eval_loss"], rel=1e-6)
    assert fresh["base"]["eval_loss"] == pytest.approx(math.log(257), rel=0.02)

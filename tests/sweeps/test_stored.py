import csv
import json
import shlex
import shutil

import pytest

from tests.support.commands import losses, succeeded, trainyard
from tests.support.pages import Page
from tests.sweeps.stored import FOLDER, WORDS
from trainyard import check
from trainyard.cli import main


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "sweep")


def status(folder, capsys):
    assert main(["status", str(folder), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_stored_sweep_opens_and_resumes_only_what_is_unfinished(stored, capsys):
    before = status(stored, capsys)
    finished, stopped = (stored / "points" / point["name"] for point in before["points"])
    assert (before["state"], before["counts"]) == ("stopped", {"finished": 1, "stopped": 1})
    earlier = losses(stopped)

    done = succeeded(trainyard("sweep", *WORDS, f"run.dir={stored}", "sweep.goal=max", "--json"))

    after = json.loads(done.stdout)
    assert after["counts"] == {"finished": 2}
    assert not (finished / "logs").exists()
    assert f"Resuming after step {len(earlier)}" in succeeded(trainyard("logs", stored)).stdout
    assert (len(losses(stopped)), losses(stopped)[: len(earlier)]) == (7, earlier)
    expected = sorted((losses(run)[-1] for run in (finished, stopped)), reverse=True)
    assert [point["value"] for point in after["points"]] == expected
    assert json.loads((stored / "results.json").read_text())["points"] == after["points"]
    with (stored / "results.csv").open(newline="") as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == expected
    best = check(shlex.split(after["best_command"])[2:])
    assert (best.plan.steps, best.plan.config.run.dir) == (after["points"][0]["step"], None)


def test_another_learning_value_may_not_resume_its_points(stored, capsys):
    assert main(["sweep", *WORDS, "optimizer.lr=0.5", f"run.dir={stored}"]) == 2
    assert "resume-matches" in capsys.readouterr().out


def test_a_sweep_and_a_run_do_not_share_a_folder(stored, capsys):
    assert main(["train", *WORDS[:-1], f"run.dir={stored}"]) == 2
    assert "holds a sweep" in capsys.readouterr().err
    (mine := stored.parent / "results.csv").write_text("mine")
    assert main(["sweep", *WORDS, f"run.dir={stored.parent}"]) == 2
    assert mine.read_text() == "mine"


@pytest.mark.parametrize("command", ["status {}", "sweep cluster.device=cpu train.seed=1,2 run.dir={}"])
def test_a_newer_format_is_refused(stored, capsys, command):
    edit(stored / "sweep.json", version=2)

    assert main([word.format(stored) for word in command.split()]) == 2
    assert "Upgrade Trainyard" in capsys.readouterr().err


def test_a_metric_that_nobody_reported_is_explained(stored, capsys):
    edit(stored / "sweep.json", metric="grad_nrom")

    assert "Did you mean grad_norm?" in status(stored, capsys)["remark"]


def test_the_users_text_stays_text_in_the_page_and_the_csv(stored, capsys):
    odd = '=1+1,"</td><script>alert(1)</script>\n'
    points = json.loads((stored / "sweep.json").read_text())["points"]
    edit(stored / "sweep.json", points=[point | {"values": {"train.steps": odd}} for point in points])

    status(stored, capsys)

    page = Page((stored / "results.html").read_text())
    assert odd in page.text
    assert [trace["name"].count("&lt;script&gt;") for trace in page.figures["loss"]["data"]] == [1, 1]
    assert [tag for tag, _ in page.tags].count("script") == len(page.figures) + 2  # the library, and what draws
    assert not [tag for tag, attributes in page.tags if {"src", "href"} & set(attributes)]
    with (stored / "results.csv").open(newline="") as file:
        assert [row["train.steps"] for row in csv.DictReader(file)] == [f"'{odd}"] * 2

"""Text stays as it was typed, and what an earlier release made of it is still found."""

import json
import shutil
from pathlib import Path

import pytest

from tests.resolver.asking import check
from tests.support.plans import SMALL
from tests.sweeps.stored import FOLDER as STORED_SWEEP
from tests.sweeps.stored import WORDS
from trainyard import sweep
from trainyard.plan import Plan
from trainyard.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("machine")
LOOKALIKES = ["2024_03_04", "8.10", "1e3", "007", "+1", "1.", "false", "TRUE", "no", "INF"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def from_file(content, line=""):
    Path("mine.yaml").write_text(content)
    return check(line, config_dir=".", config_name="mine")


def texts(report):
    config = report.plan.config
    return config.run.dir, config.cluster.env["A"], *config.cluster.hosts


@pytest.mark.parametrize("text", LOOKALIKES)
def test_text_that_looks_like_a_number_or_a_boolean_stays(text):
    typed = check(f"run.dir={text} cluster.env.A={text} cluster.hosts=[{text}]")
    nested = check(f"run={{dir:{text}}} cluster={{env:{{A:{text}}},hosts:[{text}]}}")
    written = from_file(f"run.dir: {text}\ncluster:\n  env:\n    A: {text}\n  hosts:\n    - {text}\n")
    referred = check(f"cluster.env.A={text} run.dir=${{cluster.env.A}} cluster.hosts=[${{oc.env:NOT_SET,{text}}}]")

    assert texts(typed) == texts(nested) == texts(written) == texts(referred) == (text,) * 3


def test_numbers_stay_numbers():
    config = check("optimizer.lr=1e-4 train.steps=1_000 run.dir=lr${optimizer.lr} model.args.width=1_0").plan.config

    assert (config.train.steps, config.run.dir, config.model.args) == (1000, "lr0.0001", {"width": 10})


def test_a_stored_plan_and_a_printed_config_read_back_the_same(cli):
    words = ["cluster.env={A:8.10,B:1e3,C:false,D:''}", "tracker.name=${oc.env:PATH}${oc.env:NOT_SET,1.10}"]
    plan = check("", *words).plan
    plan.save(Path("plan.json"))

    assert plan.config.cluster.env == {"A": "8.10", "B": "1e3", "C": "false", "D": ""}
    assert plan.config.tracker.name.endswith("1.10")
    assert Plan.load(Path("plan.json")).config.tracker == plan.config.tracker
    assert from_file(cli("check", *words, "--cfg", "job")[1]).plan.config == plan.config


def test_an_option_is_chosen_by_its_name_as_typed():
    Path("optimizer").mkdir()
    Path("optimizer/1.1.yaml").write_text("lr: 0.1\n")
    Path("optimizer/1.10.yaml").write_text("lr: 0.5\n")

    assert check("optimizer=1.10", config_dir=".").plan.config.optimizer.lr == 0.5
    assert from_file("defaults:\n  - optimizer: 1.10\n").plan.config.optimizer.lr == 0.5


def test_the_fix_for_one_variable_keeps_the_others():
    asked = "cluster.env.KEPT=1 cluster.env.X=[a] cluster.env.Y=null"
    report = check(asked)

    assert report.errors[0].message == "cluster.env.X must be text, not [a]."
    assert check(asked, *report.errors[0].fix).plan.config.cluster.env == {"KEPT": "1"}


def test_the_fix_for_a_mistyped_key_keeps_its_text():
    assert check("", *check("run.dri=2024_03_04").fix).plan.config.run.dir == "2024_03_04"


@pytest.mark.parametrize(
    ("swept", "values"),
    [
        ("8.1,8.10,false", ["8.1", "8.10", "false"]),
        ("sort(choice(1.10,1.20),reverse=true)", ["1.20", "1.10"]),
        ("range(1,3)", ["1", "2"]),
    ],
)
def test_a_sweep_keeps_each_text(swept, values):
    points = sweep([*SMALL, f"cluster.env.A={swept}"], dry_run=True).to_run

    assert [check("", *point.overrides).plan.config.cluster.env["A"] for point in points] == values
    assert len({point.name for point in points}) == len(values)


def test_a_sweep_in_a_file_keeps_each_text():
    Path("mine.yaml").write_text("sweep:\n  params:\n    cluster.env.A: [8.10, no]\n    optimizer.lr: [1e-4]\n")

    points = sweep(SMALL, dry_run=True, config_dir=".", config_name="mine").to_run

    assert [point.values for point in points] == [
        {"cluster.env.A": text, "optimizer.lr": "0.0001"} for text in ("8.10", "no")
    ]


def earlier_run(name):
    """One of the stored sweep's points, which an earlier release wrote."""
    return shutil.copytree(STORED_SWEEP / "points/0d9f179a32", name)


def test_a_run_that_an_earlier_release_put_under_a_number_opens_by_that_name(cli):
    folder = RunFolder(earlier_run("20240304"))
    asked = [*WORDS[:-1], "train.steps=7"]

    assert check("run.dir=20240304", *asked).draft.facts.run.saved_step == 2
    assert check("run.dir=2024_03_04", *asked).draft.facts.run.saved_step == 0
    assert json.loads(cli("status", "20240304", "--json")[1])["dir"] == str(folder.path)


def test_a_sweep_of_an_earlier_release_keeps_its_points():
    folder = shutil.copytree(STORED_SWEEP, Path("20240304"))
    former_name = "8f8ea00279"  # what that release called the point with cluster.env.A=8.10 and train.steps=7
    (folder / "points/0d9f179a32").rename(folder / "points" / former_name)

    checked = sweep([*WORDS[:-1], "train.steps=choice(7)", "cluster.env.A=8.10,9", "run.dir=20240304"], dry_run=True)

    assert (checked.to_run[0].name, checked.to_run[0].values["cluster.env.A"]) == (former_name, "8.10")

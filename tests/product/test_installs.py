"""Installed as a user installs it, and run from outside the checkout."""

import csv
import json
import math
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.commands import losses, metrics, succeeded, trainyard
from tests.support.plans import SMALL

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "digits"
pytestmark = pytest.mark.slow


def run(*words, **options):
    return succeeded(subprocess.run(list(map(str, words)), capture_output=True, text=True, **options))


def wheel_from_the_sdist(folder):
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT)
    return next((folder / "dist").glob("*.whl"))


@pytest.mark.parametrize("source", [wheel_from_the_sdist, lambda _: f"git+file://{ROOT}"], ids=["wheel", "git"])
def test_an_installed_copy_trains_from_outside_the_checkout(source, tmp_path):
    venv.create(tmp_path / "env")
    python, site = tmp_path / "env/bin/python", next(tmp_path.glob("env/lib/*/site-packages"))
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source(tmp_path))
    # The dependencies are borrowed. A folder named in a .pth file does not bring its own .pth files along.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    outside = {"cwd": tmp_path, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}

    where = run(
        python, "-c", "import trainyard, trainyard_plugins as p; print(trainyard.__file__, p.__file__)", **outside
    )
    run(tmp_path / "env/bin/trainyard", "train", "experiment=quick", *SMALL, "run.dir=run", **outside)

    assert all(Path(path).is_relative_to(site) for path in where.stdout.split())
    assert not {"conf", "launcher", "plugins", "tests"} & {path.name for path in site.iterdir()}
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0]
    assert json.loads((tmp_path / "run/environment.json").read_text())["kernel"] == "cpu"


def test_the_defaults_lower_the_loss_by_more_than_a_fifth(tmp_path):
    succeeded(trainyard("train", cwd=tmp_path))

    (folder,) = (tmp_path / "runs").iterdir()
    assert losses(folder)[-1] < 0.8 * losses(folder)[0]


@pytest.fixture(scope="module")
def with_example(tmp_path_factory):
    """The command, with the example installed beside a package whose plugin is broken."""
    site = tmp_path_factory.mktemp("site")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, EXAMPLE)
    (broken := site / "broken-1.dist-info").mkdir()
    (broken / "METADATA").write_text("Metadata-Version: 2.1\nName: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text(
        "[trainyard.models]\nbroken = gone:net\n[trainyard.rules]\nbroken = gone:rule\n"
        "[trainyard.optimizers]\nbroken = gone:Optimizer\n"
    )
    chosen = ["--config-dir", EXAMPLE / "conf", "experiment=digits", "cluster.device=cpu", "cluster.procs_per_node=2"]
    environment = os.environ | {"PYTHONPATH": f"{site}:{os.environ['PYTHONPATH']}"}
    return lambda command, *more: trainyard(command, *chosen * (command != "doctor"), *more, env=environment)


def test_the_example_classifies_digits_on_two_ranks(with_example, tmp_path):
    tracker = ["tracker.kind=csv", "optimizer.kind=sign_sgd", "optimizer.lr=1e-3"]

    succeeded(with_example("train", "sharding.stage=3", *tracker, f"run.dir={tmp_path}"))

    assert metrics(tmp_path)[-1]["eval_loss"] < 0.7  # chance gives 2.3, and label smoothing allows no less than 0.28
    with (tmp_path / "metrics.csv").open() as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == losses(tmp_path)


def test_the_example_verifies_as_a_pipeline(with_example):
    assert "Yes: this trains" in succeeded(with_example("verify", "parallel.pp=2")).stdout


def test_the_examples_loss_on_pairs_learns_and_reports_its_own_metrics(with_example, tmp_path):
    words = ["experiment=digit_pairs", f"data.path={EXAMPLE / 'pairs.jsonl'}"]

    succeeded(with_example("train", *words, f"run.dir={tmp_path}"))

    first, *_, last = metrics(tmp_path)
    assert first["loss"] == pytest.approx(math.log(2), rel=1e-4)  # the model is still its reference
    assert (last["eval_accuracy"], last["eval_chosen_fell"]) == (1, 0)
    assert "Yes: this trains" in succeeded(with_example("verify", *words, "parallel.pp=2")).stdout


def test_the_examples_rule_runs_in_the_check(with_example):
    report = json.loads(with_example("check", "--json", "batch.global_size=2000").stdout)

    assert [f["rule"] for f in report["findings"] if f["severity"] == "error"] == ["batch-within-digits"]
    assert report["fix"] == ["batch.global_size=96"]


@pytest.mark.parametrize("choice", ["model.kind=broken", "check.rules=[broken]"])
def test_a_broken_plugin_is_named_when_it_is_chosen(with_example, choice, tmp_path):
    result = with_example("train", choice, f"run.dir={tmp_path}")

    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "The plugin broken (gone:" in result.stdout + result.stderr


def test_plugins_that_are_not_chosen_do_not_trouble_the_doctor(with_example):
    assert "adamw, lion, sgd build and agree" in succeeded(with_example("doctor")).stdout

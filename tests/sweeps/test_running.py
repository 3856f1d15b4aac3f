import json

import pytest

from tests.support.commands import losses, succeeded, trainyard, wait_until
from tests.support.scene import PATIENCE, unbroken_losses
from trainyard.resolver.checker import Checker
from trainyard.sweeps.folder import SweepFolder, SweepRecord
from trainyard.sweeps.search import Search, import_optuna

SEARCH = ["optimizer.lr=tag(log,interval(1e-5,1e-2))", "sharding.stage=1,9"]


def answer(*words):
    return json.loads(trainyard(*words, "--json").stdout)


def search_in(folder, overrides, goal="min"):
    fields = {"undo": [], "config_dirs": [], "config_name": "config", "max_failures": 5, "seed": 0, "points": []}
    record = SweepRecord(overrides=overrides, axes=[], metric="loss", goal=goal, trials=30, **fields)
    return Search(SweepFolder(folder), record, Checker(launching=True))


def test_trials_that_share_only_the_journal_differ_are_valid_and_home_in(tmp_path):
    """Each trial has a Search of its own, as each job does. The loss is a parabola with its floor at 0.3."""
    overrides, tried = ["cluster.device=cpu", "optimizer.lr=interval(0.01,1)", "sharding.stage=1,9"], []
    for number in range(30):
        search, name = search_in(tmp_path, overrides), f"trial-{number}"
        point, plan = search.choose(name)
        assert (plan.config.sharding.stage, search.chosen(name)) == (1, point)
        tried.append(plan.config.optimizer.lr)
        (run := search.folder.point(name)).metrics.write_text(
            json.dumps({"step": 1, "loss": (tried[-1] - 0.3) ** 2}) + "\n"
        )
        run.write_status("finished")
        search.tell(name)

    assert len(set(tried)) == 30
    early, late = (sorted(abs(lr - 0.3) for lr in part)[len(part) // 2] for part in (tried[:5], tried[15:]))
    assert late < early


@pytest.mark.slow
def test_a_killed_sweep_goes_on_and_a_cancelled_one_too(scene, start):
    words = ["sweep", *scene.words, "train.seed=0,1"]
    scene.ask("hold")

    def start_and_hold():
        for sign in scene.faults.glob("holding-*"):
            sign.unlink()
        sweep = start(*words)
        wait_until(lambda: list(scene.faults.glob("holding-*")) or sweep.poll() is not None, PATIENCE)
        assert sweep.poll() is None, sweep.communicate()
        return sweep

    killed = start_and_hold()
    assert "in use by process" in trainyard(*words).stderr
    killed.kill()
    scene.assert_no_process_is_left()

    cancelled = start_and_hold()
    assert answer("status", scene.run)["state"] == "running"
    assert answer("cancel", scene.run)["state"] == "stopped"
    assert cancelled.wait(PATIENCE) == 143

    scene.release()
    result = answer(*words)

    assert result["counts"] == {"finished": 2}
    (unseeded,) = (point for point in result["points"] if point["values"] == {"train.seed": "0"})
    assert losses(unseeded["dir"]) == pytest.approx(unbroken_losses(), rel=1e-5)


@pytest.mark.slow
def test_failed_points_do_not_stop_the_others_up_to_the_limit(scene):
    # A rate of 1e30 overflows at once, and the run ends after precision.max_skips steps.
    words = [*scene.words, "optimizer.lr=1e30,1e-3,2e30,2e-3", "precision.max_skips=2", "sweep.concurrency=1"]

    done = trainyard("train", "-m", *words, "sweep.max_failures=2", "--json")

    states = {point["values"]["optimizer.lr"]: point["state"] for point in json.loads(done.stdout)["points"]}
    assert done.returncode == 1
    assert states == {"1e+30": "failed", "0.001": "finished", "2e+30": "failed", "0.002": "not begun"}
    assert done.stderr.index("non-finite") < done.stderr.index("optimizer.lr=0.001")  # said at once


@pytest.mark.slow
def test_a_search_tells_optuna_its_results_and_keeps_its_space(scene):
    result = answer("sweep", *scene.words, *SEARCH, "sweep.trials=2")

    study = import_optuna().load_study(study_name="sweep", storage=search_in(scene.run, SEARCH).storage)
    assert result["counts"] == {"finished": 2}
    assert sorted(t.value for t in study.trials if t.value) == [point["value"] for point in result["points"]]
    assert "0 of 2" in succeeded(trainyard("sweep", *scene.words, *SEARCH, "sweep.trials=2")).stdout
    assert "holds a search" in trainyard("sweep", *scene.words, SEARCH[0], "sweep.trials=2").stderr

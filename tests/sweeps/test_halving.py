import json
import math
import random
import shutil

import pytest

from tests.support.commands import losses, metrics, succeeded, trainyard
from tests.support.pages import Page
from tests.support.scene import SHORT, unbroken_losses
from tests.sweeps.test_running import search_in
from trainyard.config.sections.sweep import Sweep
from trainyard.errors import Refused
from trainyard.pages.charts import key_axis
from trainyard.resolver.checker import Checker
from trainyard.runs import journal
from trainyard.runs.checkpoints import checkpoint_path
from trainyard.runs.folder import RunFolder
from trainyard.runs.pauses import Divergence
from trainyard.storage import write_json
from trainyard.sweeps.folder import Point, SweepFolder, SweepRecord
from trainyard.sweeps.halving import Halving
from trainyard.sweeps.page import results_page
from trainyard.sweeps.points import check_sweep
from trainyard.sweeps.results import collect

HALVING = Sweep(prune="halving")
STEPS = 64


def write_steps(run, curve, metric, until):
    """Leaves what a point that has trained to this step would."""
    run.path.mkdir(parents=True, exist_ok=True)
    run.metrics.unlink(missing_ok=True)
    for step in range(1, until + 1):
        journal.append(run.metrics, {"step": step, metric: curve(step)})
    checkpoint_path(run.checkpoints, until).mkdir(parents=True, exist_ok=True)
    write_json(run.plan, {"steps": STEPS})
    run.write_status("finished" if until == STEPS else "stopped")


def climb(path, curves, metric="loss", goal="min", reported=None, fails=(), group_by=()):
    """Takes points with these curves through all rungs, and returns the sweep's results."""
    folder, points = (
        SweepFolder(path),
        [Point(name, {"optimizer.lr": name, "model.hidden": name[0]}, []) for name in curves],
    )
    fields = {"undo": [], "config_dirs": [], "config_name": "config", "max_failures": 5, "seed": 0, "trials": None}
    path.mkdir(exist_ok=True)
    folder.write(
        SweepRecord(overrides=[], axes=[], metric=metric, goal=goal, points=points, group_by=list(group_by), **fields)
    )
    halving, due = Halving.begin(folder, HALVING), list(curves)
    while due:
        for name in due:
            until = STEPS >> (halving.ladder.rungs - halving.ladder.rung)
            write_steps(folder.point(name), curves[name], reported or metric, 1 if name in fails else until)
            if name in fails:
                folder.point(name).write_status("failed", "It broke.")
        due = halving.advance()
    return collect(folder)


def level(value):
    return lambda step: value


def steps_by_name(result):
    return {point.name: point.step for point in result.points}


@pytest.mark.parametrize("goal", ["min", "max"])
def test_the_better_half_goes_on_whatever_the_order(tmp_path, goal):
    curves = [(str(number), level(number if goal == "min" else -number)) for number in range(9)]
    shuffled = random.Random(0).sample(curves, len(curves))

    first, second = (climb(tmp_path / str(n), dict(order), goal=goal) for n, order in enumerate((curves, shuffled)))

    assert (
        steps_by_name(first)
        == steps_by_name(second)
        == dict(zip("012345678", [64, 64, 32, 16, 16, 8, 8, 8, 8], strict=True))
    )
    assert (first.state, first.counts, first.best.name) == ("finished", {"finished": 2, "pruned": 7}, "0")
    assert first.points[2].pruned.endswith("at step 32, place 3 of 3")


def test_points_are_pruned_and_ranked_within_their_groups(tmp_path):
    curves = {f"{width}{rate}": level(10 - width + abs(rate - width)) for rate in range(4) for width in (1, 3)}

    result = climb(tmp_path, curves, group_by=["model.hidden"])

    assert [(point.name, point.rank, point.step) for point in result.points[::4]] == [("11", 1, 64), ("33", 1, 64)]
    assert [point.step for point in result.points] == [64, 32, 16, 16] * 2
    assert result.points[1].pruned.endswith("place 2 of 2")
    assert (result.best.name, list(result.group_commands)) == ("33", ["model.hidden=1", "model.hidden=3"])


@pytest.mark.parametrize(
    ("more", "said"), [("sweep.seed=0", "Did you mean model.hidden"), ("sweep.trials=3", "A search")]
)
def test_groups_that_cannot_be_formed_are_refused(more, said):
    with pytest.raises(Refused, match=said):
        check_sweep(Checker(), ["model.hidden=32,64", "sweep.group_by=model.hiden", more])


def test_a_tie_is_not_broken_by_the_order(tmp_path):
    results = [climb(tmp_path / order, dict.fromkeys(order, level(1.0))) for order in ("abcd", "dcba")]

    assert steps_by_name(results[0]) == steps_by_name(results[1])


@pytest.mark.parametrize(("metric", "best"), [("loss", "unlucky"), ("eval_loss", "steady")])
def test_one_noisy_step_does_not_decide_but_a_held_out_value_does(tmp_path, metric, best):
    curves = {"unlucky": lambda step: 3.0 if step == 32 else 1.0, "steady": level(2.0)}

    assert climb(tmp_path, curves, metric).best.name == best


def test_a_metric_that_is_not_finite_loses_and_one_that_is_not_reported_prunes_nothing(tmp_path):
    assert climb(tmp_path / "1", {"a": level(math.nan), "b": level(9.0)}).counts == {"finished": 1, "pruned": 1}
    assert climb(tmp_path / "2", {"a": level(1), "b": level(2)}, "eval_los", reported="loss").counts == {"finished": 2}


def test_a_point_that_failed_holds_up_no_other(tmp_path):
    result = climb(tmp_path, {"a": level(1), "b": level(2), "c": level(3)}, fails="a")

    assert [(point.name, point.state) for point in result.points] == [
        ("b", "finished"),
        ("c", "pruned"),
        ("a", "failed"),
    ]


@pytest.mark.parametrize(
    ("curve", "step"),
    [
        ([5.5, 4, math.nan, math.nan, math.inf, 3], 5),
        ([5.5, 20, 30, 40], 4),
        ([math.nan] * 4, 3),
        ([5.5, 90, 90, 4, 90, 90, 4], None),  # spikes
        ([0.01, 0.9, 1.2, 0.8, 0.7], None),  # an easy first batch
    ],
)
def test_divergence_is_seen_at_the_same_step_after_any_pause(tmp_path, curve, step):
    run = RunFolder(tmp_path)
    write_steps(run, lambda number: curve[number - 1], "loss", len(curve))

    for pause in range(step or len(curve)):
        watcher = Divergence.after(run, pause)
        verdicts = [number for number, loss in enumerate(curve[pause:], pause + 1) if watcher.add({"loss": loss})]
        assert min(verdicts, default=None) == step


@pytest.mark.parametrize(("scales", "has_diverged"), [([1, 1, 1], True), ([65536, 32768, 16384], False)])
def test_skipped_steps_are_divergence_unless_a_loss_scale_explains_them(scales, has_diverged):
    watcher = Divergence()

    verdicts = [watcher.add({"loss": 5.5, "skipped": True, "loss_scale": scale}) for scale in scales]

    assert verdicts == [False, False, has_diverged]


def test_a_search_learns_as_much_from_the_first_rung_as_from_whole_runs(tmp_path):
    def rates_tried(search, settings, until):
        search.folder.write(search.record)
        Halving.begin(search.folder, settings)
        for name in search.record.names[:13]:  # the first ten are at random
            rate = search.choose(name)[1].config.optimizer.lr
            write_steps(search.folder.point(name), level((rate - 0.3) ** 2), "loss", until)
            search.tell(name)
            yield rate

    (tmp_path / "whole").mkdir()
    overrides = ["cluster.device=cpu", "optimizer.lr=interval(0.01,1)"]
    pruned, whole = search_in(tmp_path, overrides), search_in(tmp_path / "whole", overrides)

    rates = list(rates_tried(pruned, HALVING, STEPS // 8))

    assert rates == list(rates_tried(whole, Sweep(), STEPS))
    write_steps(pruned.folder.point("trial-0003"), level(0.125), "loss", STEPS)
    pruned.tell("trial-0003")
    pruned.tell("trial-0003")
    study = pruned.optuna.load_study(study_name="sweep", storage=pruned.storage)
    assert (len(study.trials), study.best_value) == (14, 0.125)
    assert study.best_params["optimizer.lr"] == pytest.approx(rates[3], rel=1e-5)


def test_the_page_shows_the_winner_first_and_never_mixes_steps(tmp_path):
    def falling(end):
        return lambda step: end + 1 / step

    result = climb(
        tmp_path, {"1e-05": falling(3), "0.001": falling(1), "0.1": falling(2), "1": falling(4)}, "eval_loss"
    )
    page = Page(results_page(result))

    assert page.headings[0].startswith("The best point: optimizer.lr=0.001")
    figure = page.figures["eval_loss at step 16, against optimizer.lr"]
    (trace,) = figure["data"]
    assert (trace["x"], trace["y"]) == ([1e-5, 0.001, 0.1, 1], [3.0625, 1.0625, 2.0625, 4.0625])
    assert trace["marker"]["symbol"] == ["x", "star", "x", "x"]
    assert figure["layout"]["xaxis"]["type"] == "log"
    assert "eval_loss at the end, against optimizer.lr" not in page.figures  # one point alone got there
    assert page.figures["eval_loss"]["data"][0]["x"] == [32, 16, 16]  # where each was pruned


@pytest.mark.parametrize(
    ("values", "kind"), [(["1", "2", "5"], "linear"), (["adamw", "lion"], "category"), (["12.1", "12.10"], "category")]
)
def test_a_keys_values_stand_by_size_or_else_by_name(values, kind):
    assert key_axis("key", values)[0]["type"] == kind


def answer(*words):
    return json.loads(succeeded(trainyard("sweep", *words, "--json")).stdout)


def states(result):
    return {point["values"]["optimizer.lr"]: (point["state"], point["step"]) for point in result["points"]}


@pytest.mark.slow
def test_a_point_that_pauses_learns_as_an_unbroken_run_and_one_that_diverges_stops_at_once(tmp_path):
    words = [*SHORT, "optimizer.lr=1e30,3e-4", f"run.dir={tmp_path}", "sweep.max_failures=1"]

    result = answer(*words, "sweep.prune=halving")

    best, diverged = result["points"]
    assert states(result) == {"0.0003": ("finished", 12), "1e+30": ("pruned", 4)}
    assert diverged["pruned"] == "diverged at step 4"
    assert "Resuming after step 6" in (tmp_path / "points" / best["name"] / "logs/launcher.log").read_text()
    assert losses(best["dir"]) == pytest.approx(unbroken_losses(), rel=1e-5)


@pytest.mark.matrix
def test_held_out_data_decides_on_two_ranks_and_a_widened_sweep_decides_again(tmp_path):
    words = [*SHORT, "data.eval_fraction=0.1", "sweep.metric=eval_loss", "sweep.prune=halving", f"run.dir={tmp_path}"]
    words += ["cluster.procs_per_node=2", "sweep.rungs=1"]

    first = answer(*words, "optimizer.lr=1e-6,1e-4")
    second = answer(*words, "optimizer.lr=1e-6,1e-4,1e-2")

    assert states(first) == {"0.0001": ("finished", 12), "1e-06": ("pruned", 6)}
    assert [record["step"] for record in metrics(first["points"][0]["dir"]) if "eval_loss" in record] == [6, 12]
    assert states(second) == states(first) | {"0.01": ("finished", 12)}


@pytest.mark.matrix
def test_nine_rates_on_the_default_model_in_half_the_steps(tmp_path, start):
    def sweep(rates, name, prune):
        words = [f"optimizer.lr={','.join(rates)}", f"run.dir={tmp_path / name}", f"sweep.prune={prune}", "--json"]
        return json.loads(start("sweep", "cluster.device=cpu", *words).communicate()[0])

    rising = [f"{10 ** (-6 + 5 * number / 8):.2g}" for number in range(9)]

    pruned = sweep(rising, "rising", "halving")
    shuffled = sweep(random.Random(0).sample(rising, 9), "shuffled", "halving")
    whole = sweep(rising, "rising", "none")

    assert states(pruned) == states(shuffled)
    assert whole["counts"] == {"finished": 9}
    assert pruned["points"][0]["name"] in [point["name"] for point in whole["points"][:2]]
    assert 2 * sum(point["step"] for point in pruned["points"]) <= sum(point["step"] for point in whole["points"])


def test_a_point_that_patience_has_ended_is_not_started_again(tmp_path):
    climb(tmp_path, {"good": level(1), "bad": level(2)})
    folder = SweepFolder(tmp_path)
    shutil.rmtree((good := folder.point("good")).checkpoints)
    write_steps(good, level(1), "loss", STEPS - 1)
    journal.append(good.metrics, {"step": STEPS - 1, "loss": 1, "stopped_early": True})
    good.write_status("finished")

    assert Halving.begin(folder, HALVING).advance() == []

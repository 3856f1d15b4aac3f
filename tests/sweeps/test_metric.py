"""What ranks a sweep's points."""

import json
import shutil

import pytest

from tests.support.plans import SMALL
from tests.sweeps.stored import FOLDER, WORDS
from trainyard import sweep
from trainyard.errors import Refused
from trainyard.resolver.checker import Checker
from trainyard.runs import journal
from trainyard.runs.checkpoints import MANIFEST, checkpoint_path
from trainyard.runs.folder import RunFolder
from trainyard.storage import content_checksum, write_json
from trainyard.sweeps.metric import value_of

POINTS = [*SMALL, "train.seed=0,1"]


@pytest.mark.parametrize(
    ("more", "metric", "goal"),
    [
        ([], "loss", "min"),
        (["data.eval_fraction=0.1"], "eval_loss", "min"),
        (["data.eval_fraction=0,0.1"], "loss", "min"),
        (["data.eval_fraction=0.1,0.2"], "loss", "min"),
        (["sweep.metric=tokens_per_second"], "tokens_per_second", "max"),
        (["sweep.metric=mine", "train.callbacks=[my.Callback]"], "mine", "min"),
    ],
)
def test_the_metric_and_its_better_end_are_chosen(more, metric, goal):
    settings = sweep([*POINTS, *more], dry_run=True).settings

    assert (settings.metric, settings.goal) == (metric, goal)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["sweep.metric=eval_los", "data.eval_fraction=0.1"], "Did you mean eval_loss?"),
        (["sweep.metric=eval_loss"], "nothing is held out"),
        (["sweep.metric=accuracy"], "Set sweep.metric to one of"),
    ],
)
def test_a_metric_that_no_point_will_have_is_refused_at_once(more, words):
    with pytest.raises(Refused, match=words):
        sweep([*POINTS, *more], dry_run=True)


def run_with(folder, records):
    run = RunFolder(folder)
    for step, record in enumerate(records, 1):
        journal.append(run.metrics, {"step": step, **record})
    return run


def test_a_training_loss_is_the_mean_of_the_last_tenth(tmp_path):
    run = run_with(tmp_path, [{"loss": loss} for loss in [9] * 27 + [3, 2, 1]])

    assert value_of(run, "loss") == 2
    journal.append(run.metrics, {"step": 31, "loss": float("nan")})
    assert value_of(run, "loss") is None


@pytest.mark.parametrize(("patience", "value"), [(None, 3.2), (1, 3.06)])
def test_under_patience_the_best_checkpoint_counts(tmp_path, patience, value):
    run = run_with(tmp_path, [{"eval_loss": loss} for loss in (3.5, 3.06, 3.2)])
    (best := checkpoint_path(run.checkpoints, 2)).mkdir(parents=True)
    manifest = {"progress": {"step": 2, "eval_loss": 3.06}}
    write_json(best / MANIFEST, manifest | {"checksum": content_checksum(manifest)})
    write_json(run.plan, {"config": {"train.patience": patience}})

    assert value_of(run, "eval_loss") == value


def test_new_points_of_a_sweep_that_had_fixed_defaults_keep_those(tmp_path):
    stored = shutil.copytree(FOLDER, tmp_path / "sweep")
    (book := tmp_path / "book.txt").write_text("words " * 999)
    asked = [*WORDS[:-1], "data=text", f"data.path={book}", "precision=bf16"]

    def learned(*more):
        config = Checker().resolve([*asked, *more]).draft.config
        return config.train.epochs, config.optimizer.lr, config.precision.main_grad, config.data.keep_tail

    assert learned(f"run.dir={stored}") == learned(f"run.dir={stored}/points/new") == (None, 3e-4, False, False)
    assert learned() == (1, 3e-3, True, True)
    assert "chooses" not in json.loads((stored / "sweep.json").read_text())


def test_losses_on_different_held_out_data_do_not_rank_the_points():
    with pytest.raises(Refused, match=r"differ in data\.eval_fraction"):
        sweep([*SMALL, "data.eval_fraction=0.1,0.2", "sweep.metric=eval_loss"], dry_run=True)

import json

import pytest

from tests.support.commands import metrics, succeeded, trainyard
from tests.support.plans import SMALL
from trainyard.errors import Refused
from trainyard_plugins.training.callbacks import load_callback


def test_a_users_callback_and_objective_add_to_the_metrics(tmp_path, importable_tests):
    own = ["train.callbacks=[tests.support.plugins.Counting]", "task._target_=tests.support.plugins.Focal"]

    succeeded(trainyard("train", *SMALL, *own, "train.steps=2", "data.eval_fraction=0.1", f"run.dir={tmp_path}"))

    records = metrics(tmp_path)
    assert [record["steps_of_this_launch"] for record in records] == [1, 2]
    assert records[-1]["eval_doubled"] == 2 * records[-1]["eval_loss"]
    assert (tmp_path / "finished-0").exists()
    assert json.loads((tmp_path / "environment.json").read_text())["attention"] == "cpu-flash"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("collections.Counter", "must be a subclass"),
        ("nowhere.Class", "could not be loaded"),
        ("mine", "No plugin named"),
    ],
)
def test_what_is_no_callback_is_refused(name, words):
    with pytest.raises(Refused, match=words):
        load_callback(name)

"""Saves by the clock, and checkpoints that are never pruned."""

from tests.support.commands import succeeded, trainyard
from tests.support.plans import SMALL


def saved(run):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*"))


def test_the_clock_of_one_rank_makes_all_save(tmp_path, importable_tests):
    """The last rank takes a quarter of a second for each step, which is the whole interval."""
    slow = ["cluster.procs_per_node=2", "train.callbacks=[tests.support.troubles.SlowLastRank]"]
    saving = ["checkpoint.minutes=0.004", "checkpoint.keep=9", "train.steps=4"]

    succeeded(trainyard("train", *SMALL, *slow, *saving, f"run.dir={tmp_path}"))

    assert saved(tmp_path) == [1, 2, 3, 4]


def test_milestones_outlive_pruning_and_a_launch_that_turns_them_off(tmp_path):
    words = ["train", *SMALL, "checkpoint.every=2", "checkpoint.keep=1", f"run.dir={tmp_path}"]

    succeeded(trainyard(*words, "train.steps=8", "checkpoint.keep_every=3"))
    assert saved(tmp_path) == [3, 6, 8]

    succeeded(trainyard(*words, "train.steps=11", "checkpoint.keep_every=0"))
    assert saved(tmp_path) == [3, 6, 11]

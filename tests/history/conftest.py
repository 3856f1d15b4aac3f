import shutil

import pytest

from tests.data.preparing import write_lines
from tests.support.commands import succeeded, trainyard
from tests.support.plans import SMALL

MARKUP = "<img src=x onerror=alert(1)></script>"


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Three runs: `b` has another rate from its fourth step on, and `c` is `a` in another layout."""
    folder = tmp_path_factory.mktemp("team")
    write_lines(folder / "a.jsonl", [{"text": f"line {number} " * 6} for number in range(60)])
    words = [*SMALL, "data=text", "data.path=a.jsonl", "data.eval_fraction=0.1", "train.steps=6", "schedule=wsd"]
    words += ["optimizer.lr=0.01", "checkpoint.every=1", "checkpoint.keep=9", "train.eval_every=3"]
    words += [f"train.sample_prompts=['{MARKUP}']", "train.sample_tokens=2", "data.cache_dir=cache"]
    for name, change in (
        ("a", "train.seed=0"),
        ("b", "schedule.decay_fraction=0.67"),
        ("c", "cluster.procs_per_node=2"),
    ):
        succeeded(trainyard("train", *words, change, f"run.dir=runs/{name}", cwd=folder))
    return folder


@pytest.fixture
def runs(trained, tmp_path):
    return shutil.copytree(trained / "runs", tmp_path / "runs", symlinks=True)

"""A poisoned batch is named, and under rollback it is as if it had never been there."""

import json

import numpy as np
import pytest

from tests.support.commands import losses, metrics, succeeded, trainyard
from tests.support.plans import SMALL
from trainyard.runs.skips import batch_number
from trainyard_plugins.training.spike_detector import SpikeDetector

ROWS, BATCH, POISONED, STEPS = 400, 4, 45, 60
# Plain SGD without clipping, so that one bad batch does harm.
RUN = [*SMALL, "data=tokens", "data.packing=false", f"batch.global_size={BATCH}", f"train.steps={STEPS}"]
RUN += ["optimizer=sgd", "optimizer.lr=0.3", "optimizer.momentum=0.9", "clipping=none", "checkpoint.every=20"]


def samples_of(batch):
    return np.random.RandomState([0, 0]).permutation(ROWS)[batch * BATCH :][:BATCH].tolist()


def spikes_in(losses, norms):
    recent = SpikeDetector()
    records = ({"loss": loss, "grad_norm": norm, "skipped": False} for loss, norm in zip(losses, norms, strict=True))
    return [step for step, record in enumerate(records) if recent.add(record)]


def test_noise_is_no_spike_and_a_jump_is():
    generator = np.random.default_rng(0)
    losses = (2 + 8 * np.exp(-np.arange(20_000) / 50)) * generator.lognormal(0, 0.15, 20_000)
    norms = generator.lognormal(0, 0.4, 20_000)
    assert spikes_in(losses, norms) == []

    losses[5000], norms[9000] = 9.0, 60.0

    assert spikes_in(losses, norms) == [5000, 9000]


def test_each_skip_moves_the_later_steps_on_by_one_batch():
    assert [batch_number(done, [4, 1, 2]) for done in range(4)] == [0, 3, 5, 6]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Rows that count upwards by ones and twos, and the same with noise in the rows of one step."""
    folder, generator = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    rows = generator.integers(1, 3, size=(ROWS, 17)).cumsum(1) % 8
    np.save(folder / "clean.npy", rows)
    samples = samples_of(POISONED - 1)
    rows[samples] = generator.integers(100, 104, size=(BATCH, 17))
    np.save(folder / "poisoned.npy", rows)
    return f"data.path={folder / 'clean.npy'}", f"data.path={folder / 'poisoned.npy'}", samples


@pytest.mark.slow
def test_a_rollback_ends_near_the_clean_run_and_a_resume_in_another_layout_repeats_it(tmp_path, data):
    clean, poisoned, samples = data
    run, layout = tmp_path / "run", ["cluster.procs_per_node=2", "sharding.stage=3"]
    quiet = succeeded(trainyard("train", *RUN, clean, f"run.dir={tmp_path / 'clean'}"))
    warned = succeeded(trainyard("train", *RUN, poisoned, f"run.dir={tmp_path / 'warned'}"))
    words = ["train", *RUN, poisoned, f"run.dir={run}", "train.on_spike=rollback"]

    done = succeeded(trainyard(*words, *layout))

    assert "spike" not in quiet.stdout
    assert f"Step {POISONED} is a spike" in warned.stdout
    assert f"Its samples are {', '.join(map(str, samples))};" in warned.stdout
    assert "goes back to step 40" in done.stdout
    assert [record["step"] for record in metrics(run)] == list(range(1, STEPS + 1))
    ends = {name: np.mean(losses(tmp_path / name)[-10:]) for name in ("run", "clean", "warned")}
    assert ends["run"] == pytest.approx(ends["clean"], rel=0.02)
    assert ends["warned"] > 1.05 * ends["clean"]  # so the batch does harm

    rolled_back = losses(run)
    (run / "checkpoints" / f"step-{STEPS:08d}").rename(tmp_path / "lost")
    resumed = succeeded(trainyard(*words, "parallel.tp=2"))
    assert "spike" not in resumed.stdout
    assert losses(run) == pytest.approx(rolled_back, rel=1e-3)

    shown = json.loads(succeeded(trainyard("data", f"run.dir={run}", f"--step={POISONED}", "--json")).stdout)
    assert [sample["sample"] for sample in shown["skipped"]] == samples
    assert [sample["sample"] for sample in shown["preview"]] == samples_of(POISONED)


@pytest.mark.slow
def test_stop_saves_nothing_of_the_spike_and_rollback_can_go_back_to_the_start(tmp_path, data):
    words = ["train", *RUN, data[1], f"run.dir={tmp_path}", "checkpoint.every=0"]

    stopped = trainyard(*words, "train.on_spike=stop")
    before = losses(tmp_path)
    assert stopped.returncode == 1
    assert "train.on_spike=rollback" in stopped.stderr
    assert not list(tmp_path.glob("checkpoints/step-*"))

    assert "goes back to step 0" in succeeded(trainyard(*words, "train.on_spike=rollback")).stdout
    assert losses(tmp_path)[: POISONED - 1] == before[:-1]


@pytest.mark.slow
def test_rollbacks_are_limited(tmp_path, data):
    rows = np.load(data[1].partition("=")[2])
    rows[samples_of(POISONED + 2)] = 200
    np.save(tmp_path / "twice.npy", rows)
    asked = [f"data.path={tmp_path / 'twice.npy'}", "train.on_spike=rollback", "train.max_rollbacks=1"]

    failed = trainyard("train", *RUN, *asked, f"run.dir={tmp_path / 'run'}")

    assert failed.returncode == 1
    assert "has used its 1 rollback(s)" in failed.stderr

"""Kills, a full disk and damaged files, at random moments, give clear errors, and then the unbroken run's losses."""

import random
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.support.commands import losses, succeeded, trainyard
from tests.support.disks import small_disk
from tests.support.plans import SMALL
from tests.support.scene import PATIENCE

STEPS = 150
RUN = [*SMALL, f"train.steps={STEPS}", "checkpoint.every=5", "cluster.procs_per_node=2", "sharding.stage=2"]
BACKUP = {}  # what each damaged file held

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    succeeded(trainyard("train", *RUN, f"run.dir={run}"))
    return losses(run)


def kill_one(launcher, chance, disk):
    with suppress(psutil.Error):
        family = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
        chance.choice(family).send_signal(signal.SIGKILL)


def fill_the_disk(launcher, chance, disk):
    disk.fill(leave=chance.choice([0, 8192, 200_000]))


def damage_a_file(launcher, chance, disk):
    """The ranks read most files only as they start, so the run is then killed."""
    patterns = ["run/checkpoints/step-*/*", "run/checkpoints/step-*/*", "cache/*/*", "run/*.json"]
    files = [file for file in sorted(disk.path.glob(chance.choice(patterns))) if file.is_file()]
    with suppress(OSError, IndexError), (path := chance.choice(files)).open("r+b") as file:
        whole = file.read()
        file.seek(len(whole) // 2)
        file.write(bytes(64))
        BACKUP[path] = whole
    kill_one(launcher, chance, disk)


def wait_for_a_moment(launcher, chance, metrics):
    """Mostly one among the steps, and sometimes one while the run starts."""
    size = metrics.stat().st_size if metrics.exists() else 0
    if chance.random() < 0.25:
        time.sleep(chance.uniform(0, 5))
        return
    goal = size + chance.randrange(500, 8000)
    while launcher.poll() is None and (metrics.stat().st_size if metrics.exists() else 0) < goal:
        time.sleep(0.005)


def assert_is_clear(code, errors):
    assert "Traceback" not in errors
    assert code in (0, -signal.SIGKILL) or errors.startswith("error: ") or code == 2, (code, errors)


@pytest.mark.parametrize("seed", range(2))
def test_each_blow_gives_a_clear_error_and_the_run_ends_in_the_unbroken_losses(tmp_path, start, unbroken, seed):
    chance = random.Random(seed)
    blows = [kill_one, fill_the_disk, damage_a_file, chance.choice([kill_one, fill_the_disk, damage_a_file])]
    chance.shuffle(blows)
    with small_disk(tmp_path / "disk") as disk:
        run = disk.path / "run"
        words = ["train", *RUN, f"run.dir={run}", f"data.cache_dir={disk.path / 'cache'}"]
        for blow in blows:
            launcher = start(*words)
            wait_for_a_moment(launcher, chance, run / "metrics.jsonl")
            blow(launcher, chance, disk)
            errors = launcher.communicate(timeout=PATIENCE)[1]
            disk.free()
            assert_is_clear(launcher.returncode, errors)

        last = trainyard(*words)

        assert_is_clear(last.returncode, last.stderr)
        if last.returncode:  # only what no launch can mend may be left
            assert "No whole checkpoint is left" in last.stdout or "cannot be read" in last.stdout
            for path, whole in BACKUP.items():  # as the error advises
                if path.is_relative_to(disk.path) and path.exists():
                    path.write_bytes(whole)
            succeeded(trainyard(*words))
        assert losses(run) == unbroken

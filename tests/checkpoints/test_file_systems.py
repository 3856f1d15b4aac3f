"""File systems that lack something, as mounted buckets do, or that fail for a moment."""

import errno
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.commands import losses, succeeded, trainyard
from tests.support.scene import SHORT, unbroken_losses
from trainyard.runs.checkpoints import (
    MANIFEST,
    checkpoint_path,
    draft_of,
    list_checkpoints,
    newest_step,
    prune,
    tidy_up,
)
from trainyard.storage import content_checksum, move_folder, write_json

pytestmark = pytest.mark.cold


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built, source = tmp_path_factory.mktemp("c") / "lacks.so", Path(__file__).parents[1] / "support/file_systems.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", built, source, "-ldl"], check=True)
    return built


@pytest.fixture
def lacking(library, tmp_path):
    return lambda what: os.environ | {"LD_PRELOAD": str(library), "LACKS": what, "LACKS_BELOW": str(tmp_path)}


@pytest.mark.slow
def test_a_run_does_without_all_that_it_can(lacking, tmp_path):
    bucket, run = lacking("folder-rename modes links times fsync"), tmp_path / "run"
    words = [*SHORT, f"data.cache_dir={tmp_path / 'tokens'}", "data.eval_fraction=0.1", "train.eval_every=2"]
    words += ["schedule=constant", "cluster.procs_per_node=2"]

    succeeded(trainyard("train", *words, "train.steps=6", f"run.dir={run}", env=bucket))
    succeeded(trainyard("train", *words, f"run.dir={run}", env=bucket))
    succeeded(trainyard("export", run, tmp_path / "out", "--best", env=bucket))

    succeeded(trainyard("train", *words, f"run.dir={tmp_path / 'plain'}"))
    assert losses(run) == pytest.approx(losses(tmp_path / "plain"), rel=1e-6)
    kept = {path.name for path in (tmp_path / "plain/checkpoints").iterdir()}
    assert {path.name for path in (run / "checkpoints").iterdir()} == kept - {"best"} != kept


def test_what_it_cannot_do_without_is_refused_by_the_check(lacking, tmp_path):
    refused = trainyard("check", f"run.dir={tmp_path / 'run'}", env=lacking("file-rename"))

    assert refused.returncode == 2
    assert "cannot rename a file over another" in refused.stdout
    assert "checkpoint.store" in refused.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_whole_checkpoint_outlives_a_failure_to_name_it(lacking, tmp_path):
    train = ["train", *SHORT, f"run.dir={tmp_path}"]

    failed = trainyard(*train, env=lacking("a-moment"))

    assert failed.returncode == 1
    assert "is whole" in failed.stderr
    assert "space" not in failed.stderr
    assert "optimizer.lr was" in trainyard(*train, "optimizer.lr=0.1").stdout
    assert "Resuming after step 2." in succeeded(trainyard(*train)).stdout
    assert losses(tmp_path) == pytest.approx(unbroken_losses(), rel=1e-6)


def write_checkpoint(folder):
    folder.mkdir(parents=True)
    for name in ("a", "z"):
        (folder / name).touch()
    write_json(folder / MANIFEST, {"progress": {}, "checksum": content_checksum({"progress": {}})})


class Killed(BaseException):
    pass


@pytest.mark.parametrize("operations", range(12))
def test_a_kill_between_any_two_files_leaves_only_whole_checkpoints(tmp_path, monkeypatch, operations):
    older, newer = (checkpoint_path(tmp_path, step) for step in (1, 2))
    write_checkpoint(older)
    write_checkpoint(draft_of(newer))
    left = iter(range(operations))

    def counted(operation):
        def run(*arguments, **options):
            if next(left, None) is None:
                raise Killed
            return operation(*arguments, **options)

        return run

    def refuse(*_):
        raise OSError(errno.ENOSYS, "not implemented")

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", refuse)
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(os, name, counted(getattr(os, name)))
        try:
            move_folder(draft_of(newer), newer, MANIFEST)
            prune(tmp_path, 1)
        except Killed:
            assert operations < 11

    assert all(len(list(saved.path.iterdir())) == 3 for saved in list_checkpoints(tmp_path))
    assert newest_step(tmp_path) == 2
    tidy_up(tmp_path)
    prune(tmp_path, 1)
    assert sorted(tmp_path.rglob("*")) == [newer, newer / "a", newer / MANIFEST, newer / "z"]


def test_a_file_that_is_written_again_keeps_its_mode(tmp_path):
    (shared := tmp_path / "calibration.json").touch()
    shared.chmod(0o664)

    write_json(shared, {})

    assert shared.stat().st_mode & 0o777 == 0o664


@pytest.mark.parametrize(
    "words",
    [
        "train run.dir=s3://b/x",
        "check data.cache_dir=gs://b/x",
        "sweep run.dir=s3://b/x train.seed=0,1",
        "status az://b/x",
        "export . s3://b/x",
    ],
)
def test_a_url_is_never_taken_for_a_folder(cli, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)

    code, output, errors = cli(*words.split())

    assert (code, "URL" in output + errors) == (2, True)
    assert not list(tmp_path.iterdir())

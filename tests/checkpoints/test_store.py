"""checkpoint.store, against a real S3 server."""

import json
import os
import shutil
import threading
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.support.commands import losses, metrics, succeeded, trainyard, wait_until
from tests.support.s3 import KEY
from tests.support.scene import PATIENCE, SHORT, STEPS, files_that_hold, unbroken_losses
from trainyard.errors import Refused, RunFailed
from trainyard.host.objects import ObjectStore
from trainyard.runs.folder import RunFolder
from trainyard.runs.store import lease as lease_module
from trainyard.runs.store.fetching import local_path
from trainyard.runs.store.lease import Lease
from trainyard_plugins.base.boxes import Box
from trainyard_plugins.checkpoints.reader import Checkpoint

pytestmark = pytest.mark.slow
TWO_RANKS = ["cluster.procs_per_node=2", "sharding.stage=3"]
HASTY = {"TRAINYARD_TIMER_STORE_RETRY": "2", "TRAINYARD_TIMER_STORE_BEAT": "1"}


def train(bucket, run, *words, **options):
    return trainyard("train", *SHORT, f"checkpoint.store={bucket.url}", f"run.dir={run}", *words, **options)


def events(run):
    return (run / "logs/events.jsonl").read_text()


def test_a_run_that_is_killed_in_mid_upload_and_loses_its_folder_resumes_in_another_layout(bucket, scene, start):
    scene.ask("hold")
    launcher = start("train", *scene.words, *TWO_RANKS, f"checkpoint.store={bucket.url}", "checkpoint.keep=1")
    scene.wait_until_held(launcher)
    wait_until(lambda: bucket.steps() == [2])
    second = train(bucket, scene.root / "second")
    bucket.stalls_at = b"/rank-00001"

    scene.release()
    assert bucket.has_stalled.wait(PATIENCE)
    wait_until(lambda: len([name for name in bucket.sizes() if "rank-00000" in name]) == 4)
    for process in (*psutil.Process(launcher.pid).children(recursive=True), launcher):
        process.kill()
    scene.assert_no_process_is_left()
    shutil.rmtree(scene.run)
    bucket.stalls_at = None

    assert (second.returncode, "is in use by process" in second.stderr) == (2, True)
    assert bucket.steps() == [2]
    new_machine = os.environ | {"TRAINYARD_CACHE": str(scene.root / "cache")}
    layout = ["cluster.procs_per_node=2", "parallel.tp=2", "checkpoint.keep=1"]
    resumed = succeeded(train(bucket, run := scene.root / "elsewhere", *layout, env=new_machine))
    assert "Resuming after step 2." in resumed.stdout
    assert losses(run) == pytest.approx(unbroken_losses(), rel=1e-5)
    assert {name.split("/")[1] for name in bucket.sizes() if name.startswith("checkpoints/")} == {"step-00000012"}
    assert bucket.read("metrics.jsonl") == (run / "metrics.jsonl").read_bytes()
    assert not files_that_hold(KEY, scene.root / "elsewhere")


def test_training_goes_on_while_the_server_is_away_and_the_store_catches_up(bucket, scene, start):
    scene.ask("hold")
    words = [*scene.words, *TWO_RANKS, f"checkpoint.store={bucket.url}", "checkpoint.keep_every=6"]
    launcher = start("train", *words, env=os.environ | HASTY)
    scene.wait_until_held(launcher)
    wait_until(lambda: bucket.steps() == [2])

    bucket.server.kill()
    scene.release()
    try:
        wait_until(lambda: scene.checkpoints()[-1] == STEPS and "could not be sent" in events(scene.run), PATIENCE)
    finally:
        bucket.server.start()

    output, errors = launcher.communicate(timeout=PATIENCE)
    assert launcher.returncode == 0, errors
    assert "does not answer" in output
    assert "answers again" in output
    assert bucket.steps() == scene.checkpoints() == [6, 10, 12]
    shutil.rmtree(scene.run)
    for step in (10, 12):
        bucket.remove(f"checkpoints/step-{step:08d}/manifest.json")
    assert "Resuming after step 6." in succeeded(train(bucket, scene.run)).stdout
    assert losses(scene.run) == pytest.approx(unbroken_losses(), rel=1e-5)


def test_a_run_that_ends_during_an_outage_says_so_and_the_same_command_sends_it(bucket, scene, start):
    scene.ask("hold")
    words = ["train", *scene.words, f"checkpoint.store={bucket.url}"]
    launcher = start(*words, env=os.environ | HASTY | {"TRAINYARD_TIMER_STORE_PATIENCE": "2"})
    scene.wait_until_held(launcher)
    wait_until(lambda: bucket.steps() == [2])

    bucket.is_away = True
    scene.release()

    assert "Step 12 could not be sent" in launcher.communicate(timeout=PATIENCE)[1]
    assert (launcher.returncode, scene.checkpoints()[-1], bucket.steps()) == (1, STEPS, [2])
    bucket.is_away = False
    succeeded(trainyard(*words))
    assert bucket.steps() == [10, 12]


def test_export_eval_and_a_new_run_take_the_url_and_the_child_outlives_its_parent(bucket, tmp_path):
    parent, held_out = tmp_path / "parent", ["data.eval_fraction=0.1", "train.eval_every=4"]
    succeeded(train(bucket, parent, *held_out))
    succeeded(trainyard("export", parent, tmp_path / "from-folder", "--best"))
    last = metrics(parent)[-1]
    shutil.rmtree(parent)

    succeeded(trainyard("export", bucket.url, tmp_path / "from-store", "--best"))
    evaluated = json.loads(succeeded(trainyard("eval", f"{bucket.url}/checkpoints/step-00000012/", "--json")).stdout)
    child = [f"train.init_from={bucket.url}", "data.seq_len=16", "model.freeze=[embed_tokens]", "schedule=constant"]
    child.append(f"checkpoint.store={bucket.url}/child")
    succeeded(trainyard("train", *child, "train.steps=2", f"run.dir={tmp_path / 'child'}"))

    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("from-store", "from-folder"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert evaluated["eval_loss"] == pytest.approx(last["eval_loss"], rel=1e-6)
    succeeded(trainyard("train", *child[:-1], "train.steps=4", f"run.dir={tmp_path / 'unbroken'}"))
    for name in bucket.sizes():
        if not name.startswith("child/"):
            bucket.remove(name)
    succeeded(trainyard("train", *child, "train.steps=4", f"run.dir={tmp_path / 'moved'}"))
    assert losses(tmp_path / "moved") == pytest.approx(losses(tmp_path / "unbroken"), rel=1e-6)


def test_a_reader_fetches_its_own_boxes_and_notices_damage(bucket, tmp_path):
    wide = ["model.hidden=512", "model.ffn=2048", "train.steps=1"]
    succeeded(train(bucket, tmp_path / "run", *wide))
    local = Checkpoint(tmp_path / "run/checkpoints/step-00000001")
    stored = Checkpoint(local_path(f"{bucket.url}/checkpoints/step-00000001"))
    (file,) = stored.files
    size, bucket.fetched = stored.files[file]["size"], 0

    for name, shape in stored.shapes.items():
        quarter = Box.whole(shape).narrow(0, range(shape[0] // 4, shape[0] // 2))
        for kind in ("weight", "exp_avg", "exp_avg_sq"):
            assert torch.equal(stored.read(kind, name, quarter), local.read(kind, name, quarter))

    assert size > 1 << 24  # so it went in parts
    assert 0.25 < bucket.fetched / size < 0.35
    name, shape = max(stored.shapes.items(), key=lambda item: item[1][0] * item[1][-1])
    columns = Box.whole(shape).narrow(1, range(3, 50))
    assert torch.equal(stored.read("weight", name, columns), local.read("weight", name, columns))
    content = bytearray(bucket.read(key := f"checkpoints/step-00000001/{file}"))
    content[-1000] ^= 1
    bucket.write(key, bytes(content))
    damaged = trainyard("export", bucket.url, tmp_path / "out")
    assert (damaged.returncode, "does not match its checksum" in damaged.stderr) == (2, True)


def test_a_checkpoint_that_lost_a_file_is_passed_over_and_replaced(bucket, tmp_path):
    succeeded(train(bucket, tmp_path / "first"))
    bucket.remove(next(name for name in bucket.sizes() if "step-00000012" in name and name.endswith(".safetensors")))

    resumed = succeeded(train(bucket, tmp_path / "second", "checkpoint.keep=1"))

    assert "the run goes on from step 10" in resumed.stdout
    assert losses(tmp_path / "second") == pytest.approx(unbroken_losses(), rel=1e-5)
    assert bucket.steps() == [12]
    Checkpoint(local_path(f"{bucket.url}/checkpoints/step-00000012")).verify()


def test_a_store_holds_one_run_which_a_folder_may_join_later(bucket, tmp_path, cli):
    succeeded(trainyard("train", *SHORT, f"run.dir={tmp_path / 'late'}"))
    shutil.copytree(tmp_path / "late", tmp_path / "other")
    succeeded(train(bucket, tmp_path / "late"))
    check = ["check", *SHORT, f"checkpoint.store={bucket.url}"]

    assert bucket.steps() == [10, 12]
    assert "hold different runs" in cli(*check, f"run.dir={tmp_path / 'other'}")[1]
    code, output, _ = cli(*check, "optimizer.lr=0.1")
    assert (code, f"The run in {bucket.url} cannot go on" in output) == (2, True)


def test_each_point_of_a_sweep_has_a_store_of_its_own(bucket, tmp_path):
    sweep = ["sweep", *SHORT, "train.steps=2", "train.seed=0,1", f"checkpoint.store={bucket.url}", "--json"]
    first = json.loads(succeeded(trainyard(*sweep, f"run.dir={tmp_path / 'first'}")).stdout)

    for point in first["points"]:
        stored = bucket.read(f"points/{point['name']}/metrics.jsonl")
        assert stored == (tmp_path / "first/points" / point["name"] / "metrics.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("url", "variables", "said"),
    [
        ("s3://no-such-bucket/run", {}, "NoSuchBucket"),
        ("{}", {"AWS_SECRET_ACCESS_KEY": "a-wrong-key-0f-the-user"}, "SignatureDoesNotMatch"),
        ("{}", {"AWS_ACCESS_KEY_ID": None}, "no credentials were found"),
        ("{}", {"AWS_ENDPOINT_URL": "away"}, "does not answer"),
        ("{}/taken", {}, "its config.yaml would be lost"),
        ("/some/folder", {}, "s3://BUCKET/PREFIX"),
    ],
)
def test_the_check_tries_the_access(bucket, cli, monkeypatch, url, variables, said):
    bucket.write("taken/config.yaml", b"theirs: 1")
    for name, value in variables.items():
        if value == "away":
            bucket.is_away = True
        elif value:
            monkeypatch.setenv(name, value)
        else:
            monkeypatch.delenv(name)

    code, output, _ = cli("check", f"checkpoint.store={url.format(bucket.url)}")

    assert (code, said in " ".join(output.split())) == (2, True), output
    assert list(bucket.sizes()) == ["taken/config.yaml"]


def test_credentials_may_come_from_a_profile_or_from_the_config(bucket, cli, monkeypatch, tmp_path):
    endpoint, key_id, key = (
        bucket.variables[f"AWS_{name}"] for name in ("ENDPOINT_URL", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY")
    )
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("MINE", key)
    in_config = [
        f"AWS_ENDPOINT_URL='{endpoint}'",
        f"AWS_ACCESS_KEY_ID={key_id}",
        "AWS_SECRET_ACCESS_KEY=${oc.env:MINE}",
    ]

    assert cli("check", f"checkpoint.store={bucket.url}", *(f"cluster.env.{text}" for text in in_config))[0] == 0
    profile = f"[profile team]\nendpoint_url={endpoint}\naws_access_key_id={key_id}\naws_secret_access_key={key}\n"
    (tmp_path / "config").write_text(profile)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "team")
    assert cli("check", f"checkpoint.store={bucket.url}")[0] == 0
    assert bucket.sizes() == {}


@pytest.fixture
def leases(bucket, tmp_path, monkeypatch):
    """Each is of another folder, on a machine of its own."""
    monkeypatch.setattr(lease_module, "BEAT_SECONDS", 0.5)
    monkeypatch.setattr(lease_module, "SILENCE_SECONDS", 3)
    monkeypatch.setattr(lease_module, "is_alive_here", lambda owner: None)
    return [Lease(bucket.url, RunFolder(tmp_path / str(number))) for number in range(6)]


def test_of_many_launches_one_gets_the_store(leases):
    outcomes, everyone = [], threading.Barrier(len(leases))

    def contend(lease):
        everyone.wait()
        try:
            with lease:
                outcomes.append("won")
                everyone.wait()
        except Refused:
            outcomes.append("refused")
            everyone.wait()

    threads = [threading.Thread(target=contend, args=(lease,)) for lease in leases]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    assert sorted(outcomes) == ["refused"] * 5 + ["won"]


def test_a_frozen_owner_is_waited_out_and_then_writes_no_more(leases, monkeypatch):
    frozen, successor = leases[:2]
    monkeypatch.setattr(frozen, "_beat", lambda: None)

    with frozen:
        began = time.monotonic()
        with successor:
            assert time.monotonic() - began > 2
            with pytest.raises(RunFailed, match="Another launch has taken"):
                frozen.confirm()
            successor.confirm()


def test_a_server_that_ignores_conditions_is_refused(bucket, monkeypatch):
    store = ObjectStore(bucket.url)
    monkeypatch.setattr(store, "replace", lambda name, content, version: store.write(name, content) or {"e_tag": "1"})

    with pytest.raises(Refused, match="ignores conditional writes"):
        store.try_writing()

"""Against a real control plane. Unless a scene is `visible`, no command here can see the volume."""

import json
import os
import signal
import subprocess

import pytest

from tests.clusters.control_plane import TWO_PODS
from tests.support.commands import COMMAND, losses, metrics, succeeded, wait_until
from tests.support.s3 import KEY
from tests.support.scene import ODD, PATIENCE, SECRET, STEPS, command_lines, files_that_hold, unbroken_losses
from trainyard.config.overrides import format_changes

pytestmark = pytest.mark.slow
TEXT = f"{ODD} $(HF_HOME) $$"


def status_once(kube, scene, holds):
    return wait_until(lambda: holds(status := kube.answer("status", scene.named)) and status, PATIENCE)


def test_two_pods_of_which_one_is_deleted_give_the_losses_of_one_unbroken_process(kube):
    scene = kube.scene("My Run $(touch ran)")
    kube.kubectl("create", "secret", "generic", "theirs", "--from-literal=key=by reference")
    variables = {"cluster.env.TEXT": TEXT, "cluster.env.TOKEN": "${oc.env:MY_TOKEN}"}
    train = ["train", *scene.words, *TWO_PODS, *format_changes(variables), "cluster.secrets=['THEIRS=theirs/key']"]
    scene.ask("hold")

    submitted = kube.answer(*train, "cluster.max_restarts=0", MY_TOKEN=SECRET)
    scene.wait_until_held()

    seen = scene.seen_by(1)["environment"]
    assert (seen["TEXT"], seen["TOKEN"], seen["THEIRS"], seen["WORLD_SIZE"]) == (TEXT, SECRET, "by reference", "2")
    assert not [line for line in command_lines() if scene.words[-1] in line]
    assert SECRET not in json.dumps(kube.get("jobs,pods"))
    assert "in use by Kubernetes job" in kube.trainyard(*train, MY_TOKEN=SECRET).stderr
    running = status_once(kube, scene, lambda status: status["step"] == 3)
    assert (running["state"], running["job"], running["steps"]) == ("running", submitted["job"], STEPS)

    kube.kubectl("delete", kube.pod(1))
    scene.release()

    assert scene.checkpoints()[-1] in (4, 5)
    ended = kube.ending(scene)
    assert (ended["state"], ended["step"], ended["restarts"]) == ("finished", STEPS, 0)
    assert losses(scene.run) == pytest.approx(unbroken_losses(), rel=1e-5)
    assert "Resuming after step" in succeeded(kube.trainyard("logs", scene.named)).stdout
    assert not list(kube.mount.iterdir())
    assert not files_that_hold(SECRET, scene.run)


def test_a_sweep_of_four_points_runs_two_at_a_time(kube, tmp_path):
    scene = kube.scene()
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/seeds.yaml").write_text("# @package _global_\nsweep.params.train.seed: [0, 1, 2, 3]\n")
    scene.ask("hold")

    kube.answer("sweep", "--config-dir", tmp_path, "experiment=seeds", *scene.words, "sweep.concurrency=2")
    wait_until(lambda: len(list(scene.faults.glob("holding-*"))) == 2, PATIENCE)

    status_once(kube, scene, lambda status: status["counts"] == {"running": 2, "queued": 2})
    scene.release()
    ended = kube.ending(scene)
    assert (ended["state"], ended["counts"], len(kube.get("pods"))) == ("finished", {"finished": 4}, 2)
    assert json.loads((scene.run / "results.json").read_text())["points"] == ended["points"]
    assert f"--config-dir {tmp_path}" in ended["best_command"]
    (first,) = (point["name"] for point in ended["points"] if point["values"] == {"train.seed": "0"})
    assert losses(scene.run / "points" / first) == pytest.approx(unbroken_losses(), rel=1e-5)


def test_cancel_saves_and_leaves_no_object_behind(kube):
    scene = kube.scene()
    scene.ask("hold")
    kube.answer("train", *scene.words, *TWO_PODS, "cluster.env.TOKEN=${oc.env:MY_TOKEN}", MY_TOKEN=SECRET)
    scene.wait_until_held()
    assert {name.split()[0] for name in kube.objects()} == {"Job", "Pod", "Service", "Secret", "NetworkPolicy"}

    assert kube.answer("cancel", scene.named)["state"] == "stopped"

    assert kube.objects() == []
    assert (scene.status()["state"], scene.checkpoints()[-1]) == ("stopped", len(metrics(scene.run)))
    assert kube.answer("status", scene.named)["state"] == "stopped"


def test_a_config_that_the_pod_refuses_is_not_retried(kube):
    scene = kube.scene()
    missing = format_changes({"data.path": str(kube.mount / "missing.txt")})

    refused = kube.trainyard("train", *scene.words, "data=text", *missing, "--wait")

    assert refused.returncode == 2
    assert "There is no file or folder" in refused.stderr
    assert len(kube.get("pods")) == 1


def test_a_pending_pod_is_reported_with_the_schedulers_reason_also_to_another_machine(kube, tmp_path):
    scene = kube.scene()
    kube.answer("train", *scene.words, "cluster.device=cuda", "cluster.procs_per_node=12")

    status_once(kube, scene, lambda status: "Insufficient nvidia.com/gpu" in status["detail"])

    assert kube.answer("status", scene.named, TRAINYARD_CACHE=str(tmp_path))["state"] == "queued"
    assert kube.answer("cancel", scene.named, TRAINYARD_CACHE=str(tmp_path))["state"] == "stopped"
    assert kube.objects() == []


def test_what_the_server_refuses_creates_nothing(kube, tmp_path):
    (patch := tmp_path / "patch.yaml").write_text("spec:\n  priorityClasName: high\n")
    mistakes = {
        f"cluster.pod_patch={patch}": "priorityClasName",
        "cluster.volume=shard": "no claim shard in this namespace, which has: shared",
        "cluster.context=other": "other",
    }
    for mistake, said in mistakes.items():
        refused = kube.trainyard("train", *kube.scene().words, mistake)

        assert refused.returncode == 2
        assert said in refused.stderr
    assert kube.objects() == []


def test_the_namespace_is_kept_and_a_full_quota_is_reported(kube, tmp_path):
    scene, elsewhere = kube.scene(), {"TRAINYARD_CACHE": str(tmp_path)}
    kube.kubectl("create", "namespace", "team")
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    body = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "shared"}, "spec": claim}
    (tmp_path / "claim.json").write_text(json.dumps(body))
    kube.kubectl("create", "--namespace=team", f"--filename={tmp_path / 'claim.json'}")
    kube.kubectl("create", "--namespace=team", "quota", "none", "--hard=pods=0")
    train = ["train", *scene.words, "cluster.namespace=team", "cluster.context=local"]

    assert "ReadWriteMany" in kube.trainyard(*train, *TWO_PODS).stderr
    assert kube.answer(*train)["job"].startswith("team/")

    status_once(kube, scene, lambda status: "quota" in status["detail"])
    assert kube.trainyard("status", scene.named, **elsewhere).returncode == 2
    assert kube.answer("cancel", scene.named, "--namespace=team", **elsewhere)["state"] == "stopped"


@pytest.mark.parametrize(("index", "is_killed"), [(0, False), (0, True), (1, True)])
def test_only_a_pod_that_could_not_save_spends_a_restart(kube, index, is_killed):
    scene = kube.scene(visible=True)
    scene.ask("hold")
    kube.answer("train", *scene.words, *TWO_PODS, "cluster.max_restarts=1", "cluster.setup=['export SET_UP=$((1+2))']")
    scene.wait_until_held()

    if is_killed:
        os.kill(kube.pid(index), signal.SIGKILL)
        wait_until(lambda: scene.status()["restarts"], PATIENCE)
    else:
        kube.kubectl("delete", kube.pod(index))
    scene.release()

    ended = kube.ending(scene)
    assert (ended["state"], ended["restarts"]) == ("finished", int(is_killed))
    assert losses(scene.run) == pytest.approx(unbroken_losses(), rel=1e-5)
    assert scene.seen_by(0)["environment"]["SET_UP"] == "3"


def test_an_error_in_a_rank_fails_the_job_and_the_same_command_resumes(kube):
    scene = kube.scene()
    scene.ask("raise")
    train = ["train", *scene.words, *TWO_PODS, "--wait"]

    failed = kube.trainyard(*train)

    assert failed.returncode == 1
    assert "the real cause" in failed.stderr
    assert scene.status()["restarts"] == 0
    (scene.faults / "raise").unlink()
    scene.ask("hold")
    kube.answer(*train[:-1])
    wait_until(lambda: scene.status()["state"] != "failed")
    scene.wait_until_held()
    logs = subprocess.Popen([*COMMAND, "logs", "-f", scene.named], env=kube.environment, stdout=subprocess.PIPE)
    scene.release()
    assert logs.communicate(timeout=PATIENCE)[0].count(f"step {STEPS}/{STEPS}".encode()) == 1
    assert losses(scene.run) == pytest.approx(unbroken_losses(), rel=1e-5)


def test_a_pruned_sweep_of_two_pod_points_outlives_an_eviction_and_a_cancel(kube):
    scene = kube.scene()
    sweep = ["sweep", *scene.words, *TWO_PODS, "optimizer.lr=1e-6,3e-4,1e-5", "sweep.concurrency=2"]
    scene.ask("hold")
    kube.answer(*sweep, "sweep.prune=halving")
    wait_until(lambda: len(list(scene.faults.glob("holding-*"))) == 2, PATIENCE)

    assert kube.answer("cancel", scene.named)["state"] == "stopped"
    assert kube.objects() == []
    for sign in scene.faults.glob("holding-*"):
        sign.unlink()
    kube.answer(*sweep, "sweep.prune=halving")
    wait_until(lambda: len(list(scene.faults.glob("holding-*"))) == 2, PATIENCE)
    kube.kubectl("delete", kube.pod(0))
    scene.release()

    ended = kube.ending(scene)
    standing = [(point["values"]["optimizer.lr"], point["state"], point["step"]) for point in ended["points"]]
    assert standing == [("0.0003", "finished", 12), ("1e-05", "pruned", 6), ("1e-06", "pruned", 3)]
    assert losses(scene.run / "points" / ended["points"][0]["name"]) == pytest.approx(unbroken_losses(), rel=1e-5)


def test_a_search_reads_data_that_only_the_pods_see(kube):
    scene = kube.scene()
    (scene.root / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 200)
    data = ["data=text", *format_changes({"data.path": str(scene.named.parent / "text.txt")})]
    search = ["optimizer.lr=tag(log,interval(1e-5,1e-2))", "sweep.trials=2", "sweep.prune=halving"]

    result = kube.answer("sweep", *scene.words, *data, *search, "--wait")

    assert result["counts"] == {"finished": 1, "pruned": 1}


def test_the_rights_that_the_manual_lists_are_enough(kube, tmp_path):
    rights = {"jobs,services": "create,get,delete", "pods": "get,list,delete", "pods/log": "get"}
    for number, (resources, verbs) in enumerate(rights.items()):
        kube.kubectl("create", "role", f"role{number}", f"--resource={resources}", f"--verb={verbs}")
        kube.kubectl("create", "rolebinding", f"role{number}", f"--role=role{number}", "--user=someone")
    as_admin = (kube.folder / "kubeconfig").read_text()
    (tmp_path / "kubeconfig").write_text(as_admin.replace("user: {token:", "user: {as: someone, token:"))
    scene, someone = kube.scene(), {"KUBECONFIG": str(tmp_path / "kubeconfig")}

    with_secret = kube.trainyard("train", *scene.words, "cluster.env.A=${oc.env:MY_TOKEN}", MY_TOKEN=SECRET, **someone)

    assert "secrets is forbidden" in with_secret.stderr
    assert "cluster.network_policy=false" in kube.trainyard("train", *scene.words, *TWO_PODS, **someone).stderr
    assert kube.answer("train", *scene.words, "--wait", **someone)["step"] == STEPS
    assert "The run is finished" in kube.trainyard("logs", scene.named, **someone).stdout
    assert kube.answer("cancel", scene.named, "--now", **someone)["state"] == "finished"
    assert kube.objects() == []


def test_a_team_that_finds_no_room_for_all_its_pods_holds_up_no_point(kube):
    scene = kube.scene()
    kube.kubectl("create", "quota", "three", "--hard=pods=3")
    wait_until(lambda: kube.get("resourcequotas")[0]["status"])

    result = kube.answer("sweep", *scene.words, *TWO_PODS, "optimizer.lr=1e-6,3e-4", "sweep.prune=halving", "--wait")

    assert result["counts"] == {"finished": 1, "pruned": 1}


def one_pod_a_node(tmp_path):
    """Kubernetes also gives a silent node one second, and not five minutes."""
    apart = {"labelSelector": {}, "topologyKey": "kubernetes.io/hostname"}
    spec = {
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}},
        "tolerations": [
            {
                "key": "node.kubernetes.io/unreachable",
                "operator": "Exists",
                "effect": "NoExecute",
                "tolerationSeconds": 1,
            }
        ],
    }
    (patch := tmp_path / "patch.yaml").write_text(json.dumps({"spec": spec}))
    return f"cluster.pod_patch={patch}"


@pytest.mark.parametrize("index", [0, 1])
def test_a_node_that_vanishes_ends_the_job_and_the_same_command_goes_on_without_it(kube, tmp_path, index):
    scene = kube.scene()
    train = ["train", *scene.words, *TWO_PODS, "cluster.pod_wait_seconds=20"]
    scene.ask("hold")
    kube.answer(*train, one_pod_a_node(tmp_path))
    scene.wait_until_held()

    node = kube.lose_node_of(index)

    ended = status_once(kube, scene, lambda status: status["state"] == "failed")
    assert "The same command again" in ended["error"]
    phases = {pod["spec"]["nodeName"]: pod["status"]["phase"] for pod in kube.get("pods")}
    assert phases.pop(node) == "Running"  # for all that Kubernetes knows
    assert list(phases.values()) == ["Failed"]
    scene.assert_no_process_is_left()
    scene.release()
    assert kube.answer(*train, "--wait")["state"] == "finished"
    assert losses(scene.run) == pytest.approx(unbroken_losses(), rel=1e-5)


def test_a_job_whose_only_node_has_vanished_is_reported_and_can_be_cancelled(kube, tmp_path):
    scene = kube.scene()
    scene.ask("hold")
    kube.answer("train", *scene.words, one_pod_a_node(tmp_path))
    scene.wait_until_held()

    node = kube.lose_node_of(0)

    status_once(kube, scene, lambda status: f"Node {node} does not answer" in (status["detail"] or ""))
    assert kube.answer("cancel", scene.named)["state"] == "stopped"
    assert kube.objects() == []


def test_a_pod_whose_partner_finds_no_room_frees_its_gpus(kube):
    scene = kube.scene()
    kube.kubectl("create", "quota", "one", "--hard=pods=1")
    wait_until(lambda: kube.get("resourcequotas")[0]["status"])

    failed = kube.trainyard("train", *scene.words, *TWO_PODS, "cluster.pod_wait_seconds=2", "--wait")

    assert failed.returncode == 1
    assert "cluster.pod_wait_seconds" in failed.stderr


def test_a_restricted_namespace_gets_pods_that_it_admits_or_the_check_refuses(kube, tmp_path):
    scene, waits = kube.scene(), "cluster.node_selector=['no=node']"
    (patch := tmp_path / "patch.yaml").write_text("spec:\n  hostIPC: true\n")
    kube.kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
    try:
        refusals = [
            kube.trainyard("check", *scene.words, key) for key in (f"cluster.pod_patch={patch}", "cluster.user=0")
        ]
        kube.answer("train", *scene.words, waits)
        (pod,) = wait_until(lambda: kube.get("pods"))
    finally:
        kube.kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce-")

    assert pod["spec"]["securityContext"]["runAsUser"] == 1000
    for refused, cause in zip(refusals, ("hostIPC", "runAsUser=0"), strict=True):
        assert (refused.returncode, cause in refused.stdout) == (2, True)


def test_pods_save_to_a_store_with_credentials_that_no_object_but_a_secret_holds(kube, bucket):
    scene = kube.scene()
    train = ["train", *scene.words, *TWO_PODS, f"checkpoint.store={bucket.url}"]

    report = json.loads(kube.trainyard("check", *train[1:], "--json", **bucket.variables).stdout)
    done = succeeded(kube.trainyard(*train, *report["fix"], "--wait", **bucket.variables))

    assert [finding["rule"] for finding in report["findings"] if finding["severity"] == "error"] == ["pod-credentials"]
    assert bucket.steps() == [10, 12]
    stored = "".join(bucket.read(name).decode(errors="replace") for name in bucket.sizes())
    logs = kube.trainyard("logs", scene.named).stdout
    assert KEY not in done.stdout + done.stderr + logs + stored + json.dumps(kube.get("jobs,pods"))
    assert not files_that_hold(KEY, scene.run)

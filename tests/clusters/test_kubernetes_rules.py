"""The check and the manifest, which need no cluster."""

import json
import os
import textwrap

import pytest
import yaml

from tests.host.hub_server import serving
from tests.support.commands import trainyard
from tests.support.plans import SMALL
from tests.support.scene import SECRET
from trainyard import check
from trainyard.errors import Refused
from trainyard.kubernetes.submission import Submission

KUBERNETES = [*SMALL, "cluster=kubernetes", "cluster.image=trainyard:1", "cluster.volume=claim"]
KUBERNETES += ["cluster.mount_path=/no/such/volume"]


def objects_in(text):
    return list(yaml.safe_load_all(textwrap.dedent(text.partition("objects:\n\n")[2].partition("\n\n")[0])))


def manifest(*overrides):
    report = check([*KUBERNETES, *overrides])
    assert report.ok, [finding.message for finding in report.errors]
    return objects_in(next(finding.message for finding in report.findings if finding.rule == "manifest"))


def pod_of(job):
    spec = job["spec"]["template"]["spec"]
    return spec, spec["containers"][0]


@pytest.mark.parametrize(
    ("asked", "rule"),
    [
        ("run.dir=runs/a", "folder-on-volume"),
        ("run.dir=/no/such/volume/../a", "folder-on-volume"),
        ("run.dir=/no/such/volume2/a", "folder-on-volume"),
        ("data.cache_dir=~/tokens", "folder-on-volume"),
        ("cluster.namespace=Team", "kubernetes-values"),
        ("cluster.mount_path=shared", "kubernetes-values"),
        ("cluster.labels=['queue=a b']", "kubernetes-values"),
        ("cluster.node_selector=[gpu]", "kubernetes-values"),
        ("cluster.tolerations=['gpu:Never']", "kubernetes-values"),
        ("cluster.secrets=['TOKEN=hf']", "kubernetes-values"),
        ("cluster.pod_patch=/no/such/patch.yaml", "pod-patch"),
    ],
)
def test_a_mistake_gets_one_error_and_a_fix_that_passes(asked, rule):
    (error,) = check([*KUBERNETES, asked]).errors

    assert error.rule == rule
    assert check([*KUBERNETES, asked, *error.fix]).ok


@pytest.mark.parametrize(
    "asked",
    [
        ["data=text", "data.path=[{}/a.txt,{}/*.txt]"],
        ["data=chat", "data.path={}/a.jsonl", "data.eval_path={}/b.jsonl", "data.chat_template={}/t.jinja"],
        ["data=text", "data.path={}/a.txt", "data.tokenizer={}/tokenizer", "train.epochs=2"],
        ["model=hf", "model.path={}/model", "lora.rank=4"],
        ["train.init_from={}/run"],
        ["task=dpo", "data=preference", "data.dataset={}/pairs"],
    ],
)
def test_files_must_lie_on_the_volume_and_need_not_be_seen_from_here(asked):
    inside, outside = ([word.replace("{}", folder) for word in asked] for folder in ("/no/such/volume", "/home/me"))

    report = check([*KUBERNETES, *inside])

    assert report.ok
    assert "volume-unseen" in [finding.rule for finding in report.unchecked]
    assert {error.rule for error in check([*KUBERNETES, *outside]).errors} == {"files-on-volume"}


def test_an_adapter_must_lie_on_the_volume_and_a_data_set_on_the_hub_need_not():
    asked = [*KUBERNETES, "model=hf", "model.path=/no/such/volume/m", "lora.rank=4", "data=chat", "data.dataset=a/b"]

    assert check([*asked, "lora.init_from=/no/such/volume/adapter"]).ok
    assert [error.rule for error in check([*asked, "lora.init_from=/home/me/adapter"]).errors] == ["files-on-volume"]


def test_what_a_pod_asks_for_follows_from_the_plan():
    gpus = ["cluster.device=cuda", "cluster.nodes=2", "cluster.procs_per_node=8", "batch.global_size=16"]

    job, service, _ = manifest(*gpus)
    offloaded, *_ = manifest(*gpus, "model.hidden=4096", "model.layers=32", "sharding.offload_optimizer=true")

    spec, container = pod_of(job)
    assert (job["spec"]["completionMode"], job["spec"]["completions"], job["spec"]["parallelism"]) == ("Indexed", 2, 2)
    assert (service["spec"]["clusterIP"], service["metadata"]["name"]) == ("None", spec["subdomain"])
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "8"
    assert container["resources"]["requests"]["cpu"] == "32"
    assert spec["volumes"][1]["emptyDir"] == {"medium": "Memory", "sizeLimit": "8Gi"}
    small, large = (int(pod_of(one)[1]["resources"]["limits"]["memory"][:-2]) for one in (job, offloaded))
    assert small < large


def test_the_users_additions_and_patch_reach_the_pod(tmp_path):
    (patch := tmp_path / "patch.yaml").write_text("""
metadata: {annotations: {a.b/c: "$(kept)"}}
spec:
  automountServiceAccountToken: null
  tolerations: [{key: spot, operator: Exists}]
  volumes: [{name: sets, persistentVolumeClaim: {claimName: sets}}]
  containers:
  - name: trainyard
    env: [{name: HF_HOME, value: /sets/hub}]
    resources: {limits: {rdma/ib: 1}}
    volumeMounts: [{name: sets, mountPath: /sets}]
""")

    job, _ = manifest(
        f"cluster.pod_patch={patch}",
        "cluster.labels=['kueue.x-k8s.io/queue-name=Team-A']",
        "cluster.node_selector=['nvidia.com/gpu.count=8']",
        "cluster.tolerations=['nvidia.com/gpu=true:NoSchedule']",
        "cluster.secrets=['HF_TOKEN=hub/token',wandb]",
        "data=text",
        "data.path=/sets/a.txt",
    )

    spec, container = pod_of(job)
    variables = {variable["name"]: variable for variable in container["env"]}
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "Team-A"
    assert job["spec"]["template"]["metadata"]["annotations"] == {"a.b/c": "$(kept)"}
    assert spec["nodeSelector"] == {"nvidia.com/gpu.count": "8"}
    assert spec["tolerations"] == [
        {"key": "nvidia.com/gpu", "operator": "Equal", "value": "true", "effect": "NoSchedule"},
        {"key": "spot", "operator": "Exists"},
    ]
    assert "automountServiceAccountToken" not in spec
    assert [volume["name"] for volume in spec["volumes"]] == ["shared", "shm", "sets"]
    assert (len(variables), variables["HF_HOME"]["value"]) == (len(container["env"]), "/sets/hub")
    assert variables["HF_TOKEN"]["valueFrom"] == {"secretKeyRef": {"name": "hub", "key": "token"}}
    assert container["envFrom"] == [{"secretRef": {"name": "wandb"}}]
    assert set(container["resources"]["limits"]) == {"memory", "rdma/ib"}


@pytest.mark.parametrize(
    "text", ["nodeName: n0", "spec: {template: {}}", "spec: {containers: [{name: main}]}", "spec: 3", "- spec"]
)
def test_a_patch_that_would_miss_the_pod_is_refused(tmp_path, text):
    (patch := tmp_path / "patch.yaml").write_text(text)

    assert [error.rule for error in check([*KUBERNETES, f"cluster.pod_patch={patch}"]).errors] == ["pod-patch"]


def test_a_value_from_the_environment_is_not_in_the_manifest(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)

    job, _, secret = manifest("cluster.env.TOKEN=Bearer ${oc.env:MY_TOKEN}", "cluster.env.PLAIN=1")

    names = [variable["name"] for variable in pod_of(job)[1]["env"]]
    assert ("PLAIN" in names, "MY_TOKEN" in names, "TOKEN" in names) == (True, True, False)
    assert list(secret["stringData"]) == ["MY_TOKEN"]
    assert SECRET not in str([job, secret])


def test_a_sweeps_pods_have_room_for_any_point(cli):
    sweep = ["sweep", "--dry-run", *KUBERNETES, "sweep.concurrency=3"]

    job, *_ = objects_in(cli(*sweep, "cluster.nodes=1,2", "cluster.procs_per_node=1,3")[1])

    assert (job["spec"]["parallelism"], pod_of(job)[1]["resources"]["requests"]["cpu"]) == (6, "3")
    assert "cluster.image cannot vary" in cli(*sweep, "cluster.image=a,b")[2]


def test_without_a_context_nothing_is_tried(cli):
    exit_code, _, error = cli("train", *KUBERNETES)

    assert exit_code == 2
    assert "needs kubectl on PATH, and a kubeconfig with a context" in error


def test_an_order_of_a_newer_format_is_refused(monkeypatch):
    fields = {"launch": "", "directory": "", "config_name": "", "now": "", "files": {}, "code": {}}
    submission = Submission(is_sweep=False, nodes=1, overrides=["a=é"], config_dirs=[], variables=[], **fields)
    monkeypatch.setenv("TRAINYARD_ORDER", submission.encode())
    assert Submission.from_environment() == submission

    monkeypatch.setattr("trainyard.kubernetes.submission.VERSION", 0)

    with pytest.raises(Refused, match="newer Trainyard"):
        Submission.from_environment()


def test_the_data_is_shown_where_it_can_be_seen(cli):
    assert cli("data", *KUBERNETES)[0] == 0
    assert "data.path are not here" in cli("data", *KUBERNETES, "data=text", "data.path=/no/such/volume/a.txt")[2]


def test_only_the_jobs_own_pods_reach_its_ports(tmp_path):
    job, _, policy = manifest("cluster.nodes=2")
    own = {"matchLabels": job["spec"]["template"]["metadata"]["labels"]}
    (patch := tmp_path / "patch.yaml").write_text("spec:\n  hostNetwork: true\n")

    assert policy["spec"] == {
        "podSelector": own,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": own}]}],
    }
    assert check([*KUBERNETES, "cluster.nodes=2", f"cluster.pod_patch={patch}"]).fix == ["cluster.network_policy=false"]
    assert len(manifest("cluster.nodes=2", "cluster.network_policy=false")) == len(manifest()) == 2


@pytest.mark.parametrize(
    ("is_gated", "given", "is_refused"),
    [(True, [], True), (True, ["cluster.secrets=['HF_TOKEN=hub/token']"], False), (False, [], False)],
)
def test_a_gated_model_does_not_pass_on_the_submitters_login(tmp_path, is_gated, given, is_refused):
    (folder := tmp_path / "published").mkdir()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "llama", "vocab_size": 300, "max_position_embeddings": 512, **sizes})
    )
    words = ["model=llama", "model.path=team/model", "model.pretrained=false", "data.tokenizer=bytes", *KUBERNETES[-4:]]

    with serving(folder, is_gated) as (address, _):
        variables = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": SECRET}
        report = json.loads(trainyard("check", *words, *given, "--json", env=os.environ | variables).stdout)

    assert report["ok"] != is_refused, report["findings"]
    assert report["fix"] == (["cluster.env.HF_TOKEN='${oc.env:HF_TOKEN}'"] if is_refused else [])


def test_a_secret_in_a_comment_does_not_travel_with_its_file(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    monkeypatch.setattr("shutil.which", lambda program: program)
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(f"# @package _global_\ntrain.seed: 1  # was {SECRET}\n")

    code, _, errors = cli("train", "--config-dir", tmp_path, "experiment=mine", *KUBERNETES)

    assert (code, "mine.yaml:2" in errors, SECRET in errors) == (2, True, False)

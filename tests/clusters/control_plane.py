"""A private Kubernetes control plane on loopback. Commands reach it through its own kubeconfig, and nothing else."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.commands import succeeded, trainyard, wait_until
from tests.support.scene import PATIENCE, Scene
from trainyard.config.overrides import format_changes

SCRIPT = Path(__file__).with_name("kube-cluster")
PROGRAMS = Path(os.environ.get("KUBE_BIN") or Path(tempfile.gettempdir(), "kube-programs/bin"))
TWO_PODS = ["cluster.nodes=2", "cluster.address=127.0.0.1"]
KINDS = "jobs,pods,services,secrets,networkpolicies"


def what_is_missing():
    if not (PROGRAMS / "kube-apiserver").exists():
        return f"conda-forge's kubernetes-server, kubernetes-client and etcd are not in {PROGRAMS}; see KUBE_BIN"
    if os.geteuid() != 0 or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        return "only root can mount the pods' volume"
    return None


class PodScene(Scene):
    """A scene on the volume. `named` is its run folder as the pods see it, which commands cannot unless `visible`."""

    def __init__(self, plane, name, visible):
        root = Path(tempfile.mkdtemp(dir=plane.volume))
        super().__init__(root, name)
        mount = plane.volume if visible else plane.mount
        self.named = mount / root.name / name
        changes = {
            "cluster.image": "trainyard:test",
            "cluster.volume": "shared",
            "cluster.mount_path": str(mount),
            "cluster.env.PYTHONPATH": os.pathsep.join(filter(None, (self.fault_path, os.environ.get("PYTHONPATH")))),
            "cluster.env.TRAINYARD_CACHE": os.environ["TRAINYARD_CACHE"],
            "run.dir": str(self.named),
        }
        self.words += ["cluster=kubernetes", *format_changes(changes)]


class ControlPlane:
    def __init__(self, folder):
        self.folder, self.volume = folder, folder / "volume"
        self.mount = folder / "Mount Point"  # the pods see the volume here, and everybody else an empty folder
        self.mount.mkdir(exist_ok=True)
        self.environment = os.environ | {
            "KUBECONFIG": str(folder / "kubeconfig"),
            "KUBECACHEDIR": str(folder / "cache"),
            "KUBE_BIN": str(PROGRAMS),
            "PATH": os.pathsep.join([str(PROGRAMS), str(Path(sys.executable).parent), os.environ["PATH"]]),
        }

    def scene(self, name="run", visible=False):
        return PodScene(self, name, visible)

    def ending(self, scene):
        """Waits for the job's end, and returns what `status` says then."""
        wait_until(lambda: time.sleep(1) or any(map(_has_ended, self.get("jobs"))), PATIENCE)
        return self.answer("status", scene.named)

    def control(self, verb, *words):
        command = [SCRIPT, verb, self.folder, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, timeout=600, env=self.environment)

    def kubectl(self, *words):
        return succeeded(self.control("run", "kubectl", *words)).stdout

    def get(self, kinds):
        return json.loads(self.kubectl("get", kinds, "--all-namespaces", "--output=json"))["items"]

    def objects(self):
        return [f"{item['kind']} {item['metadata']['name']}" for item in self.get(KINDS) if not _is_the_api(item)]

    def pod(self, index):
        selector = f"--selector=batch.kubernetes.io/job-completion-index={index}"
        return self.kubectl("get", "pods", selector, "--field-selector=status.phase=Running", "--output=name").strip()

    def pid(self, index):
        return int((self.folder / f"pods/{self.pod(index).removeprefix('pod/')}.pid").read_text())

    def trainyard(self, *words, **variables):
        return trainyard(*words, env=self.environment | variables)

    def answer(self, *words, **variables):
        return json.loads(succeeded(self.trainyard(*words, "--json", **variables)).stdout)

    def lose_node_of(self, index):
        node = self.kubectl("get", self.pod(index), "--output=jsonpath={.spec.nodeName}")
        (self.folder / f"lost-{node}").touch()
        return node

    def clear(self):
        for sign in self.folder.glob("lost-*"):
            sign.unlink()
        wait_until(lambda: not any(node["spec"].get("taints") for node in self.get("nodes")))
        self.kubectl("delete", "jobs,secrets,resourcequotas", "--all", "--all-namespaces", "--wait=false")
        self.kubectl("delete", "pods", "--all", "--all-namespaces", "--now")
        wait_until(lambda: not self.objects())


def _has_ended(job):
    return any(condition["type"] in ("Complete", "Failed") for condition in job["status"].get("conditions", []))


def _is_the_api(item):
    return item["metadata"]["name"] == "kubernetes"


def _three_free_ports():
    for first in range(26443, 27443, 3):
        with suppress(OSError), ExitStack() as listeners:
            for port in range(first, first + 3):
                listeners.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise OSError("no free ports")


@contextmanager
def running_control_plane():
    if missing := what_is_missing():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"no private Kubernetes: {missing}")
    with tempfile.TemporaryDirectory(prefix="kube-") as folder:
        plane = ControlPlane(Path(folder))
        succeeded(plane.control("up", _three_free_ports()))
        try:
            yield plane
        finally:
            plane.control("down")

"""Stands in for two kubelets: runs each bound pod's first container as a local process, and reports its status.

It mounts the claim where only that process sees it, fills in variables and Secrets, keeps the grace period, and
serves logs. Images, limits and pod networks are not served. While the file STATE/lost-NODE exists, that node has
vanished: its processes are dead, and nobody speaks for it.
"""

import base64
import json
import os
import re
import signal
import ssl
import subprocess
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import parse_qsl, urlsplit
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

STATE, SERVER = Path(sys.argv[1]), sys.argv[2]
NODES = ("n0", "n1")
ROOM = {"cpu": "64", "memory": "512Gi", "pods": "30", "nvidia.com/gpu": "8"}
IMAGE = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "HOME") if name in os.environ}
TOKEN = (STATE / "tokens.csv").read_text().partition(",")[0]
CERTIFICATE = STATE / "certs/apiserver.crt"
OPENER = build_opener(ProxyHandler({}), HTTPSHandler(context=ssl.create_default_context(cafile=CERTIFICATE)))


def api(method, path, body=None):
    kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": kind}
    request = Request(f"{SERVER}/api/v1/{path}", body and json.dumps(body).encode(), headers, method=method)
    with OPENER.open(request) as answer:
        return json.load(answer)


def path_of(pod):
    return f"namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"


def secret(pod, name):
    data = api("GET", f"namespaces/{pod['metadata']['namespace']}/secrets/{name}")["data"]
    return {key: base64.b64decode(value).decode() for key, value in data.items()}


def expand(text, values):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: values.get(found[1], found[0]) if found[1] else "$", text)


def environment(pod, container):
    values = {}
    for source in container.get("envFrom", []):
        values |= secret(pod, source["secretRef"]["name"])
    for entry in container.get("env", []):
        source = entry.get("valueFrom", {})
        if "fieldRef" in source:
            part, name, key = re.fullmatch(r"(\w+)\.(\w+)(?:\['(.*)'\])?", source["fieldRef"]["fieldPath"]).groups()
            values[entry["name"]] = pod[part][name][key] if key else pod[part][name]
        elif "secretKeyRef" in source:
            values[entry["name"]] = secret(pod, source["secretKeyRef"]["name"])[source["secretKeyRef"]["key"]]
        else:
            values[entry["name"]] = expand(entry.get("value", ""), values)
    return values


def start(pod):
    container = pod["spec"]["containers"][0]
    values = environment(pod, container)
    claims = [volume["name"] for volume in pod["spec"]["volumes"] if "persistentVolumeClaim" in volume]
    (mount,) = (entry["mountPath"] for entry in container["volumeMounts"] if entry["name"] in claims)
    script = 'mount --bind "$0" "$1" && cd "$2" && shift 2 && exec "$@"'
    private = ["unshare", "--mount", "sh", "-c", script, STATE / "volume", mount, container.get("workingDir", "/")]
    process = subprocess.Popen(
        private + [expand(word, values) for word in container["command"] + container.get("args", [])],
        env=IMAGE | values,
        start_new_session=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    threading.Thread(target=keep_log, args=(pod["metadata"]["name"], process), daemon=True).start()
    return process


def keep_log(name, process):
    with (STATE / f"pods/{name}.log").open("wb", buffering=0) as log:
        for line in process.stdout:
            log.write(f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}000Z ".encode() + line)


class Logs(BaseHTTPRequestHandler):
    """Answers the API server's GET /containerLogs/NAMESPACE/POD/CONTAINER."""

    def do_GET(self):
        url = urlsplit(self.path)
        asked, log = dict(parse_qsl(url.query)), STATE / f"pods/{url.path.split('/')[3]}.log"
        lines = log.read_bytes().splitlines(keepends=True) if log.exists() else []
        lines = [line for line in lines if line >= asked.get("sinceTime", "")[:19].encode()]
        lines = lines[-int(asked.get("tailLines", len(lines))) :]
        self.send_response(200)
        self.end_headers()
        self.wfile.writelines(line if "timestamps" in asked else line.partition(b" ")[2] for line in lines)

    def log_message(self, *_):
        pass


def report(pod, phase, state):
    container = pod["spec"]["containers"][0]
    status = {"name": container["name"], "image": container["image"], "imageID": "", "restartCount": 0}
    statuses = [{**status, "ready": phase == "Running", "state": state}]
    conditions = [entry for entry in pod["status"].get("conditions", []) if entry["type"] != "Ready"]
    conditions.append({"type": "Ready", "status": str(phase == "Running")})
    changes = {"phase": phase, "containerStatuses": statuses, "conditions": conditions}
    api("PATCH", f"{path_of(pod)}/status", {"status": changes})


def is_lost(node):
    return (STATE / f"lost-{node}").exists()


def send_heartbeats():
    while True:
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"}
        for node in NODES:
            if not is_lost(node):
                with suppress(OSError):
                    api("PATCH", f"nodes/{node}/status", {"status": {"conditions": [ready]}})
        time.sleep(2)


def tend(pod, running, deadlines):
    uid, phase, deleted = pod["metadata"]["uid"], pod["status"]["phase"], "deletionTimestamp" in pod["metadata"]
    if "nodeName" not in pod["spec"]:
        return
    if is_lost(pod["spec"]["nodeName"]):
        if uid in running:
            running[uid].kill()
        return
    if deleted and (phase in ("Failed", "Succeeded") or uid not in running):
        if uid not in running and phase == "Pending":
            api("PATCH", f"{path_of(pod)}/status", {"status": {"phase": "Failed"}})
        api("DELETE", path_of(pod), {"gracePeriodSeconds": 0})
    elif phase == "Pending":
        if uid not in running:
            running[uid] = start(pod)
            (STATE / f"pods/{pod['metadata']['name']}.pid").write_text(str(running[uid].pid))
        report(pod, "Running", {"running": {}})
    elif phase == "Running" and (code := running[uid].poll()) is not None:
        report(pod, "Failed" if code else "Succeeded", {"terminated": {"exitCode": code if code >= 0 else 128 - code}})
    elif phase == "Running" and deleted:
        if uid not in deadlines:
            deadlines[uid] = time.monotonic()
            running[uid].terminate()
        if time.monotonic() > deadlines[uid] + pod["metadata"]["deletionGracePeriodSeconds"]:
            running[uid].kill()  # its agent then ends the ranks


def main():
    logs, tls = ThreadingHTTPServer(("127.0.0.1", 0), Logs), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(CERTIFICATE, CERTIFICATE.with_suffix(".key"))
    logs.socket = tls.wrap_socket(logs.socket, server_side=True)
    threading.Thread(target=logs.serve_forever, daemon=True).start()
    status = {
        "capacity": ROOM,
        "allocatable": ROOM,
        "conditions": [{"type": "Ready", "status": "True"}],
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": logs.server_port}},
    }
    for node in NODES:
        api("POST", "nodes", {"metadata": {"name": node, "labels": {"kubernetes.io/hostname": node}}, "status": status})
        api("PATCH", f"nodes/{node}", {"spec": {"taints": None}})
    threading.Thread(target=send_heartbeats, daemon=True).start()
    running, deadlines = {}, {}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        while True:
            for pod in api("GET", "pods")["items"]:
                with suppress(HTTPError):  # the pod is gone, or its Secret is not there yet
                    tend(pod, running, deadlines)
            time.sleep(0.3)
    finally:
        for process in running.values():
            process.kill()


if __name__ == "__main__":
    main()

"""A real S3 server on loopback, SeaweedFS, behind a relay that can count, stall and cut its traffic."""

import json
import os
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions
import pytest

PROGRAM = Path(os.environ.get("S3_BIN") or Path(tempfile.gettempdir(), "s3-programs/bin"), "weed")
BUCKET, KEY_ID, KEY = "runs", "made-up-id", "made-up-key-0f-the-bucket"


def free_ports(count):
    with ExitStack() as listeners:
        return [listeners.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def variables_for(port):
    """With an endpoint and keys, no client looks for a cloud's own addresses."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": KEY,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Server:
    def __init__(self, folder):
        self.folder = folder
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = self.ports["s3.port"]
        user = {"name": "user", "credentials": [{"accessKey": KEY_ID, "secretKey": KEY}], "actions": ["Admin"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{self.port}",
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=KEY,
            config=botocore.config.Config(retries={"max_attempts": 0}, read_timeout=20),
        )

    def start(self):
        options = [f"-{name}={port}" for name, port in self.ports.items()]
        options += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false"]
        options += ["-s3", "-s3.port.iceberg=0", f"-s3.config={self.folder}/users.json", f"-dir={self.folder}"]
        options += ["-volume.max=100", "-master.volumeSizeLimitMB=1024", "-master.electionTimeout=1s"]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen([PROGRAM, "server", *options], stdout=log, stderr=log, cwd=self.folder)
        deadline = time.monotonic() + 180
        while not self._answers():
            assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
            assert time.monotonic() < deadline, "the S3 server did not start"
            time.sleep(0.3)

    def _answers(self):
        with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=BUCKET)
            for _ in range(2):  # the second write waits some seconds for the server's own election
                self.client.put_object(Bucket=BUCKET, Key=uuid.uuid4().hex, Body=b"ready")
            return True
        return False

    def kill(self):
        self.process.kill()
        self.process.wait()
        for port in self.ports.values():
            for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                left.unlink(missing_ok=True)


@contextmanager
def running_server():
    if not PROGRAM.exists():
        reason = f"no S3 server: conda-forge's seaweedfs is not in {PROGRAM.parent}; see S3_BIN"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    with tempfile.TemporaryDirectory(prefix="s3-") as folder:
        server = Server(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.kill()


class Bucket:
    """A prefix of the test's own. Commands reach it through the relay, and the test itself directly."""

    def __init__(self, server):
        self.server, self.prefix = server, uuid.uuid4().hex[:8]
        self.url = f"s3://{BUCKET}/{self.prefix}"
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.variables = variables_for(self.listener.getsockname()[1])
        self.is_away = False
        self.stalls_at = None  # a request that holds these bytes is passed on only in part
        self.has_stalled = threading.Event()
        self.fetched = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self.listener.accept()[0],), daemon=True).start()

    def _serve(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self.server.port)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._answer, args=(far, near), daemon=True).start()
            while (data := near.recv(1 << 16)) and not self.is_away:
                far.sendall(data)
                if self.stalls_at and self.stalls_at in data:
                    self.has_stalled.set()
                    while near.recv(1 << 16):
                        pass
            far.shutdown(socket.SHUT_RDWR)

    def _answer(self, far, near):
        with suppress(OSError):
            while data := far.recv(1 << 16):
                self.fetched += len(data)
                near.sendall(data)
        with suppress(OSError):
            near.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def sizes(self):
        listed = self.server.client.list_objects_v2(Bucket=BUCKET, Prefix=f"{self.prefix}/").get("Contents", [])
        return {entry["Key"].removeprefix(f"{self.prefix}/"): entry["Size"] for entry in listed}

    def steps(self):
        manifests = (
            name for name in self.sizes() if name.startswith("checkpoints/") and name.endswith("manifest.json")
        )
        return sorted(int(name.split("/")[1].removeprefix("step-")) for name in manifests)

    def read(self, name):
        return self.server.client.get_object(Bucket=BUCKET, Key=f"{self.prefix}/{name}")["Body"].read()

    def write(self, name, content):
        self.server.client.put_object(Bucket=BUCKET, Key=f"{self.prefix}/{name}", Body=content)

    def remove(self, name):
        self.server.client.delete_object(Bucket=BUCKET, Key=f"{self.prefix}/{name}")

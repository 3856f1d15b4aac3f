import gc
import json
import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.support import commands, warm
from tests.support.plans import ask_about_images_in_this_process, ask_in_this_process
from tests.support.ranks import close_pools
from tests.support.scene import Scene
from trainyard.cli import main
from trainyard.host.machine import gather_machine
from trainyard.host.torch_build import TorchBuild
from trainyard.resolver import facts
from trainyard.resolver.facts import survey
from trainyard_plugins.base.host_memory import reuse_pages

reuse_pages()
# Ranks outnumber the cores here, and threads that spin would starve them.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
# Or the compiler tries each instruction set that the processor reports, with a new Python process for each.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")


def pytest_configure(config):
    """The workers inherit the environment, and so share the cache and the warm server."""
    gc.disable()  # the imports make nothing that could be collected
    if hasattr(config, "workerinput"):
        return
    stack = ExitStack()
    config.add_cleanup(stack.close)
    # Kernels and tokens are built afresh for each test run, and the user's own cache is left alone.
    os.environ["TRAINYARD_CACHE"] = stack.enter_context(TemporaryDirectory(prefix="cache-", ignore_cleanup_errors=True))
    # kubectl knows no cluster but the one that a test starts and names.
    os.environ["KUBECONFIG"] = os.devnull
    os.environ.pop("KUBERNETES_SERVICE_HOST", None)
    # No test reaches a cloud with the developer's credentials, or asks a metadata address for some.
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        del os.environ[name]
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    os.environ |= {"AWS_CONFIG_FILE": os.devnull}
    os.environ["WARM_SERVER"] = stack.enter_context(warm.running_server())
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(warm.SITE))))


def pytest_collection_finish():
    """Or each full collection would walk all of torch and transformers."""
    gc.freeze()
    gc.enable()
    if "torch" in sys.modules:  # tests run side by side
        sys.modules["torch"].set_num_threads(1)


@pytest.fixture(autouse=True)
def same_draws():
    """A test's random tensors do not depend on which tests its worker ran before."""
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def warm_starts(request, monkeypatch):
    """A test that signals processes, looks at them or puts them on a cluster starts them as a user's command does."""
    if request.node.get_closest_marker("cold") or {"scene", "start", "servers", "kube"} & {*request.fixturenames}:
        monkeypatch.delenv("WARM_SERVER")


@pytest.fixture(autouse=True)
def survey_in_this_process(request, monkeypatch):
    """A new process takes seconds to import transformers, and many tests have a model of their own."""
    if not request.node.get_closest_marker("surveys_apart"):
        monkeypatch.setattr(survey, "ask_transformers", ask_in_this_process)
        monkeypatch.setattr(survey, "ask_about_images", ask_about_images_in_this_process)


@pytest.fixture
def importable_tests(monkeypatch):
    """Lets a run that is started from the command line import tests.support, as it would a user's package."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)


@pytest.fixture(scope="module", autouse=True)
def ranks_for_one_module():
    """Idle ranks go on polling, which slows whatever runs next."""
    yield
    close_pools()


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


@pytest.fixture(scope="module")
def s3_server():
    from tests.support.s3 import running_server

    with running_server() as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    from tests.support.s3 import Bucket

    bucket = Bucket(s3_server)
    for name, value in bucket.variables.items():
        monkeypatch.setenv(name, value)
    yield bucket
    bucket.close()


@pytest.fixture
def start():
    """Starts a command, and ends it with the test."""
    started = []

    def starter(*words, **options):
        started.append(commands.start(*words, **options))
        return started[-1]

    yield starter
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def machine(monkeypatch):
    """Describes another machine than the one that runs the tests: machine(memory_bytes=...)."""

    def describe(**changes):
        plain = {"gpus": (), "memory_bytes": 64 << 30, "torch": TorchBuild("2.13.0+cpu")}
        described = replace(gather_machine(), **plain | changes)
        monkeypatch.setattr(facts, "gather_machine", lambda: described)

    describe()
    return describe


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its exit code, output and errors."""

    def run(*words):
        return main(list(map(str, words))), *capsys.readouterr()

    return run


@pytest.fixture
def model_folder(tmp_path):
    def write(weights=False, **config) -> Path:
        folder = tmp_path / "model"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        if weights:
            (folder / "model.safetensors").touch()
        return folder

    return write


@pytest.fixture
def fresh_ranks():
    """Each layout leaves process groups behind. Dozens of their threads spin, and starve a small machine."""
    yield
    close_pools()

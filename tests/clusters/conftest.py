import pytest

from tests.clusters.control_plane import running_control_plane
from tests.clusters.servers import running_servers


@pytest.fixture(scope="session")
def shared_servers():
    with running_servers() as servers:
        yield servers


@pytest.fixture
def servers(shared_servers, monkeypatch):
    for name, seconds in {"SSH_SILENCE": 12, "LOCK_SILENCE": 8, "FOLDER": 2}.items():
        monkeypatch.setenv(f"TRAINYARD_TIMER_{name}", str(seconds))
    yield shared_servers
    shared_servers.clear()


@pytest.fixture(scope="module")
def shared_control_plane():
    with running_control_plane() as plane:
        yield plane


@pytest.fixture
def kube(shared_control_plane):
    yield shared_control_plane
    shared_control_plane.clear()

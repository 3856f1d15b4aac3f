import os
from pathlib import Path

import pytest

from tests.support.ranks import close_pools

# Ranks outnumber the cores here, and threads that spin would starve them.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Kernels and tokens are built afresh for each test run, and the user's own cache is left alone."""
    os.environ["TRAINYARD_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def importable_tests(monkeypatch):
    """Lets a run that is started from the command line import tests.support, as it would a user's package."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)


@pytest.fixture(scope="module", autouse=True)
def ranks_for_one_module():
    """Idle ranks go on polling, which slows whatever runs next."""
    yield
    close_pools()

import os

import pytest

# Ranks outnumber the cores here, and threads that spin would starve them.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Kernels and tokens are built afresh for each test run, and the user's own cache is left alone."""
    os.environ["TRAINYARD_CACHE"] = str(tmp_path_factory.mktemp("cache"))

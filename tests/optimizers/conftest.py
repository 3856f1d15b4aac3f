import pytest

from tests.optimizers.back_ends import BACK_ENDS


@pytest.fixture(autouse=True)
def private_build_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRAINYARD_CACHE", str(tmp_path_factory.getbasetemp() / "kernel-cache"))


@pytest.fixture(params=list(BACK_ENDS.values()))
def back_end(request, capfd):
    yield request.param
    assert "misaligned address" not in capfd.readouterr().err

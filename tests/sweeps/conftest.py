from tests.runs.conftest import scene, start  # noqa: F401

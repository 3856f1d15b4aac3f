import pytest

from tests.runs.scene import Scene
from tests.support import commands


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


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

from functools import cache

import pytest

from tests.support.vision import save_vision_model


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return cache(lambda family: save_vision_model(tmp_path_factory.mktemp(family), family))

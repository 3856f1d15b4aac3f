import re
from importlib import import_module
from pathlib import Path

import pytest

from tests.support.plans import SMALL, plan_for
from trainyard_plugins.base.blueprint import Blueprint
from trainyard_plugins.base.mesh import Mesh
from trainyard_plugins.models.build import build_blueprint, chosen_builder
from trainyard_plugins.models.decoder import model as decoder

PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
ROWS = [re.findall(r"`([\w.]+)`", line) for line in PAGE.splitlines() if line.startswith("| `")]
HERE = "tests.product.test_public_api"


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_every_public_name_imports(row):
    module, *names = row

    assert names and all(hasattr(import_module(module), name) for name in names)


def plain_function(plan, mesh):
    raise LookupError


def test_a_builder_is_known_by_its_type_alone():
    assert isinstance(build_blueprint(plan_for(*SMALL), Mesh()), Blueprint)
    assert chosen_builder(plan_for(*SMALL)) is decoder.blueprint
    assert chosen_builder(plan_for(f"model._target_={HERE}.plain_function")) is None

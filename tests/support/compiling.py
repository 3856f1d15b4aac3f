from unittest import mock

from trainyard_plugins.base.formulas import compile_formulas
from trainyard_plugins.models import fusion


def only_blocks_compiled():
    """The loss's formulas would be counted among the graphs."""
    return mock.patch.object(fusion, "compile_formulas", lambda _, *where: compile_formulas([], *where))

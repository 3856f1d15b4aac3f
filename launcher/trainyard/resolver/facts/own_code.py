"""What the user's own dataset and objective say of themselves. Only a launch asks: a check runs no such code."""

import json
from dataclasses import dataclass

from trainyard.config.sections.training import Requirements
from trainyard.errors import Refused
from trainyard.host.asking import ask


@dataclass(frozen=True)
class OwnData:
    samples: int | None = None
    problem: str | None = None


def gather_own_data(plugin_json: str, environment_json: str) -> OwnData:
    """`plugin_json` holds the section's kind, _target_ and args, and `environment_json` cluster.env."""
    function = "trainyard_plugins.data.custom:dataset_length"
    try:
        return OwnData(**ask(function, *json.loads(plugin_json), environment=json.loads(environment_json)))
    except Refused as error:
        return OwnData(problem=f"Your dataset could not be made here: {error}.")


def gather_requirements(plugin_json: str, environment_json: str) -> Requirements:
    """Returns the plain ones for an objective that cannot be made here. The ranks make it, and say what is wrong."""
    function = "trainyard_plugins.objectives.tasks:requirements"
    try:
        return Requirements(*ask(function, *json.loads(plugin_json), environment=json.loads(environment_json)))
    except Refused:
        return Requirements()

"""From a Plan to a Blueprint: the model plugin builds it, and the converters change it."""

from trainyard.plan import Plan
from trainyard.registry import load_plugin
from trainyard_plugins.base.blueprint import Blueprint, ModelBuilder
from trainyard_plugins.base.mesh import Mesh
from trainyard_plugins.models.converters import chosen_converters
from trainyard_plugins.models.custom import custom_blueprint
from trainyard_plugins.models.roles import with_roles
from trainyard_plugins.objectives.criterion import Criterion
from trainyard_plugins.objectives.tasks import load_objective


def chosen_builder(plan: Plan) -> ModelBuilder | None:
    """Returns None if the plugin makes a plain nn.Module."""
    asked = plan.config.model
    plugin = load_plugin("models", asked.kind, asked._target_)
    return plugin if isinstance(plugin, ModelBuilder) else None


def build_blueprint(plan: Plan, mesh: Mesh, criterion: Criterion | None = None) -> Blueprint:
    build = chosen_builder(plan) or custom_blueprint
    blueprint = build(plan, mesh, criterion or Criterion(load_objective(plan.config)))
    for convert in chosen_converters(plan):
        blueprint = convert(blueprint, plan)
    if blueprint.keep_stage:
        blueprint = blueprint.keep_stage(blueprint)
    return blueprint if plan.roles_by_shape else with_roles(blueprint)

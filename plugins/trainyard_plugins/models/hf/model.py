"""Any causal language model of transformers."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from trainyard.errors import Refused, first_line
from trainyard.plan import Plan
from trainyard.plan.survey import EAGER, PACKED, PACKED_ROUTES, ROUTES, WHOLE_LOGITS
from trainyard_plugins.base.blueprint import Blueprint, ModelBuilder, persistent_buffers
from trainyard_plugins.base.boxes import Box, TensorSource
from trainyard_plugins.base.dtypes import DTYPES
from trainyard_plugins.base.mesh import Axis, Mesh
from trainyard_plugins.models.hf.anatomy import runs_every_layer, text_blocks, tower_blocks
from trainyard_plugins.models.hf.architecture import skeleton
from trainyard_plugins.models.hf.classifier import classifier_skeleton, score_every_token
from trainyard_plugins.models.hf.networks import network_for
from trainyard_plugins.models.hf.parallel.context_parallel import splits_exactly
from trainyard_plugins.models.hf.parallel.splitting import split_model
from trainyard_plugins.models.hf.parallel.stages import Stage
from trainyard_plugins.models.hf.starting_weights import starting_config, starting_weights
from trainyard_plugins.models.hf.state import classes_with_bounds, mixers_in_blocks
from trainyard_plugins.models.hf.survey.image_probe import image_problem
from trainyard_plugins.models.hf.survey.probe import Probe, quietly
from trainyard_plugins.models.hf.survey.split_survey import survey_splitting
from trainyard_plugins.models.hf.survey.streaming import stream_weights
from trainyard_plugins.objectives.criterion import Criterion


@ModelBuilder
def blueprint(plan: Plan, mesh: Mesh, criterion: Criterion) -> Blueprint:
    config = starting_config(plan)
    source = starting_weights(skeleton(config), plan)
    route = _agreed_route(config, source, plan, mesh)
    options = {"attn_implementation": "eager"} if route == EAGER else {}
    if plan.config.task.has_score_head:
        model = classifier_skeleton(config, **options)
        source = starting_weights(model, plan)
        score_every_token(_fill_buffers(model, source))
    else:
        model = _fill_buffers(skeleton(config, **options), source)
    takes_bounds = _agreed_kernels(model, source, plan, mesh) if route in PACKED_ROUTES else {}
    placements, split_adapters = split_model(model, mesh, plan.config.parallel.sequence)
    in_step = mesh.host_data if plan.config.sharding.stage == 3 or mesh.expert.size > 1 else Axis()
    has_no_logits = plan.config.task.has_score_head and route == PACKED  # so there are none to form in chunks
    with_bounds = [kind for kind, takes in takes_bounds.items() if takes]
    network = network_for(
        WHOLE_LOGITS if has_no_logits else route, model, criterion, in_step, mesh.context, with_bounds
    )
    warnings = [
        f"{kind} runs once for each length of document, which is slower: its kernels are missing here, or do not keep "
        "packed documents apart. transformers takes them from flash-linear-attention, causal-conv1d and mamba-ssm."
        for kind, takes in takes_bounds.items()
        if not takes
    ]
    if plan.route not in (None, route):
        warnings.append(
            f"With these weights and data.seq_len, the {plan.route} route does not give what the model computes for "
            f"a document alone. The run takes the {route} route, which needs more time and memory than estimated."
        )
    return Blueprint(
        network,
        placements,
        source,
        blocks=[*(tower_blocks(model) if plan.config.model.sees else ()), *text_blocks(model)],
        buffers=persistent_buffers(model),
        same_path_on_all_ranks=route in PACKED_ROUTES and runs_every_layer(model),
        blocks_run_whole=True,
        attends_only=route in PACKED_ROUTES and not mixers_in_blocks(model),
        for_generation=network.for_generation,
        attention_kernels=network.attention,
        model=model,
        warnings=warnings,
        split_adapters=split_adapters,
        keep_stage=partial(_one_stage, plan.layers_of_stage(mesh.pipe.rank)) if mesh.pipe.size > 1 else None,
    )


def _one_stage(layers: range, whole: Blueprint) -> Blueprint:
    network: Any = whole.network
    network.stage = stage = Stage(whole.model, layers)
    holders = [network] if stage.is_first else stage.blocks  # a checkpoint takes each buffer from one stage
    held = {buffer for module in holders for buffer in module.buffers()}
    buffers = {name: buffer for name, buffer in whole.buffers.items() if buffer in held}
    return replace(whole, placements=stage.own(whole.model, whole.placements), blocks=stage.blocks, buffers=buffers)


def _agreed_kernels(model: Any, source: TensorSource, plan: Plan, mesh: Mesh) -> dict[str, bool]:
    """The first rank tries the kernels of the layers that carry a state. Only GPUs have any."""
    if not (mesh.device.type == "cuda" and mixers_in_blocks(model)):
        return {}
    with quietly():
        dtype = DTYPES[plan.config.precision.dtype]
        found = classes_with_bounds(model, source, mesh.device, dtype) if mesh.world.rank == 0 else None
    return mesh.host_world.gather(found)[0]


def _fill_buffers(model: Any, source: TensorSource) -> Any:
    for name, buffer in persistent_buffers(model).items():
        buffer.copy_(source.read(name, Box.whole(buffer.shape)))
    return model


def _agreed_route(config: Any, source: TensorSource, plan: Plan, mesh: Mesh) -> str:
    """The first rank tries the routes on the starting weights, from the one that the check found."""

    def build(**options: str) -> Any:
        model = _fill_buffers(skeleton(config, **options), source)
        stream_weights(model, source, mesh.device)
        return model

    route = refusal = None
    if mesh.world.rank == 0:
        routes = ROUTES[ROUTES.index(plan.route) :] if plan.route else ROUTES
        try:
            route = Probe(build, plan.config.row_tokens, mesh.device).fastest_route(routes)
        except (ValueError, TypeError, AttributeError) as error:
            raise Refused(f"In transformers, model.path does not run on tokens alone: {first_line(error)}.") from error
        refusal = next(_layout_problems(config, build, route, plan, mesh), None)
    route, refusal = mesh.host_world.gather((route, refusal))[0]
    if refusal:
        raise Refused(refusal)
    return route


def _layout_problems(config: Any, build: Callable[..., Any], route: str, plan: Plan, mesh: Mesh) -> Iterator[str]:
    """Yields what the check could not know, as it had no weights, or could not ask transformers."""
    is_packed, seq_len = route in PACKED_ROUTES, plan.config.data.seq_len
    splits_stream = mesh.tensor.size > 1 and plan.config.parallel.sequence
    if plan.data and plan.data.images and (problem := image_problem(build, plan, route, mesh.device)):
        yield problem
    if mesh.context.size > 1 and not (is_packed and splits_exactly(build, seq_len, mesh.device)):
        yield "With these weights and data.seq_len, the model cannot run on a part of each row. Set parallel.cp=1."
    if splits_stream and not is_packed:
        yield f"The model takes the {route} route, whose rows have any length. Set parallel.sequence=false."
    if mesh.pipe.size > 1 and not is_packed:
        yield f"The model takes the {route} route, whose rows have any length. Set parallel.pp=1."
    if plan.route is None and mesh.tensor.size * mesh.expert.size * mesh.pipe.size > 1:
        with quietly(), torch.random.fork_rng(devices=[]):
            found = survey_splitting(skeleton(config), config, route)
        refusals = found.refusals(config.model_type, mesh.tensor.size, mesh.expert.size, mesh.pipe.size, splits_stream)
        for name, refusal in refusals.items():
            yield f"{refusal} Set {name}={'false' if name == 'parallel.sequence' else 1}."

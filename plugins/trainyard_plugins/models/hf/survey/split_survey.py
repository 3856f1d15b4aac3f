"""Finds what a family's plans allow: the degrees and sizes from the model itself, and exactness from a small one."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from trainyard.errors import first_line
from trainyard.plan.splitting import BlockKind, Cut, Splitting
from trainyard.plan.survey import PACKED_ROUTES
from trainyard_plugins.models.hf.anatomy import text_blocks
from trainyard_plugins.models.hf.architecture import text_settings
from trainyard_plugins.models.hf.networks import balancing_weight
from trainyard_plugins.models.hf.parallel.experts import inner_width, is_standard
from trainyard_plugins.models.hf.parallel.split_plan import COLUMNS, CUT_DIMENSION, ROWS, SplitPlan, parent, read_plan
from trainyard_plugins.models.hf.parallel.stages import ends
from trainyard_plugins.models.hf.survey.miniature import SMALL_PARAMETERS, miniatures
from trainyard_plugins.models.hf.survey.split_trial import SplitTrial

_ATTENTION_HEADS = re.compile(r"(?!.*(linear|mamba|index))(.*(attention|key_value|kv|num)_heads(_\w+)?|n_heads?)$")


def survey_splitting(model: Any, config: Any, route: str) -> Splitting:
    """`model` is the whole one of `config`, on the meta device."""
    plan = read_plan(model)
    found = replace(_sizes(model, plan), pp_problem=_pipeline_problem(model, route))
    tries_tp, tries_ep = not found.tp_problem and found.tp_divides != 1, not found.ep_problem and found.experts > 1
    if not (tries_tp or tries_ep) and found.pp_problem:
        return found
    tp = _least_factor(found.tp_divides) if tries_tp else 1
    cause = "no small model of its build could be made"
    for small in [config] if model.num_parameters() <= SMALL_PARAMETERS else miniatures(config, tp):
        try:
            trial = SplitTrial(small, route, tp)
        except Exception as error:  # a miniature may fail in any way
            cause = first_line(error)
            continue
        if tries_tp:
            found = _with_tp_tried(found, trial)
        if tries_ep:
            problem = trial.expert_parallel(_least_factor(_expert_count(trial.model, read_plan(trial.model))))
            found = replace(found, ep_problem=_of_miniature(problem))
        return replace(found, pp_problem=found.pp_problem or _of_miniature(trial.pipeline()))
    untried = f"its plan could not be tried on a miniature: {cause}"
    tp_problem, ep_problem = found.tp_problem or untried, found.ep_problem or untried
    return replace(found, tp_problem=tp_problem, ep_problem=ep_problem, pp_problem=found.pp_problem or untried)


def _pipeline_problem(model: Any, route: str) -> str | None:
    if route not in PACKED_ROUTES:
        return f"it takes the {route} route, whose rows have any length"
    if balancing_weight(model):
        return "its balancing loss is taken over all blocks at once, unless model.balancing_loss=false"
    try:
        ends(model)
    except NotImplementedError as error:
        return str(error)
    return None


def _with_tp_tried(found: Splitting, trial: SplitTrial) -> Splitting:
    if trial.route in PACKED_ROUTES:
        sequence_problem = _of_miniature(trial.tensor_parallel(splits_stream=True))
    else:
        sequence_problem = f"it takes the {trial.route} route, whose rows have any length"
    if not sequence_problem:  # that trial makes all the cuts and sums of the other
        return found
    tp_problem = _of_miniature(trial.tensor_parallel(splits_stream=False))
    return replace(found, tp_problem=tp_problem, sequence_problem=sequence_problem)


def _of_miniature(problem: str | None) -> str | None:
    return problem and f"a miniature that is split so {problem}"


def _least_factor(number: int) -> int:
    return next((factor for factor in range(2, number + 1) if number % factor == 0), 2)


def _expert_count(model: Any, plan: SplitPlan) -> int:
    return math.gcd(*(len(next(model.get_submodule(name).parameters())) for name in plan.experts))


def _sizes(model: Any, plan: SplitPlan) -> Splitting:
    tp_problem = ep_problem = None
    if plan.unknown:
        tp_problem = f"its plan in transformers asks for {plan.unknown[0]}, which is not supported"
    elif not plan.layers:
        tp_problem = "transformers has no plan that splits the layers of its blocks"
    if not plan.experts:
        ep_problem = "transformers has no plan that shares out experts of it"
    elif not all(is_standard(model.get_submodule(name)) for name in plan.experts):
        ep_problem = "its experts are not two products around an activation"

    widths = {name: model.get_submodule(name).weight.shape[CUT_DIMENSION[style]] for name, style in plan.layers.items()}
    attentions = {name for name in plan.regions if "Attention" in type(model.get_submodule(name)).__name__}
    # An MLP may be cut unevenly. Heads may not, nor what is gathered.
    even = [
        widths[name]
        for name, style in plan.layers.items()
        if parent(name) in attentions or style not in (COLUMNS, ROWS)
    ]
    heads = _head_counts(text_settings(model.config)) if attentions else ()
    blocks = _cuts_of_blocks(model, plan, widths)
    kinds = Counter(blocks)
    return Splitting(
        tp_problem=tp_problem,
        ep_problem=ep_problem,
        tp_divides=math.gcd(*even, *heads),
        experts=_expert_count(model, plan),
        splits_heads=bool(attentions),
        splits_mlp=len(attentions) < len(plan.regions)
        or any(inner_width(model.get_submodule(n)) for n in plan.experts),
        cut_dimensions={name: CUT_DIMENSION[style] for name, style in plan.layers.items()},
        blocks=[BlockKind(count, list(cuts)) for cuts, count in kinds.items()],
        order=[list(kinds).index(cuts) for cuts in blocks],
    )


def _head_counts(settings: Mapping[Any, Any]) -> Iterator[int]:
    """Some families have other numbers of heads in some layers."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _head_counts(value)
        elif _ATTENTION_HEADS.match(str(name)):
            yield from (count for count in (value if isinstance(value, list) else [value]) if type(count) is int)


def _cuts_of_blocks(model: Any, plan: SplitPlan, layer_widths: Mapping[str, int]) -> list[tuple[Cut, ...]]:
    widths: dict[nn.Parameter, int] = {vector: len(vector) for vector in map(model.get_parameter, plan.vectors)}
    for name, width in layer_widths.items():
        layer = model.get_submodule(name)
        widths |= dict.fromkeys(layer.parameters() if CUT_DIMENSION[plan.layers[name]] == 0 else [layer.weight], width)
    stacks: set[nn.Parameter] = set()
    for experts in map(model.get_submodule, plan.experts):
        stacks.update(experts.parameters())
        widths |= dict.fromkeys(experts.parameters(), inner_width(experts))
    return [
        tuple(Cut(tensor.numel(), widths.get(tensor, 0), tensor in stacks) for tensor in block.parameters())
        for block in text_blocks(model)
    ]

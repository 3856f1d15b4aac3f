"""Prepares a blueprint for its device: swaps fused functions in, and tries the kernels."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from trainyard.plan import Plan
from trainyard.units import format_some
from trainyard_plugins.base.blueprint import Blueprint
from trainyard_plugins.base.dtypes import DTYPES
from trainyard_plugins.base.formulas import compile_formulas
from trainyard_plugins.base.products import prefers_onednn
from trainyard_plugins.models.attention import kernels_used
from trainyard_plugins.models.attention.trials import approve_fastest
from trainyard_plugins.models.decoder import grouped
from trainyard_plugins.models.fused.gate import GATE, GATE_GRADIENTS
from trainyard_plugins.models.fused.norm import NORM_GRADIENTS, NORMALISE
from trainyard_plugins.models.fused.rotary import TURN
from trainyard_plugins.models.linear import linear_forward
from trainyard_plugins.objectives.softmax import SLOPE, STATISTICS


def with_fusion(blueprint: Blueprint, plan: Plan, device: torch.device) -> Blueprint:
    config, warnings = plan.config, list(blueprint.warnings)
    fuses_blocks = not (config.train.compile or config.precision.autocasts)
    if config.model.is_hugging_face:
        warnings += _swap_modules(blueprint, plan, device, fuses_blocks)
    if plan.shape and blueprint.attention_kernels is kernels_used:
        settings = getattr(blueprint.model, "config", None)
        cap = getattr(settings and settings.get_text_config(), "attn_logit_softcapping", None)
        warnings += approve_fastest(plan.shape, cap, device, DTYPES[config.precision.dtype])
    formulas = []
    if not config.model.is_custom and (plan.device == "cuda" or config.train.compile):  # a CPU gains little
        formulas += [STATISTICS, SLOPE]
        if fuses_blocks:
            formulas += [NORMALISE, NORM_GRADIENTS, TURN, GATE, GATE_GRADIENTS]
    if cause := compile_formulas(formulas, device, DTYPES[config.precision.dtype]):
        warnings.append(f"The loss and the steps between products run in torch ops, which is slower: {cause}.")
    return replace(blueprint, warnings=warnings)


def _swap_modules(blueprint: Blueprint, plan: Plan, device: torch.device, fuses_blocks: bool) -> list[str]:
    """Only the modules in blocks, and the last norm. Elsewhere, stage 3 gathers an adapter when it is called."""
    # The built-in decoder needs no transformers.
    from trainyard_plugins.models.hf.anatomy import tower_blocks
    from trainyard_plugins.models.hf.parallel.experts import expert_stacks, run_grouped
    from trainyard_plugins.models.hf.swaps import ADAPTERS, NORMS, swap_in
    from trainyard_plugins.models.hf.tower_pieces import run_in_pieces

    model: Any = blueprint.model
    if grouped.skips_empty_groups(device):  # our product mends that, and transformers' does not
        for experts, _ in expert_stacks(model).values():
            run_grouped(experts)
    if not plan.config.precision.autocasts:
        swap_in(model.get_decoder().children(), [NORMS])
    modules = [module for block in blueprint.blocks for module in block.modules()]
    if prefers_onednn(device, DTYPES[plan.config.precision.dtype]):
        for layer in modules:
            if type(layer) is nn.Linear and "forward" not in vars(layer):
                vars(layer).update(forward=partial(linear_forward, layer), only_multiplies=True)
    if plan.config.model.sees and plan.device == "cpu" and not plan.config.train.compile:
        run_in_pieces(tower_blocks(model))
    declined = (swap_in(modules) if fuses_blocks else swap_in(modules, [ADAPTERS])).declined
    if not declined:
        return []
    return [f"These differ from the fused forms, and keep transformers' slower code: {format_some(sorted(declined))}."]

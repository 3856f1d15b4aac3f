"""A parameter's role comes from its module, and not from its number of dimensions."""

from dataclasses import replace

from tests.support import hf_runs
from tests.support.hf_models import save_model
from tests.support.plans import plan_for
from tests.support.ranks import on_ranks
from trainyard_plugins.step.groups import chosen_rule, treatment_of
from trainyard_plugins.training.unsplit import unsplit_model
from trainyard_plugins.verification.comparison import compare
from trainyard_plugins.verification.verdict import TOLERANCES, faults


def decaying(plan):
    rule, placements = chosen_rule(plan.config), unsplit_model(plan)[0].placements.values()
    treatments = {part.name: treatment_of(part, plan.config, rule, None) for part in placements}
    return {name.split(".", 3)[-1] for name, found in treatments.items() if found.weight_decay or found.rule is rule}


def test_gains_for_each_head_neither_decay_nor_go_to_muon_unless_the_run_began_so(tmp_path):
    words = ["model=hf", f"model.path={save_model(tmp_path, 'cohere', use_qk_norm=True)}", *hf_runs.SETTINGS]
    plan = plan_for(*words, "optimizer=muon", "optimizer.weight_decay=0.1")

    assert "mlp.up_proj.weight" in decaying(plan)
    assert decaying(replace(plan, roles_by_shape=True)) - decaying(plan) == {
        "self_attn.q_norm.weight",
        "self_attn.k_norm.weight",
    }
    steps = on_ranks(1, compare, plan_for(*words, "optimizer.weight_decay=1"), 2, False)[0]
    assert faults(steps, TOLERANCES["fp32"], is_sgd=True) == []

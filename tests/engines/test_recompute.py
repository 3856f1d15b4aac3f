import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support.plans import SMALL, plan_for
from tests.support.ranks import on_ranks
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.verification.comparison import gather_weights


def after_two_steps(plan):
    trainer = Trainer(plan)
    losses = [trainer.step()["loss"] for _ in range(2)]
    return losses, gather_weights(trainer)


@pytest.mark.parametrize("layout", ["parallel.tp=2", "parallel.pp=2", "sharding.stage=3", "parallel.ep=2"])
@pytest.mark.parametrize("kind", ["true", "selective"])
def test_recomputation_replays_dropout_exactly(layout, kind):
    asked = ["model=tiny_moe", *SMALL, "cluster.procs_per_node=2", layout, "optimizer=sgd"]

    kept = on_ranks(2, after_two_steps, plan_for(*asked, "model.dropout=0.3"))[0]
    recomputed = on_ranks(2, after_two_steps, plan_for(*asked, "model.dropout=0.3", f"train.recompute={kind}"))[0]
    without = on_ranks(2, after_two_steps, plan_for(*asked))[0]

    torch.testing.assert_close(recomputed, kept, rtol=0, atol=0)
    assert without[0] != kept[0]


def test_tp_ranks_draw_the_dropout_of_one_process():
    asked = [*SMALL, "model.dropout=0.3", "optimizer=sgd"]

    split = on_ranks(2, after_two_steps, plan_for(*asked, "parallel.tp=2"))[0]

    torch.testing.assert_close(split, on_ranks(1, after_two_steps, plan_for(*asked))[0])


def bytes_kept_for_backward(plan):
    trainer, kept = Trainer(plan), {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.step()
    return sum(kept.values())


def test_recomputation_keeps_far_less_for_backward():
    asked = [*SMALL, "model.layers=4"]

    (kept,) = on_ranks(1, bytes_kept_for_backward, plan_for(*asked))
    (recomputed,) = on_ranks(1, bytes_kept_for_backward, plan_for(*asked, "train.recompute=true"))

    assert recomputed < kept / 4


def flops_of_products(plan):
    trainer = Trainer(plan)
    ours = {torch.ops.trainyard.products: lambda left, right, *_, **__: 2 * left.numel() * right[1]}
    with FlopCounterMode(display=False, custom_mapping=ours) as counter:
        trainer.step()
    return counter.get_total_flops()


def test_selective_recomputation_repeats_no_matrix_product():
    plans = (plan_for(*SMALL, f"train.recompute={kind}") for kind in ("false", "selective", "true"))

    plain, selective, whole = (on_ranks(1, flops_of_products, plan)[0] for plan in plans)

    assert plain == selective < whole


@pytest.mark.parametrize("stage", [1, 3])
def test_a_product_that_the_model_changes_in_place_is_computed_again(stage):
    own = ["cluster.device=cpu", "model._target_=tests.support.models.Mixer", "model.args.in_place=true"]
    asked = [*own, "data.seq_len=8", "batch.global_size=4", "cluster.procs_per_node=2", f"sharding.stage={stage}"]

    kept, selective = (
        on_ranks(2, after_two_steps, plan_for(*asked, f"train.recompute={kind}"))[0] for kind in ("false", "selective")
    )

    torch.testing.assert_close(selective, kept, rtol=0, atol=0)

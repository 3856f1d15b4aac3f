"""A frozen tower on a few tiles at a time."""

import copy

import pytest
import torch
from torch import nn

from tests.support.plans import plan_for
from tests.support.ranks import on_ranks
from tests.support.vision import write_chats
from trainyard_plugins.models.hf import tower_pieces
from trainyard_plugins.models.hf.anatomy import tower_blocks
from trainyard_plugins.training.trainer import Trainer


def encoder(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, **{"dropout": 0.0, "batch_first": True} | options)


@pytest.mark.parametrize(
    ("options", "trains", "masked", "sizes"),
    [
        ({}, False, False, [2, 2, 1]),
        ({}, True, False, [5]),
        ({}, False, True, [5]),
        ({"batch_first": False}, False, False, [5]),
        ({"dropout": 0.5}, False, False, [5]),
    ],
)
def test_a_block_runs_in_pieces_only_where_that_changes_nothing(options, trains, masked, sizes, monkeypatch):
    monkeypatch.setattr(tower_pieces, "PIECE_VALUES", 2 * 3 * 8 // torch.get_num_threads())
    block, tiles, seen = encoder(**options).requires_grad_(trains), torch.randn(5, 3, 8), []
    plain, more = copy.deepcopy(block), {"src_key_padding_mask": torch.randn(5, 3)} if masked else {}
    block.linear1.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    tower_pieces.run_in_pieces([block])

    results = []
    for module in (plain, block, block):  # the first call of ours has the trial too
        seen.clear()
        torch.manual_seed(0)
        results.append(module(tiles, **more))

    assert seen == sizes
    torch.testing.assert_close(results[1:], results[:1] * 2)


def losses_and_most_tiles(plan, piece_values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tower_pieces, "PIECE_VALUES", piece_values)
        trainer, seen = Trainer(plan), []
        last = tower_blocks(trainer.blueprint.model)[-1]
        last.mlp.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
        losses = [trainer.step()["loss"] for _ in range(plan.steps)]
        trainer.close()
    return losses, max(seen)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_ranks_with_other_numbers_of_tiles_learn_the_same_at_stage_3(family, vision_model, tmp_path):
    asked = [*write_chats(tmp_path, (2, 0, 1, 2))[1], "model=hf", f"model.path={vision_model(family)}"]
    asked += ["data.packing=false", "batch.global_size=2", "train.steps=4", "model.train_vision=[projector]"]
    plan = plan_for(*asked, "cluster.procs_per_node=2", "sharding.stage=3")

    whole, in_pieces = (on_ranks(2, losses_and_most_tiles, plan, values) for values in (1 << 20, 1))

    assert [max(most for _, most in ranks) for ranks in (whole, in_pieces)] == [2, 1]
    assert in_pieces[0][0] == pytest.approx(whole[0][0], rel=1e-5)

"""model.base_width against µP as Tensor Programs V states it, with multipliers in transformers' Llama."""

import pytest
import torch

from tests.export.test_export import export
from tests.support.commands import succeeded, trainyard
from tests.support.hf_runs import load, mean_loss, train
from trainyard import check

RATE, DECAY, GROWTH = 0.01, 0.1, 4
SHAPE = ["model.hidden=128", "model.layers=2"]
ADAMW = ["optimizer=adamw", "~optimizer.momentum", "optimizer.eps=1e-20", "clipping=none", "~clipping.max_norm"]


def exported(run, ranks, *words):
    records, batches = train(run, ranks, *SHAPE, *ADAMW, f"optimizer.weight_decay={DECAY}", *words)
    assert export(run, run.with_suffix(".out")) == 0
    return [record["loss"] for record in records], batches, load(run.with_suffix(".out"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["sharding.stage=3", "parallel.tp=2", "parallel.pp=2"])
def test_a_plain_llama_learns_what_one_with_multipliers_does(tmp_path, layout):
    *_, model = exported(tmp_path / "start", 1, "optimizer.lr=1e-30")
    matrices = [parameter for name, parameter in model.named_parameters() if "_proj" in name]
    for matrix in matrices:
        matrix.data /= GROWTH**0.5
    for block in model.model.layers:  # 1/d, and not its root
        block.self_attn.scaling /= GROWTH**0.5
    model.lm_head.register_forward_hook(lambda _, __, logits: logits / GROWTH)
    groups = [
        {"params": matrices, "lr": RATE / GROWTH, "weight_decay": DECAY * GROWTH},
        {"params": [model.model.embed_tokens.weight, model.lm_head.weight], "weight_decay": DECAY},
        {"params": [parameter for parameter in model.parameters() if parameter.ndim == 1], "weight_decay": 0},
    ]
    optimizer, expected = torch.optim.AdamW(groups, RATE, (0.9, 0.95), eps=1e-20), []
    words = ["model.base_width=32", f"optimizer.lr={RATE}", "optimizer.betas=[0.9,0.95]", "train.steps=4", layout]

    found, steps, ours = exported(tmp_path / "run", 2, *words)

    for batches in steps:
        optimizer.zero_grad()
        (loss := mean_loss(model, batches)).backward()
        optimizer.step()
        expected.append(loss.item())
    assert found == pytest.approx(expected, rel=1e-5)
    assert type(ours).__name__ == "LlamaForCausalLM"
    assert mean_loss(ours, steps[0]).item() == pytest.approx(mean_loss(model, steps[0]).item(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["optimizer=muon sharding.stage=3", "model=tiny_moe parallel.ep=2 optimizer=muon"])
def test_it_is_verified_under_muon_and_with_experts(tmp_path, more):
    words = ["model.base_width=32", "cluster.device=cpu", "cluster.procs_per_node=2", *more.split()]

    assert "Yes: this trains" in succeeded(trainyard("verify", *words, cwd=tmp_path)).stdout


def test_the_chosen_rate_is_that_of_the_base_width(tmp_path):
    (path := tmp_path / "a.txt").write_text("words " * 9999)

    def rate(*words):
        return check(["data=text", f"data.path={path}", "train.steps=9", *words]).draft.config.optimizer.lr

    assert rate("model.base_width=256", "model.hidden=2048") == rate("model.hidden=256") > rate("model.hidden=2048")


def test_an_optimizer_whose_scaling_is_another_is_refused():
    assert [finding.rule for finding in check(["model.base_width=64", "optimizer=sgd"]).errors] == ["base-width"]

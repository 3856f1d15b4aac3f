"""Pretrained weights go in, train under a layout and are exported. Plain transformers must arrive at the same."""

import pytest

from tests.support.hf_models import save_model
from tests.support.hf_runs import (
    SETTINGS,
    documents,
    load,
    measures,
    plain_steps,
    short_documents,
    train,
    train_on_rank,
    update_error,
)
from tests.support.plans import plan_for
from tests.support.ranks import on_ranks
from trainyard.cli import main
from trainyard.runs.folder import RunFolder
from trainyard_plugins.base.mesh import build_mesh
from trainyard_plugins.checkpoints.resume import newest_intact
from trainyard_plugins.training.trainer import Trainer

SEQUENCE = "model=hf parallel.tp=2 parallel.sequence=true"
LLAMA_31 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def case(family, ranks, overrides, slow=False, **changes):
    return pytest.param(family, ranks, overrides, changes, id=f"{family} {overrides}", marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("family", "ranks", "overrides", "changes"),
    [
        case("gpt2", 2, "model=hf sharding.stage=3"),
        case("gpt_neox", 2, "model=hf sharding.stage=2 train.recompute=true"),
        # Of 32 experts, some get no token on one rank, and some on neither.
        case("mixtral", 2, "model=hf sharding.stage=3", num_local_experts=32),
        case("mixtral", 2, "model=hf sharding.stage=3 train.recompute=true", slow=True),
        case("bloom", 2, "model=hf sharding.stage=3"),
        case("opt", 2, "model=hf sharding.stage=2", slow=True),
        case("opt", 2, "model=hf sharding.stage=3 train.recompute=true", slow=True),
        case("llama", 2, "model=hf parallel.tp=2", attention_bias=True, mlp_bias=True),
        case("qwen3", 2, "model=hf parallel.tp=2 sharding.stage=1 train.recompute=true"),
        case("qwen3", 4, "model=hf parallel.tp=2 sharding.stage=3", slow=True),
        case("qwen2", 4, "model=hf parallel.tp=2 sharding.stage=3", slow=True, tie_word_embeddings=True),
        case("mistral", 4, "model=hf parallel.tp=2 sharding.stage=2", slow=True),
        case("gemma2", 4, "model=hf parallel.tp=2 sharding.stage=1", slow=True, intermediate_size=51),
        case("qwen3_moe", 2, "model=hf parallel.ep=2 sharding.stage=2", output_router_logits=False),
        case("gpt_oss", 2, "model=hf parallel.ep=2 sharding.stage=1 train.recompute=true", slow=True),
        case("deepseek_v3", 4, f"{SEQUENCE} parallel.ep=2 sharding.stage=2", slow=True),
        case("qwen3", 4, f"{SEQUENCE} sharding.stage=3 train.recompute=true", slow=True, attention_bias=True),
        case("qwen3_moe", 2, "model=hf parallel.ep=2 sharding.stage=3", output_router_logits=False),
        case("deepseek_v3", 4, "model=hf parallel.ep=2 sharding.stage=3 sharding.overlap=true", slow=True),
        case("gpt_oss", 4, "model=hf parallel.ep=2 sharding.stage=3 sharding.group_size=2", slow=True),
        case("gemma2", 2, "model=hf parallel.pp=2", num_hidden_layers=3),  # it scales its embeddings, which are tied
        case("gemma3_text", 2, "model=hf parallel.pp=2 sharding.stage=0 train.recompute=true", slow=True),
        case("granite", 4, "model=hf parallel.pp=4", slow=True, num_hidden_layers=5, embedding_multiplier=3.0),
        case("qwen3", 4, f"{SEQUENCE} parallel.pp=2", slow=True, tie_word_embeddings=True),
        case("llama", 4, "model=hf parallel.pp=2 parallel.cp=2", slow=True),
        case("deepseek_v3", 4, "model=hf parallel.pp=2 parallel.ep=2", slow=True, num_hidden_layers=3),
        case("qwen3_5_text", 2, "model=hf sharding.stage=3 train.recompute=selective"),
        case("qwen3_5_text", 2, "model=hf parallel.pp=2 train.recompute=true", slow=True),
        case("qwen3_5_text", 2, "model=hf parallel.tp=2", slow=True),
        case("phi3", 2, SEQUENCE, slow=True),  # its plan gathers the outputs of its fused layers
        case("llama", 2, "model=llama parallel.tp=2", rope_parameters=LLAMA_31),
        case("llama", 2, "model=llama parallel.pp=2", tie_word_embeddings=True, head_dim=16),
        case("llama", 4, "model=llama parallel.tp=2 parallel.pp=2 sharding.stage=1", slow=True),
        case("mistral", 2, "model=llama sharding.stage=3", slow=True, sliding_window=24),
        case("mixtral", 2, "model=llama parallel.ep=2 sharding.stage=2 model.aux_loss_weight=0"),
        case("mixtral", 4, "model=llama parallel.ep=2 parallel.tp=2 model.aux_loss_weight=0", slow=True),
    ],
)
def test_a_layout_learns_what_plain_transformers_learns(tmp_path, family, ranks, overrides, changes):
    start = save_model(tmp_path / "start", family, shard_size="40KB", **changes)

    records, steps = train(tmp_path / "run", ranks, *overrides.split(), f"model.path={start}")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0

    assert len(list(documents(steps[0]))) > 16, "the rows hold several documents"
    assert measures(records) == pytest.approx(plain_steps(plain := load(start), steps), rel=1e-4)
    assert update_error(load(tmp_path / "out"), plain, load(start)) < 1e-4


def resume(plan):
    mesh = build_mesh(plan.parallel, plan.device)
    trainer = Trainer(plan, newest_intact(RunFolder(plan.config.run.dir).checkpoints, mesh.host, print))
    record = trainer.step()
    trainer.close()
    return record


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_stages_and_sharded_experts_resume_from_each_other(tmp_path, optimizer, order):
    start = save_model(tmp_path / "start", "deepseek_v3", tie_word_embeddings=True)
    own = [word for word in SETTINGS if not word.startswith("optimizer")]
    words = [*short_documents(tmp_path), *own, "model=hf", f"model.path={start}", f"optimizer={optimizer}"]
    first, second = (["parallel.pp=2"], ["parallel.ep=2", "sharding.stage=3"])[::order]

    def plan(run, *more):
        return plan_for(*words, "optimizer.lr=0.01", "cluster.procs_per_node=2", f"run.dir={tmp_path / run}", *more)

    unbroken = on_ranks(2, train_on_rank, plan("unbroken", "train.steps=3"))[0][0]
    on_ranks(2, train_on_rank, plan("run", *first))

    resumed = on_ranks(2, resume, plan("run", "train.steps=3", *second))[0]
    assert measures([resumed]) == pytest.approx(measures(unbroken[2:]), rel=1e-3 if optimizer == "muon" else 1e-4)

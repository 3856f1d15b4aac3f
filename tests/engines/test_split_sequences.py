"""Context parallelism, a split residual stream and grouped shards, against one plain process."""

import pytest
import torch

from tests.support import hf_runs
from tests.support.hf_models import save_model
from tests.support.plans import SMALL, plan_for
from tests.support.ranks import RankFailed, on_ranks
from trainyard import check
from trainyard.cli import main
from trainyard_plugins.base.batch import DeviceBatch
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.verification.comparison import compare
from trainyard_plugins.verification.verdict import TOLERANCES, faults

SMOOTHED, FOCAL = (f"task._target_=tests.support.plugins.{name}" for name in ("Smoothed", "Focal"))
slow = pytest.mark.slow


def assert_like_one_plain_process(ranks, *asked):
    plan = plan_for(*asked, f"cluster.procs_per_node={ranks}", "optimizer=sgd", "optimizer.lr=0.3")
    steps = on_ranks(ranks, compare, plan, 2)[0]

    assert len(steps) == 2 and faults(steps, TOLERANCES["fp32"], is_sgd=True) == []


@pytest.mark.parametrize(
    ("ranks", "asked"),
    [
        (2, "parallel.cp=2 model.kv_heads=1 sharding.stage=3"),
        (2, "parallel.tp=2 parallel.sequence=true model=tiny_moe model.aux_loss_weight=1"),
        (2, "parallel.cp=2 model=tiny_moe model.aux_loss_weight=1 parallel.ep=2"),
        (2, "sharding.stage=3 sharding.group_size=1"),
        pytest.param(4, "parallel.cp=4 model.hidden=36 model.heads=6 model.kv_heads=2", marks=slow),
        pytest.param(4, "parallel.cp=4 model.heads=2 model.kv_heads=1", marks=slow),
        pytest.param(3, "parallel.cp=3 data.seq_len=18 sharding.stage=2", marks=slow),
        pytest.param(4, "parallel.cp=2 parallel.tp=2 parallel.sequence=true sharding.stage=3", marks=slow),
        pytest.param(4, "parallel.tp=4 parallel.sequence=true model.tie_embeddings=true", marks=slow),
        pytest.param(4, "sharding.stage=3 sharding.group_size=2 sharding.overlap=true", marks=slow),
        pytest.param(2, f"parallel.cp=2 {SMOOTHED}", marks=slow),
        pytest.param(4, f"parallel.cp=2 parallel.tp=2 parallel.sequence=true {FOCAL}", marks=slow),
        pytest.param(2, "parallel.cp=2 train.compile=true", marks=pytest.mark.matrix),
        pytest.param(2, "parallel.tp=2 parallel.sequence=true train.compile=true", marks=pytest.mark.matrix),
    ],
)
def test_the_built_in_decoder(tmp_path, ranks, asked):
    assert_like_one_plain_process(ranks, *SMALL, *hf_runs.short_documents(tmp_path), *asked.split())


@pytest.mark.parametrize(
    ("family", "ranks", "asked"),
    [
        ("gpt_oss", 2, "parallel.cp=2 sharding.stage=3"),  # windows and sinks
        pytest.param("gpt_oss", 3, "parallel.cp=3 train.recompute=true", marks=slow),
        pytest.param("gemma2", 4, "parallel.cp=4 sharding.stage=2", marks=slow),
        pytest.param("gpt2", 2, "parallel.cp=2 sharding.stage=0", marks=slow),
        pytest.param("mistral", 4, "parallel.cp=2 parallel.tp=2 sharding.stage=3", marks=slow),
        pytest.param("llama", 4, "parallel.cp=2 sharding.stage=3 sharding.group_size=2", marks=slow),
    ],
)
def test_a_hugging_face_model_learns_what_plain_transformers_learns(tmp_path, family, ranks, asked):
    start = save_model(tmp_path / "start", family)

    records, steps = hf_runs.train(tmp_path / "run", ranks, "model=hf", f"model.path={start}", *asked.split())
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0

    plain = hf_runs.load(start)
    assert hf_runs.measures(records) == pytest.approx(hf_runs.plain_steps(plain, steps), rel=1e-4)
    assert hf_runs.update_error(hf_runs.load(tmp_path / "out"), plain, hf_runs.load(start)) < 1e-4


@slow
@pytest.mark.parametrize(
    ("family", "changes", "asked"),
    [
        ("qwen3_moe", {"router_aux_loss_coef": 1.0}, "sharding.stage=2"),
        ("llama", {}, f"lora.rank=2 sharding.stage=3 {FOCAL}"),
        ("granite", {"logits_scaling": 2.0}, "sharding.stage=1"),  # forms its own logits
    ],
)
def test_balancing_losses_adapters_and_whole_logits(tmp_path, family, changes, asked):
    model = ["model=hf", f"model.path={save_model(tmp_path / 'model', family, **changes)}", "cluster.device=cpu"]
    data = [*hf_runs.short_documents(tmp_path), "data.seq_len=24", "batch.global_size=4", "batch.micro_size=2"]

    assert_like_one_plain_process(2, *model, *data, "parallel.cp=2", *asked.split())


@slow
@pytest.mark.parametrize(("family", "changes"), [("mamba", {}), ("lfm2", {"layer_types": ["conv", "full_attention"]})])
def test_a_model_that_carries_a_state_along_the_sequence_is_refused(tmp_path, family, changes):
    model = ["model=hf", f"model.path={save_model(tmp_path, family, **changes)}", "data.seq_len=24"]

    (finding,) = check([*model, "cluster.device=cpu", "parallel.cp=2"]).errors

    assert (finding.rule, finding.fix) == ("cp-model", ["parallel.cp=1"])


def first_step(plan):
    trainer = Trainer(plan)
    record = trainer.step() | {"held_out": trainer.held_out_metrics()["eval_loss"]}
    trainer.close()
    return {name: value for name, value in record.items() if "loss" in name or name in ("grad_norm", "held_out")}


@slow
@pytest.mark.parametrize(
    ("shared", "split"),
    [
        ("parallel.dp=1", "parallel.cp=2"),
        ("parallel.tp=2 model.dropout=0.3", "parallel.sequence=true"),  # which draws the same masks
    ],
)
def test_evaluation_and_the_losses_of_a_mixture_stay_as_they_are(tmp_path, shared, split):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"the {name} train left the yard\n" * 60)
    data = [
        "data=text",
        f"data.path=[{tmp_path}/a.txt,{tmp_path}/b.txt]",
        "data.weights=[1,1]",
        "data.eval_fraction=0.1",
    ]
    whole, parts = (plan_for(*SMALL, *data, *shared.split(), *more) for more in ([], [split]))

    expected, found = (on_ranks(plan.world_size, first_step, plan)[0] for plan in (whole, parts))

    assert {"loss_source_1", "loss_source_2"} < found.keys()
    assert found == pytest.approx(expected, rel=1e-5)


def saved_for_backward(plan):
    trainer, storages = Trainer(plan), {}
    batch = DeviceBatch(trainer.next_batches()[0][0], trainer.mesh.device)

    def note(tensor):
        if tensor.is_floating_point():
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = trainer.blueprint.network(batch, None, 1.0)
    weights = {weight.untyped_storage().data_ptr() for weight in trainer.blueprint.network.parameters()}
    trainer.close()
    assert output.loss_sum.requires_grad
    return sum(size for address, size in storages.items() if address not in weights)


@slow
def test_a_rank_keeps_its_share_of_the_activations():
    asked = ["cluster.device=cpu", "data.seq_len=256", "batch.global_size=2", "batch.micro_size=2", "sharding.stage=0"]

    kept = {cp: max(on_ranks(cp, saved_for_backward, plan_for(*asked, f"parallel.cp={cp}"))) for cp in (1, 2, 4)}

    assert kept[4] == pytest.approx(kept[2] / 2, rel=0.01)
    results = 4 * 2 * 128 * 128 * 4  # of attention in four layers, which are kept on both sides of the exchange
    assert kept[2] == pytest.approx(kept[1] / 2 + results, rel=0.01)


@slow
def test_rows_of_a_users_dataset_that_do_not_divide_are_refused():
    own = "task._target_=tests.support.plugins.LastToken data._target_=tests.support.plugins.sums"
    plan = plan_for(*SMALL, *own.split(), "parallel.cp=2")

    with pytest.raises(RankFailed, match="rows of 3 tokens, which 2 ranks cannot share"):
        on_ranks(2, compare, plan, 1)

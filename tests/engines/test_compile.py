import pytest
import torch

from tests.resolver.tensor_meter import living_tensors
from tests.support.compiling import only_blocks_compiled
from tests.support.hf_models import save_model
from tests.support.hf_runs import short_documents
from tests.support.plans import SMALL, plan_for
from tests.support.ranks import on_ranks
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.verification.comparison import compare
from trainyard_plugins.verification.verdict import TOLERANCES, faults

pytestmark = pytest.mark.slow
COMPILED = ["train.compile=true", "optimizer=sgd", "cluster.procs_per_node=2"]


def compare_and_count_graphs(plan):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    with only_blocks_compiled():
        return compare(plan, 2), counters["stats"]["unique_graphs"]


def assert_trains_like_one_plain_process(*asked, graphs):
    steps, compiled = on_ranks(2, compare_and_count_graphs, plan_for(*COMPILED, *asked))[0]

    assert compiled == graphs
    assert faults(steps, TOLERANCES["fp32"], is_sgd=True) == []


@pytest.mark.parametrize("stage", [2, 3])
def test_recomputed_blocks(stage):
    assert_trains_like_one_plain_process(*SMALL, "train.recompute=true", f"sharding.stage={stage}", graphs=1)


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("mixtral", "model=llama parallel.tp=2"),
        ("llama", "model=llama sharding.stage=3 train.recompute=selective"),
        ("qwen3_moe", "model=hf sharding.stage=3"),
        ("mixtral", "model=llama parallel.ep=2 train.recompute=selective"),
        ("qwen3_moe", "model=hf parallel.ep=2 sharding.stage=3 train.recompute=true"),
    ],
)
def test_a_block_is_one_graph_for_every_mix_of_lengths(tmp_path, family, more):
    changes = {"output_router_logits": False} if family == "qwen3_moe" else {}
    model = [f"model.path={save_model(tmp_path / 'model', family, **changes)}", "cluster.device=cpu"]
    packed = [*short_documents(tmp_path), "data.seq_len=24", "batch.global_size=8", "batch.micro_size=2"]

    assert_trains_like_one_plain_process(*model, *packed, *more.split(), "optimizer.lr=0.1", graphs=1)


def test_a_users_own_model_at_stage_3():
    own = ["model._target_=tests.support.models.Mixer", "model.args.tied=true", "data.seq_len=8"]

    assert_trains_like_one_plain_process(*own, "cluster.device=cpu", "sharding.stage=3", graphs=3)


def test_lora_at_stage_3_where_the_first_blocks_input_needs_no_gradient(tmp_path):
    model = ["model=hf", f"model.path={save_model(tmp_path, 'llama')}", "lora.rank=2", "data.tokenizer=bytes"]

    assert_trains_like_one_plain_process(*model, "cluster.device=cpu", "data.seq_len=16", "sharding.stage=3", graphs=2)


def living_bytes():
    """The compiler's stand-in tensors have no address, so storages are told apart as objects."""
    sizes = (storage.nbytes() for storage in {tensor.untyped_storage() for tensor in living_tensors()})
    return sum(size for size in sizes if isinstance(size, int))  # some have only a symbol for a size


def bytes_added_by_the_blocks(plan):
    trainer, held = Trainer(plan), []
    trainer.step()
    for module in (trainer.engine.module.network.embed_tokens, trainer.engine.module.network.norm):
        module.register_forward_hook(lambda *_: held.append(living_bytes()))
    trainer.step()
    trainer.close()
    return held[1] - held[0]


def test_stage_3_frees_the_weights_of_a_block_until_backward():
    wide = ["model.hidden=256", "model.ffn=1024", "model.layers=8", "batch.global_size=2", "sharding.stage=3"]
    lean = "deepspeed.zero_optimization={prefetch_bucket_size:0,max_live_parameters:1000,max_reuse_distance:0}"
    plan = plan_for(*SMALL, *COMPILED, *wide, lean)

    added = on_ranks(2, bytes_added_by_the_blocks, plan)

    assert max(added) < 0.25 * torch.float32.itemsize * plan.shape.parameters

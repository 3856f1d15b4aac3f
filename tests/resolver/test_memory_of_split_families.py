"""The estimates for Hugging Face models that their family's plan splits, against the bytes that real ranks hold."""

import pytest

from tests.resolver.asking import SMALL_LLAMA, check
from tests.resolver.test_memory_on_ranks import BASE, assert_close
from tests.support.ranks import on_ranks
from trainyard.launch.start import check_and_prepare
from trainyard.resolver.checker import Checker
from trainyard.resolver.estimates.state import state_bytes
from trainyard.resolver.estimates.workload import Workload
from trainyard_plugins.training.trainer import Trainer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_ranks")]

MIXTRAL = SMALL_LLAMA | {"model_type": "mixtral", "num_local_experts": 4}
GPT_OSS = MIXTRAL | {"model_type": "gpt_oss", "head_dim": 16, "num_experts_per_tok": 2}
DEEPSEEK = SMALL_LLAMA | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
}
WIDER = pytest.mark.matrix


@pytest.mark.parametrize(
    ("config", "split"),
    [
        (SMALL_LLAMA, "parallel.tp=2 lora.rank=4"),
        (DEEPSEEK, "parallel.ep=2"),
        (DEEPSEEK, "parallel.pp=2"),
        (SMALL_LLAMA | {"tie_word_embeddings": True}, "parallel.pp=2 lora.rank=4"),
        (MIXTRAL, "parallel.ep=2 sharding.stage=3"),
        pytest.param(DEEPSEEK, "parallel.tp=2", marks=WIDER),
        pytest.param(SMALL_LLAMA, "parallel.tp=2 parallel.sequence=true", marks=WIDER),
        pytest.param(SMALL_LLAMA | {"model_type": "phi3", "pad_token_id": 0}, "parallel.tp=2", marks=WIDER),
        pytest.param(MIXTRAL, "parallel.tp=2", marks=WIDER),
        pytest.param(MIXTRAL, "parallel.ep=2", marks=WIDER),
        pytest.param(GPT_OSS, "parallel.ep=2", marks=WIDER),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else value,
)
def test_state_within_a_thousandth_and_peak_within_a_tenth(config, split, model_folder, record_property):
    model = f"model=hf model.path={model_folder(**config)} model.pretrained=false"
    assert_close(f"{BASE} {model} batch.micro_size=16 cluster.procs_per_node=2 {split}", record_property)


def frozen_bytes(plan):
    trainer = Trainer(plan)
    frozen = [
        getattr(weight, "ds_tensor", weight) for weight in trainer.blueprint.placements if not weight.requires_grad
    ]
    trainer.close()
    return sum(weight.nbytes for weight in frozen)


@pytest.mark.parametrize("layout", ["", "parallel.ep=2 sharding.stage=3", "model.quantize=int8"])
def test_experts_in_four_bits_take_the_estimated_bytes(layout, model_folder):
    wide = QWEN3_30B | {"num_hidden_layers": 2, "hidden_size": 512, "num_experts": 16, "vocab_size": 300}
    line = f"{BASE} model=hf model.path={model_folder(**wide)} model.pretrained=false model.quantize=nf4 {layout}"
    report = check_and_prepare(Checker(launching=True), [*line.split(), "precision=bf16", "data.tokenizer=bytes"])
    work = Workload.of(report.draft)
    share = work.share(0)
    others = work.shard(work.trained(share)) + share.matrix  # the adapters, and the one stack that is decoded

    for measured in on_ranks(report.plan.world_size, frozen_bytes, report.plan):
        assert measured == pytest.approx(state_bytes(work, share)[0].weights - 2 * others, rel=0.005)
        assert measured * report.plan.world_size < (1.2 if "int8" in layout else 0.7) * report.plan.shape.parameters


def test_qwen3_30b_fits_one_card_of_24_gb(model_folder):
    model = f"model=hf model.path={model_folder(**QWEN3_30B)} model.pretrained=false data.tokenizer=bytes"

    report = check(f"{model} model.quantize=nf4 cluster.gpu=rtx4090_24gb data.seq_len=2048")

    assert report.ok and not report.plan.config.sharding.offload_param
    assert report.plan.shape.parameters == 30_532_122_624

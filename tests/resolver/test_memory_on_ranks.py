"""The estimates against the bytes that real ranks hold. On the CPU, device and host are one memory."""

import pytest

from tests.resolver.asking import SMALL_LLAMA
from tests.resolver.tensor_meter import measure
from tests.support.ranks import on_ranks
from tests.support.vision import save_vision_model, with_a_large_tower, write_chats
from trainyard.launch.start import check_and_prepare
from trainyard.resolver.checker import Checker
from trainyard.resolver.estimates.memory import stage_memory
from trainyard.resolver.estimates.state import state_bytes
from trainyard.resolver.estimates.workload import Workload

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_ranks")]

BASE = "cluster.device=cpu data.seq_len=32 batch.micro_size=2 batch.accumulation=2"
# A model of 0.85M parameters gets buckets in the proportion that a large one has.
SMALL_BUCKETS = "deepspeed.zero_optimization.reduce_bucket_size=100000"
PREFETCH = "deepspeed.zero_optimization={prefetch_bucket_size:100000,max_live_parameters:400000}"
CP_OVER_KV_HEADS = "parallel.cp=4 model.kv_heads=2 batch.micro_size=32 train.recompute=selective"
CASES = [
    (1, 0, "batch.micro_size=16 batch.accumulation=1"),
    (1, 0, "precision=bf16 precision.level=O1 batch.micro_size=4"),
    (1, 1, "train.recompute=true batch.micro_size=16 optimizer=lion"),
    (1, 1, "model.vocab=8000 model.layers=1 batch.micro_size=8"),
    (2, 0, "precision=fp16 precision.main_grad=true"),
    (2, 1, ""),
    (2, 1, f"precision=bf16 precision.main_grad=true {SMALL_BUCKETS}"),
    (2, 1, f"sharding.overlap=true optimizer=sgd model.tie_embeddings=true {SMALL_BUCKETS}"),
    (2, 1, f"precision=bf16 sharding.offload_optimizer=true {SMALL_BUCKETS}"),
    (2, 2, f"batch.micro_size=8 {SMALL_BUCKETS}"),
    (2, 2, f"precision=fp16 precision.main_grad=false batch.accumulation=1 {SMALL_BUCKETS}"),
    (2, 2, f"precision=bf16 sharding.offload_optimizer=true {SMALL_BUCKETS}"),
    (2, 2, f"precision=bf16 precision.main_grad=false sharding.offload_optimizer=true {SMALL_BUCKETS}"),
    (2, 3, f"batch.micro_size=8 {SMALL_BUCKETS} {PREFETCH}"),
    (2, 3, f"precision=bf16 precision.main_grad=true {SMALL_BUCKETS} {PREFETCH}"),
    (2, 3, f"sharding.offload_optimizer=true sharding.offload_param=true {SMALL_BUCKETS} {PREFETCH}"),
    (2, 3, "batch.micro_size=8 model.layers=8"),
    (1, 1, "train.recompute=selective batch.micro_size=16"),
    (1, 0, "precision=bf16 precision.level=O1 precision.fp8=tensorwise batch.micro_size=4"),
    (1, 0, "precision=bf16 precision.fp8=rowwise train.recompute=true batch.micro_size=32 model.layers=1"),
    (2, 1, "parallel.tp=2 batch.micro_size=8"),
    (2, 1, "parallel.pp=2 batch.micro_size=8 batch.accumulation=4"),
    (2, 1, "model=tiny_moe parallel.ep=2 batch.micro_size=8"),
    (
        4,
        1,
        f"parallel.tp=2 parallel.pp=2 precision=bf16 precision.main_grad=false batch.accumulation=4 {SMALL_BUCKETS}",
    ),
    (4, 1, f"model=tiny_moe parallel.ep=2 {SMALL_BUCKETS}"),
    (4, 3, f"model=tiny_moe parallel.ep=2 batch.micro_size=8 {SMALL_BUCKETS} {PREFETCH}"),
    (2, 1, "parallel.cp=2 batch.micro_size=16"),
    (4, 1, f"{CP_OVER_KV_HEADS} {SMALL_BUCKETS}"),
    (2, 1, "parallel.tp=2 parallel.sequence=true batch.micro_size=16"),
    (4, 3, f"sharding.group_size=2 batch.micro_size=4 {SMALL_BUCKETS} {PREFETCH}"),
    (4, 3, f"parallel.tp=2 batch.micro_size=4 {SMALL_BUCKETS} {PREFETCH}"),
]


def assert_close(line, record_property):
    report = check_and_prepare(Checker(launching=True), line.split())
    work, ranks = Workload.of(report.draft), on_ranks(report.plan.world_size, measure, report.plan)
    for stage in range(work.degrees.pp):
        share, measured = work.share(stage), [rank for rank in ranks if rank["pipeline_stage"] == stage]
        device, host = state_bytes(work, share)
        state = {
            (part, index): (getattr(device, part) + getattr(host, part)) / rank[part]
            for part in ("weights", "gradients", "optimizer")
            for index, rank in enumerate(measured)
        }
        peak = (stage_memory(work, share).total + host.total) / max(rank["peak"] for rank in measured)
        record_property("estimated_over_measured", (min(state.values()), max(state.values()), peak))
        assert state == pytest.approx(dict.fromkeys(state, 1), rel=0.001)
        assert peak == pytest.approx(1, rel=0.10)


@pytest.mark.parametrize(("ranks", "stage", "more"), CASES)
def test_state_within_a_thousandth_and_peak_within_a_tenth(ranks, stage, more, record_property):
    assert_close(f"{BASE} cluster.procs_per_node={ranks} sharding.stage={stage} {more}", record_property)


@pytest.mark.parametrize("more", ["model=tiny_moe parallel.ep=2", "model.vocab=8000", CP_OVER_KV_HEADS])
def test_stage_2_keeps_whole_the_gradients_that_its_slice_cuts(more, record_property):
    """Which ones differs by rank, so the estimate counts them among the buffers of the fullest."""
    line = f"{BASE} cluster.procs_per_node=4 sharding.stage=2 {SMALL_BUCKETS} {more}"
    report = check_and_prepare(Checker(launching=True), line.split())
    work, ranks = Workload.of(report.draft), on_ranks(4, measure, report.plan)
    memory = stage_memory(work, share := work.share(0))

    peak = memory.total / max(rank["peak"] for rank in ranks)
    record_property("estimated_over_measured", ([memory.gradients / rank["gradients"] for rank in ranks], peak))
    assert all(0 <= rank["gradients"] - memory.gradients <= 2 * 4 * share.largest for rank in ranks)
    assert peak == pytest.approx(1, rel=0.10)


@pytest.mark.parametrize(
    "config",
    [
        SMALL_LLAMA,
        SMALL_LLAMA | {"model_type": "qwen3", "head_dim": 16},
        SMALL_LLAMA | {"model_type": "gemma2", "head_dim": 16},
        SMALL_LLAMA | {"model_type": "mixtral", "num_local_experts": 4},
        SMALL_LLAMA | {"model_type": "gpt_neox"},
        # No count follows these, so their estimates rest on what the survey measured.
        SMALL_LLAMA | {"model_type": "olmo2", "pad_token_id": 0},
        SMALL_LLAMA | {"model_type": "gemma3_text", "head_dim": 16},
        SMALL_LLAMA | {"model_type": "starcoder2"},
        SMALL_LLAMA | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
        {"model_type": "bloom", "hidden_size": 64, "n_layer": 2, "n_head": 4, "vocab_size": 300},
        {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128, "vocab_size": 300},
    ],
    ids=lambda config: config["model_type"],
)
def test_hugging_face_families(config, model_folder, record_property):
    model = f"model=hf model.path={model_folder(**config)} model.pretrained=false"
    assert_close(f"{BASE} {model} batch.micro_size=16 sharding.stage=0", record_property)


def test_lora(model_folder, record_property):
    model = f"model=hf model.path={model_folder(**SMALL_LLAMA)} model.pretrained=false lora.rank=4"
    assert_close(f"{BASE} {model} batch.micro_size=16 cluster.procs_per_node=2 sharding.stage=1", record_property)


TOWER_TRAINS = "model.train_vision=[tower,projector]"


@pytest.mark.parametrize(
    ("family", "seq_len", "cases"),
    [
        ("llava", 320, [TOWER_TRAINS]),
        ("gemma3", 48, ["", f"{TOWER_TRAINS} train.recompute=selective"]),
        ("qwen2_5_vl", 112, ["", f"{TOWER_TRAINS} lora.rank=2", f"{TOWER_TRAINS} train.recompute=true"]),
        ("qwen3_vl", 112, [f"{TOWER_TRAINS} precision=bf16"]),
    ],
)
def test_towers(family, seq_len, cases, tmp_path, record_property):
    folder = save_vision_model(tmp_path / "model", family, with_a_large_tower)
    data = " ".join([*write_chats(tmp_path, (1,) * 8)[1], f"data.seq_len={seq_len} data.packing=false"])
    line = f"cluster.device=cpu model=hf model.path={folder} {data} sharding.stage=0 batch.micro_size=8 train.steps=2"
    for more in cases:
        assert_close(f"{line} batch.accumulation=1 {more}", record_property)

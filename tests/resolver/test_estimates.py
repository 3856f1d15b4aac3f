"""Estimates against figures from outside: the ZeRO paper, and transformers' own models."""

import pytest

from tests.resolver.asking import H100S, LLAMA, PLAIN, SMALL_LLAMA, check
from trainyard.plan.families import FAMILIES, family_shape

pytestmark = pytest.mark.usefixtures("machine")


def derived(line):
    return check(f"{PLAIN} {line}").to_json()["plan"]


@pytest.mark.parametrize(("stage", "gigabytes"), [(0, 120), (1, 31.4), (2, 16.6), (3, 1.9)])
def test_the_zero_papers_figures(stage, gigabytes):
    model = "model=llama3_8b model.vocab=63526"  # 7.5B parameters
    plan = derived(f"{model} precision=fp16 {H100S} cluster.nodes=8 sharding.stage={stage}")

    held = sum(plan["memory"][f"{part}_bytes"] for part in ("weights", "gradients", "optimizer"))
    assert round(plan["parameters"] / 1e9, 4) == 7.5
    assert round(held / 1e9, 1) == gigabytes


@pytest.mark.parametrize(
    ("preset", "count"),
    [("llama3_8b", 8_030_261_248), ("llama3_70b", 70_553_706_496), ("mixtral_8x7b", 46_702_792_704)],
)
def test_presets_have_the_published_sizes(preset, count):
    assert derived(f"model={preset}")["parameters"] == count


VARIANTS = [
    {},
    {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 24, "n_inner": 40},
    {"tie_word_embeddings": False, "attention_bias": False},
]


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_parameter_counts_are_those_of_transformers(family, variant):
    import torch
    import transformers

    sizes = SMALL_LLAMA | {"num_local_experts": 3, "moe_intermediate_size": 48}
    if family == "gpt2":
        sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128, "vocab_size": 300}
    config = sizes | variant | {"model_type": family}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))

    assert family_shape(config).parameters == sum(parameter.numel() for parameter in model.parameters())


def test_the_parts_add_up_and_recompute_saves():
    asked = f"{LLAMA} {H100S} batch.micro_size=1"  # or the micro-batch would grow into the room that is saved
    plain, recomputed = (derived(f"{asked} train.recompute={flag}")["memory"] for flag in (False, True))
    parts = ("weights", "gradients", "optimizer", "activations", "logits", "buffers")

    assert plain["tensor_bytes"] == sum(plain[f"{part}_bytes"] for part in parts)
    assert plain["total_bytes"] == plain["tensor_bytes"] + plain["overhead_bytes"]
    assert recomputed["activations_bytes"] < plain["activations_bytes"] / 4


def test_traffic_of_plain_data_parallelism_is_one_ring_all_reduce():
    plan = derived("cluster.procs_per_node=4 sharding.stage=0 batch.accumulation=3")

    assert plan["traffic_bytes"] == {"dp": 2 * 3 / 4 * 4 * plan["parameters"], "tp": 0, "pp": 0, "ep": 0}


def test_the_pipeline_bubble():
    assert derived("parallel.pp=4 batch.accumulation=12")["pipeline_bubble"] == pytest.approx(3 / 15)


def test_a_save_copies_as_much_with_replicated_shards_as_without():
    asked = f"{LLAMA} {H100S} cluster.nodes=4 sharding.stage=3"
    whole, grouped = (
        derived(f"{asked} {more}")["memory"] for more in ("sharding.group_size=32", "sharding.group_size=8")
    )

    assert grouped["optimizer_bytes"] == 4 * whole["optimizer_bytes"]
    assert grouped["host_saving_bytes"] == whole["host_saving_bytes"]


def test_overhead_is_a_gpus_alone_and_grows_with_its_groups_of_ranks():
    one, two, three = (
        derived(f"precision=bf16 cluster.gpu=h100_80gb batch.micro_size=1 {more}")["memory"]["overhead_bytes"] / 2**30
        for more in ("", "parallel.dp=2", "parallel.dp=2 parallel.tp=2")
    )

    assert (one, two, three) == pytest.approx((1, 1.75, 2.125), abs=0.01)
    assert derived("cluster.device=cpu")["memory"]["overhead_bytes"] == 0


def test_of_two_equally_full_gpus_the_one_full_of_activations_is_warned():
    def warnings(asked):
        need = derived(asked)["memory"]["total_bytes"]
        report = check(f"{PLAIN} {asked} check.device_memory_gib={need / 0.92 / 2**30}")
        return [finding.rule for finding in report.warnings]

    assert "device-memory" in warnings(f"{LLAMA} {H100S} sharding.stage=3 batch.micro_size=8")
    assert "device-memory" not in warnings(f"{LLAMA} {H100S} batch.micro_size=1 train.recompute=true")

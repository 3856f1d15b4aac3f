"""What the check derives and advises for a GPU."""

import pytest

from trainyard import check

H100 = ["cluster.gpu=h100_80gb", "precision=bf16", "model.hidden=2048", "model.layers=16", "data.seq_len=2048"]


@pytest.mark.parametrize("more", ["train.recompute=false", "train.recompute=selective", "check.device_memory_gib=40"])
def test_the_micro_batch_is_large_and_leaves_room(more):
    plan = check([*H100, "batch.global_size=256", more]).to_json()["plan"]

    assert plan["batch"]["micro_size"] > 1
    assert plan["memory"]["total_bytes"] <= 0.9 * plan["memory"]["device_bytes"]


@pytest.mark.parametrize(
    ("asked", "kernels"),
    [
        ("cluster.device=cpu", ["cpu-flash"]),
        ("cluster.gpu=h100_80gb precision=bf16", ["flash"]),
        ("cluster.gpu=h100_80gb precision=fp32", ["efficient"]),
        ("cluster.gpu=v100_32gb precision=fp16", ["efficient"]),
    ],
)
def test_the_report_names_the_attention_kernel(asked, kernels, cli, machine):
    assert check(asked.split()).to_json()["plan"]["attention"] == kernels
    assert f"attention  {kernels[0]}\n" in cli("check", *asked.split())[1]


def test_a_misspelt_kind_of_recomputation_gets_the_right_one():
    (finding,) = check(["train.recompute=selectiv"]).errors

    assert "true or false or selective" in finding.message
    assert finding.fix == ["train.recompute=selective"]


def test_context_ranks_are_told_to_overlap_their_gradients_too():
    report = check([*H100, "cluster.procs_per_node=2", "parallel.cp=2", "sharding.overlap=false"])

    assert "gpu-without-overlap" in [finding.rule for finding in report.warnings]

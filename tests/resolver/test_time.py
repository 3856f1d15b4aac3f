"""The time and the cost that a check gives."""

import json

import pytest

import trainyard
from tests.resolver.asking import H100S, LLAMA, PLAIN, SMALL_LLAMA, check, found, rules
from trainyard.host.gpus import GPUS, gpus_called
from trainyard.host.machine import Device

pytestmark = pytest.mark.usefixtures("machine")
NODE = f"{LLAMA} {H100S} {PLAIN} batch.micro_size=1"
DESCRIBED = (
    "check.device_memory_gib=79.6 check.gpu_tflops=989 check.gpu_memory_gb_per_second=3350 check.gpu_capability=9"
)


def time_of(line):
    return check(line).to_json()["plan"]["time"]


def test_the_figures_follow_from_the_step(cli):
    asked = f"{NODE} train.steps=5000 cluster.gpu_hour_price=2.5"
    time = time_of(asked)

    assert time["step_seconds"] == pytest.approx(sum(time["parts"].values()))
    assert time["tokens_per_second"] * time["step_seconds"] == pytest.approx(1024 * 2048)
    assert time["total_seconds"] == pytest.approx(5000 * time["step_seconds"])
    assert time["gpu_hours"] == pytest.approx(8 * time["total_seconds"] / 3600)
    assert time["cost"] == pytest.approx(2.5 * time["gpu_hours"])
    assert time["range"][0] < 1 < time["range"][1]
    assert "GPU hours, which cost about" in cli("check", *asked.split())[1]
    assert time_of(NODE)["cost"] is None


@pytest.mark.parametrize(("loss", "epochs", "share"), [("sigmoid", 1, 1 / 3), ("sigmoid", 4, 1 / 12), ("simpo", 1, 0)])
def test_the_reference_of_dpo_takes_one_forward_pass_over_the_data(tmp_path, loss, epochs, share):
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}\n' * 100_000)
    asked = f"{H100S} task=dpo data=preference data.path={tmp_path}/pairs.jsonl task.loss={loss} train.epochs={epochs}"

    report = check(asked)

    time = report.to_json()["plan"]["time"]
    assert time["total_seconds"] == pytest.approx((1 + share) * report.draft.steps * time["step_seconds"])


def test_an_8b_model_uses_as_much_of_an_h100_as_people_report():
    flops = 6 * 7.5e9 * time_of(NODE)["tokens_per_second"] / 8

    assert 0.3 < flops / 989e12 < 0.5


def test_there_is_a_time_after_errors_and_none_for_unknown_hardware():
    assert not check(f"{NODE} sharding.stage=0").ok
    assert time_of(f"{NODE} sharding.stage=0")["step_seconds"] > 0
    assert time_of("cluster.device=cpu") is None
    assert time_of("cluster.device=cuda cluster=slurm") is None


@pytest.mark.parametrize(
    ("base", "change", "part", "ratio"),
    [
        ("", "train.recompute=true", "matrices", pytest.approx(1.31, abs=0.02)),  # all but the output layer
        ("", "train.recompute=selective", "matrices", 1),
        ("", "train.recompute=true", "attention", pytest.approx(9 / 7)),
        ("", "data.seq_len=4096 batch.global_size=512", "attention", pytest.approx(2)),
        ("", "parallel.cp=2 batch.micro_size=2", "attention", pytest.approx(1)),
        ("train.compile=true", "precision.fp8=tensorwise", "matrices", pytest.approx(0.56, abs=0.03)),
        ("cluster.nodes=4 cluster.network_gbit=20", "cluster.network_gbit=10", "dp", pytest.approx(2, rel=0.02)),
        (
            "cluster.nodes=4 sharding.stage=3 sharding.group_size=32 cluster.network_gbit=10",
            "sharding.group_size=8",
            "dp",
            pytest.approx(0.05, abs=0.05),
        ),
    ],
)
def test_a_setting_changes_its_part_of_the_step(base, change, part, ratio):
    before, after = (time_of(f"{NODE} {base} {more}")["parts"][part] for more in ("", change))

    assert after / before == ratio


def test_lora_spares_the_gradients_of_the_frozen_weights(model_folder):
    folder = model_folder(**SMALL_LLAMA | {"hidden_size": 1024, "intermediate_size": 4096})
    asked = f"model=hf model.path={folder} model.pretrained=false data.seq_len=128 precision=bf16 cluster.gpu=l4_24gb"

    full, adapted = (time_of(f"{asked} {more}")["parts"]["matrices"] for more in ("", "lora.rank=4"))

    assert adapted / full == pytest.approx(2 / 3, abs=0.02)


def test_attention_is_timed_on_the_lengths_of_the_users_documents(tmp_path, cli):
    for name, length in (("short", 64), ("long", 4096)):
        record = json.dumps({"text": "a" * (length - 1)})  # and the token that ends it
        (tmp_path / f"{name}.jsonl").write_text(f"{record}\n" * (2**16 // length + 1))
    asked = (
        f"precision=bf16 {H100S} data=text data.seq_len=512 data.keep_tail=false model.context=512 data.path={tmp_path}"
    )

    short, long = (time_of(f"{asked}/{name}.jsonl")["parts"]["attention"] for name in ("short", "long"))

    assert long / short == pytest.approx(512 / 64, rel=0.01)
    assert "for your documents, of 64 tokens on average" in cli("plan", *f"{asked}/short.jsonl".split())[1]


def test_a_job_that_ends_before_its_first_checkpoint_is_warned(monkeypatch, tmp_path):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    asked = f"{NODE} cluster=slurm train.steps=2000 cluster.time=2:00:00"
    assert "time-limit" not in rules(check(asked).findings)  # the clock saves in time
    asked += " checkpoint.minutes=0"

    warning = found(check(asked), "time-limit")

    fixed = check(asked, *warning.fix)
    assert "time-limit" not in rules(fixed.findings)
    assert 0 < fixed.plan.config.checkpoint.every * time_of(NODE)["step_seconds"] < 7200
    assert "time-limit" not in rules(check(f"{asked} cluster.time=1-0").findings)
    assert "one step takes" in found(check(f"{asked} batch.global_size=1048576"), "time-limit").message


def test_a_sweep_adds_up_the_points_that_will_run(cli):
    asked = f"{NODE} cluster.gpu_hour_price=2"
    swept = [*asked.split(), "train.steps=100,300", "sharding.stage=0,1"]  # stage 0 does not fit

    totals = trainyard.sweep(swept, dry_run=True).to_json()["time"]

    assert totals["runs"] == 2
    assert totals["cost"] == pytest.approx(4 * time_of(f"{asked} train.steps=100")["cost"])
    assert "In all, 2 whole run(s) take about" in cli("sweep", "--dry-run", *swept)[1]


def test_a_gpu_that_is_described_is_timed_as_the_tables_own():
    asked = f"{NODE} cluster.gpu=mine {DESCRIBED} check.gpu_link_gb_per_second=450"

    assert check(asked).ok
    assert time_of(asked)["step_seconds"] == pytest.approx(time_of(NODE)["step_seconds"])
    assert "bf16-device" in rules(check(f"{asked} check.gpu_capability=7").errors)
    assert "set check.gpu_tflops." in found(check(f"{asked} check.gpu_tflops=null"), "unknown-gpu").message


def test_a_rack_of_gb200s_keeps_its_traffic_off_the_network():
    def dp_seconds(nodes, gbit):
        asked = f"{LLAMA} {PLAIN} cluster.gpu=gb200_186gb cluster.procs_per_node=4 cluster.nodes={nodes}"
        return time_of(f"{asked} cluster.network_gbit={gbit}")["parts"]["dp"]

    assert dp_seconds(16, 1) == dp_seconds(16, 400)
    assert dp_seconds(32, 1) > dp_seconds(32, 400)


@pytest.mark.parametrize(
    ("reported", "entry"),
    [
        ("NVIDIA H100 80GB HBM3", "h100_80gb"),
        ("NVIDIA H100 PCIe", "h100_pcie_80gb"),
        ("NVIDIA H100 NVL", "h100_nvl_94gb"),
        ("NVIDIA GB200", "gb200_186gb"),
        ("NVIDIA B200", "b200_180gb"),
        ("NVIDIA B300 SXM6 AC", "b300_288gb"),
        ("NVIDIA GeForce RTX 5090", "rtx5090_32gb"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtxpro6000_96gb"),
        ("NVIDIA RTX A6000", "a6000_48gb"),
        ("NVIDIA A100-SXM4-40GB", "a100_40gb"),
    ],
)
def test_the_gpu_at_hand_is_known_by_its_name(machine, reported, entry):
    gpu = GPUS[entry]
    machine(gpus=(Device(reported, int(gpu.memory_gib * 2**30), gpu.capability),))

    assert gpu in gpus_called(reported)
    assert time_of("precision=bf16") == time_of(f"precision=bf16 cluster.gpu={entry}")

"""What Trainyard chooses for the keys that are unset."""

import json
import random
from dataclasses import replace

import pytest

from tests.data.preparing import chat, write_lines
from tests.resolver.asking import H100S, SMALL_LLAMA, check, found, rules
from trainyard.config.schema import CHOSEN_KEYS
from trainyard.config.settings import flatten
from trainyard.host.machine import Device
from trainyard.launch.start import check_and_prepare
from trainyard.resolver import facts
from trainyard.resolver.checker import Checker
from trainyard.resolver.facts.earlier import RunFacts
from trainyard_plugins.data.tokenizers import ByteTokenizer

pytestmark = pytest.mark.usefixtures("machine")

QWEN3 = {"vocab_size": 151936, "max_position_embeddings": 40960, "head_dim": 128, "num_attention_heads": 32}
QWEN3_8B = QWEN3 | {
    "model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36,
    "num_key_value_heads": 8,
}  # fmt: skip
QWEN3_30B = QWEN3 | {
    "model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48,
    "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
}  # fmt: skip
GEMMA3_27B = {
    "model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62,
    "num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "sliding_window": 1024,
}  # fmt: skip
LLAMA_70B = {
    "model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80,
    "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072,
}  # fmt: skip


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """2,000 chats, of which the longest has 1,018 tokens."""
    chooser = random.Random(0)
    records = [chat("q", "a" * chooser.randrange(999)) for _ in range(1999)] + [chat("q", "a" * 999)]
    records = [record for record in records if record["messages"][1]["content"]]
    return f"data=chat data.path={write_lines(tmp_path_factory.mktemp('data') / 'chats.jsonl', records)}"


@pytest.fixture
def pretrained(model_folder, monkeypatch):
    """Describes a model as the hub does to a check: by its config, with weights that are not here."""

    def describe(config):
        folder, gather = model_folder(**config), facts.gather_repository
        monkeypatch.setattr(facts, "gather_repository", lambda _: replace(gather(str(folder)), folder=None))
        return "model=hf model.path=some/model data.tokenizer=bytes"

    return describe


def in_force(line):
    report = check(line)
    assert report.ok, [error.message for error in report.errors]
    return dict(flatten(report.to_json()["plan"]["config"]))


@pytest.mark.parametrize(
    ("config", "machine_and_more"),
    [
        (QWEN3_8B, H100S),
        (QWEN3_30B, "lora.rank=16 cluster.gpu=h100_80gb cluster.procs_per_node=2"),
        (GEMMA3_27B, "model.quantize=nf4 cluster.gpu=rtx4090_24gb"),
        (LLAMA_70B, f"{H100S} cluster.nodes=8"),
    ],
    ids=["8b", "30b-lora", "27b-qlora", "70b"],
)
def test_model_data_and_machine_are_enough(cli, pretrained, chats, config, machine_and_more):
    asked = f"{pretrained(config)} {chats} {machine_and_more}"

    report = check(asked)
    (best,) = json.loads(cli("plan", "--json", "--top", 1, *asked.split())[1])["layouts"]

    plan, chosen = report.to_json()["plan"], report.plan.config
    assert (report.errors, report.warnings) == ([], [])
    assert plan["time"]["step_seconds"] <= 1.1 * best["estimated_step_seconds"]
    assert (chosen.precision.dtype, chosen.precision.gradients, chosen.data.seq_len) == ("bf16", "fp32", 2048)
    assert 1 <= plan["epochs"] < 1.2 and plan["steps"] >= 8
    assert not chosen.sharding.offload_optimizer


@pytest.mark.parametrize(
    ("more", "rate", "beta2", "decay"),
    [
        ("", 9.9e-6, 0.999, 0),
        ("lora.rank=8", 2e-4, 0.999, 0),
        ("task=dpo", 5e-7, 0.999, 0),
        ("task=dpo lora.rank=8", 5e-6, 0.999, 0),
        ("task=reward", 9.9e-6, 0.999, 0),
        ("model.pretrained=false", 3e-4, 0.95, 0.1),
        ("optimizer=muon", 9.9e-6, 0.999, 0),
        ("optimizer=lion model.pretrained=false", 9.9e-5, 0.99, 0.3),
        ("optimizer.lr=1e-3", 1e-3, 0.999, 0),
    ],
)
def test_the_rate_follows_the_task(pretrained, chats, tmp_path, more, rate, beta2, decay):
    pairs = write_lines(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 999)
    data = f"data=preference data.path={pairs}" if "task" in more else chats

    values = in_force(f"{pretrained(QWEN3_8B)} {data} {H100S} {more}")

    assert (values["optimizer.lr"], values["optimizer.betas"][1], values["optimizer.weight_decay"]) == (
        rate,
        beta2,
        decay,
    )


def test_the_toy_stays_a_toy_and_each_choice_has_its_reason(cli):
    plan = check().to_json()["plan"]
    values = dict(flatten(plan["config"]))
    toy = {"train.steps": 100, "data.seq_len": 64, "batch.global_size": 48, "precision.dtype": "fp32"}
    toy |= {"optimizer.lr": 3e-4, "sharding.stage": 1, "parallel.tp": 1, "train.compile": False}

    assert values.items() >= toy.items()
    assert plan["chosen"].keys() >= toy.keys() and all(plan["chosen"].values())
    assert "train.steps=100: for the sample text" in cli("check")[1]


def test_the_report_gives_the_length_in_epochs_and_tokens(cli, chats):
    asked = f"{chats} model.context=4096"
    plan = check(asked).plan

    text = cli("check", *asked.split())[1]

    assert f"epoch(s) of {plan.data.samples:,} sequences, about 1,0" in text
    assert "data.seq_len=2048" in text and "the longest record, of 1,018 tokens" in text


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("cluster.procs_per_node=32", {"batch.global_size": 64, "parallel.dp": 32}),
        ("cluster.procs_per_node=5 batch.micro_size=2", {"batch.global_size": 50}),
        ("cluster.procs_per_node=4 parallel.dp=2", {"parallel.dp": 2, "batch.global_size": 48}),
        ("sharding.offload_param=true", {"sharding.stage": 3}),
        ("cluster.procs_per_node=4 sharding.group_size=2", {"sharding.stage": 3}),
        ("optimizer._target_=torch.optim.Adafactor", {"sharding.stage": 0}),
        ("precision.fp8=rowwise", {"precision.dtype": "bf16"}),
        ("precision=bf16", {"precision.main_grad": True}),
        ("cluster.gpu=v100_32gb", {"precision.dtype": "fp16", "precision.main_grad": True}),
        ("cluster.gpu=h100_80gb precision.tf32=true", {"precision.dtype": "fp32"}),
        ("model.context=32", {"data.seq_len": 32}),
        ("parallel.cp=3", {"data.seq_len": 192}),
        ("schedule.warmup_steps=300", {"train.steps": 300}),
        ("optimizer.kind=muon", {"optimizer.momentum": 0.95}),
        ("train.patience=2 data.eval_fraction=0.1", {"train.evals_per_epoch": 4}),
        ("checkpoint.every=0", {"checkpoint.minutes": 0}),
        ("sharding.stage=null train.steps=null", {"sharding.stage": 1, "train.steps": 100}),
        (f"model=llama3_8b {H100S}", {"train.compile": True}),
        (f"model=llama3_8b {H100S} train.steps=2", {"train.compile": False}),
        (f"model=mixtral_8x7b {H100S} cluster.nodes=4 parallel.ep=8 train.steps=9000", {"train.compile": True}),
    ],
)
def test_an_unset_key_follows_those_that_are_set(asked, expected):
    assert in_force(asked).items() >= expected.items()


def test_weights_from_bf16_stay_out_of_fp16_while_fp32_fits(pretrained):
    def dtype(config, more=""):
        return in_force(f"{pretrained(config | {'dtype': 'bfloat16'})} cluster.gpu=t4_16gb {more}")["precision.dtype"]

    assert dtype(SMALL_LLAMA) == "fp32"
    assert dtype(QWEN3_8B, "model.quantize=nf4 check.device_memory_gib=9 check.host_memory_gib=4") == "fp16"


def test_the_gpus_of_this_machine_get_a_layout(machine):
    machine(gpus=(Device("NVIDIA A100-SXM4-40GB", 40 << 30, 8.0),) * 4, memory_bytes=512 << 30)

    report = check("model=llama3_8b check.waive=[disk-space]")

    assert report.plan.world_size == 4 and rules(report.warnings) == ["enough-data"]


def test_a_gpu_that_nothing_describes_is_taken_to_be_small():
    plan = check("model=llama3_8b cluster=torchrun cluster.device=cuda cluster.procs_per_node=8").to_json()["plan"]

    assert plan["memory"]["total_bytes"] < 40 << 30
    assert "cluster.gpu" in plan["chosen"]["sharding.stage"]


def test_a_search_keeps_to_what_adapters_on_experts_allow(cli, pretrained, chats):
    asked = (
        f"{pretrained(QWEN3_30B)} {chats} lora.rank=8 lora.experts=true cluster.gpu=h100_80gb cluster.procs_per_node=2"
    )

    layouts = json.loads(cli("plan", "--json", *asked.split())[1])["layouts"]

    assert {(layout["parallel"]["tp"], layout["parallel"]["ep"]) for layout in layouts} == {(1, 1)}
    assert check(asked).ok


def test_the_batch_grows_with_the_data(tmp_path):
    def batch_and_steps(records):
        path = write_lines(tmp_path / f"{records}.jsonl", [chat("q", "a")] * records)
        plan = check(f"data=chat data.path={path} data.packing=false").plan
        return plan.batch.global_size, plan.steps

    assert [batch_and_steps(records) for records in (3, 40, 400, 4000)] == [(1, 3), (2, 20), (8, 50), (32, 125)]


def test_a_held_out_record_fits_too_and_nothing_is_tokenised_twice(tmp_path, monkeypatch):
    train = write_lines(tmp_path / "train.jsonl", [chat("q", "a")] * 9)
    held_out = write_lines(tmp_path / "test.jsonl", [chat("q", "a" * 300)])
    encoded, encode = [], ByteTokenizer.encode
    monkeypatch.setattr(ByteTokenizer, "encode", lambda self, texts: encoded.extend(texts) or encode(self, texts))
    asked = ["data=chat", f"data.path={train}", f"data.eval_path={held_out}"]

    plan = check_and_prepare(Checker(), asked).plan
    when_set = check_and_prepare(Checker(), [*asked, "data.seq_len=320"]).plan

    assert (plan.config.data.seq_len, len(encoded)) == (320, 10)
    assert when_set.learning == plan.learning


def test_a_record_beyond_the_context_is_refused_and_no_command_drops_it(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [chat("q", "a" * 200), chat("q", "a" * 3000)])
    asked = f"data=chat data.path={path}"

    report = check(asked)

    message = found(report, "overlong-records").message
    assert "a.jsonl:2" in message and "context 2,048" in message and "data.overlong=drop" in message
    assert not report.fix
    assert in_force(f"{asked} data.overlong=drop")["data.seq_len"] == 256
    assert in_force(f"{asked} data.overlong=cut")["data.seq_len"] == 2048


@pytest.mark.parametrize(("checkpoints", "keep", "every"), [(9, 2, 500), (2.5, 1, 500), (1.5, 1, 0)])
def test_fewer_checkpoints_are_kept_on_a_small_disk(monkeypatch, checkpoints, keep, every):
    free = int(checkpoints * 12 * check().plan.shape.parameters)
    monkeypatch.setattr(facts, "gather_run", lambda *_: RunFacts(free_bytes=free))

    report = check("train.steps=5000")

    assert (report.plan.config.checkpoint.keep, report.plan.config.checkpoint.every) == (keep, every)
    assert rules(report.warnings) == ([] if every else ["disk-space"])
    assert "disk-space" in rules(check("train.steps=5000 checkpoint.keep_every=100").errors)


def test_an_interpolation_gives_the_chosen_value(chats):
    values = in_force(f"{chats} tracker.name=at-${{optimizer.lr}}-${{data.seq_len}} tracker=mlflow")

    assert values["tracker.name"] == f"at-{values['optimizer.lr']}-2048" != "at-0.0003-2048"


def test_a_secret_stays_a_reference_in_the_config_in_force(monkeypatch):
    monkeypatch.setenv("STEPS", "4242")

    assert in_force("train.steps=${oc.env:STEPS}")["train.steps"] == "${oc.env:STEPS}"


def test_the_chosen_values_as_keys_give_the_same_plan():
    asked = f"model=llama3_8b {H100S} cluster.nodes=2"
    first = check(asked).plan

    again = check(asked, *(f"{name}={json.dumps(first.config[name])}".replace(" ", "") for name in first.chosen)).plan

    assert set(first.chosen) <= set(CHOSEN_KEYS)
    assert (again.config, again.deepspeed, again.learning) == (first.config, first.deepspeed, first.learning)

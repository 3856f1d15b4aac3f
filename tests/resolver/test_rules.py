"""Each mistake gives its one finding, and the fix that comes with it works."""

from dataclasses import replace

import pytest

from tests.resolver.asking import H100S, LLAMA, PLAIN, SMALL_LLAMA, check, found, rules
from trainyard.host.machine import Device, host_memory_bytes, select_visible
from trainyard.resolver import facts
from trainyard.resolver.checker import Checker
from trainyard.resolver.facts.earlier import RunFacts

pytestmark = pytest.mark.usefixtures("machine")
RANKS = "cluster.procs_per_node"
ZERO = "deepspeed.zero_optimization"
SCALE = "precision.loss_scale"
V100 = Device("Tesla V100-SXM2-16GB", 16 << 30, 7.0)

REFUSED = [
    (f"{RANKS}=7 batch.global_size=256 batch.micro_size=2", "batch-divides", "batch.global_size=252"),
    ("batch.global_size=8 batch.micro_size=3", "batch-divides", "batch.micro_size=2"),
    ("batch.global_size=8 batch.micro_size=2 batch.accumulation=3", "batch-divides", "batch.accumulation=4"),
    (f"{RANKS}=4 parallel.pp=2 sharding.stage=2", "pipeline-zero-stage", "sharding.stage=1"),
    (f"{RANKS}=4 model.kv_heads=2 parallel.tp=4", "tp-divides-kv-heads", "parallel.tp=2"),
    (f"{RANKS}=6 parallel.tp=4", "degrees-fill-world", "parallel.tp=2"),
    (f"{RANKS}=4 parallel.dp=3", "degrees-fill-world", "parallel.dp=4"),
    (f"{RANKS}=6 parallel.cp=4", "degrees-fill-world", "parallel.cp=2"),
    (f"{RANKS}=4 parallel.cp=4 data.seq_len=30", "sequence-divides", "parallel.cp=2"),
    ("parallel.tp=2 parallel.sequence=true data.seq_len=31", "sequence-divides", "parallel.sequence=false"),
    (f"{RANKS}=4 sharding.stage=3 sharding.group_size=3", "group-divides-dp", "sharding.group_size=4"),
    ("parallel.cp=2 model._target_=tests.support.models.Mixer", "cp-model", "parallel.cp=1"),
    (f"{RANKS}=8 parallel.pp=8", "pp-within-layers", "parallel.pp=4"),
    (
        f"model=tiny_moe {RANKS}=4 parallel.ep=4 sharding.stage=3 sharding.group_size=2",
        "ep-divides-group",
        "sharding.group_size=4",
    ),
    (f"model=tiny_moe {RANKS}=3 parallel.ep=3", "ep-divides-experts", "parallel.ep=1"),
    (f"model=tiny_moe {RANKS}=2 parallel.ep=4", "ep-divides-dp", "parallel.ep=2"),
    ("sharding.stage=0 sharding.offload_optimizer=true", "offload-needs-stage", "sharding.stage=1"),
    ("sharding.stage=2 sharding.offload_param=true", "offload-needs-stage", "sharding.stage=3"),
    ("precision=bf16 cluster.gpu=v100_32gb", "bf16-device", "precision=fp16"),
    ("precision.dtype=bf16 cluster.gpu=T4_16GB", "bf16-device", "precision.dtype=fp16"),
    ("cluster.gpu=H100", "unknown-gpu", "cluster.gpu=h100_80gb"),
    ("cluster.device=cuda", "visible-devices", "cluster.device=cpu"),
    ("train.steps=100 schedule.warmup_steps=101", "warmup-past-end", "schedule.warmup_steps=5"),
    ("model.context=32 data.seq_len=64", "context-length", "data.seq_len=32"),
    ("model.vocab=100", "tokenizer-fits-vocab", "model.vocab=257"),
    ("model.hidden=100 model.heads=8 model.kv_heads=8", "model-heads", "model.hidden=96"),
    ("model.heads=8 model.kv_heads=3", "model-heads", "model.kv_heads=2"),
    ("model=tiny_moe model.experts=2 model.experts_per_token=3", "experts-per-token", "model.experts_per_token=2"),
    (f"{RANKS}=2 model.ffn=1 parallel.tp=2", "tp-within-widths", "parallel.tp=1"),
    (f"precision=fp16 {SCALE}.initial=2 {SCALE}.minimum=8", "loss-scale-range", f"{SCALE}.minimum=2.0"),
    ("cluster.nodes=2", "local-is-one-node", f"cluster.nodes=1 {RANKS}=2"),
    ("train.steps=5 train.profile_step=6", "profile-step", "train.profile_step=5"),
    ("run.dir=/dev/null/run", "run-folder", "run.dir=null"),
    ("optimizer.kind=adamv", "unknown-plugin", "optimizer.kind=adamw"),
    ("task.kind=causal_ml", "unknown-plugin", "task.kind=causal_lm"),
    ("check.waive=[device_memory]", "unknown-waiver", "check.waive=[device-memory]"),
    ("check.waive=[batch-divides]", "unknown-waiver", "check.waive=[]"),
    ("+deepspeed.gradient_clipp1ng=1", "deepspeed-unknown-key", "~deepspeed.gradient_clipp1ng"),
    ("+deepspeed.sparse_attention.mode=fixed", "deepspeed-unknown-key", "~deepspeed.sparse_attention.mode"),
    (f"{ZERO}.reduce_buckt_size=9", "deepspeed-unknown-key", f"~{ZERO}.reduce_buckt_size {ZERO}.reduce_bucket_size=9"),
    (f"{ZERO}=true", "deepspeed-unknown-key", f"~{ZERO}"),
    ("+deepspeed.scheduler.type=WarmupLR", "deepspeed-tuning-only", "~deepspeed.scheduler.type"),
    ("deepspeed.gradient_clipping=0", "deepspeed-tuning-only", "~deepspeed.gradient_clipping"),
    (f"{ZERO}.stage=3", "deepspeed-tuning-only", f"~{ZERO}.stage"),
    (f"{ZERO}.offload_optimizer.ratio=0.5", "deepspeed-tuning-only", f"~{ZERO}.offload_optimizer.ratio"),
    (f"{ZERO}.reduce_bucket_size=auto", "deepspeed-value", f"~{ZERO}.reduce_bucket_size"),
    (f"{ZERO}.reduce_bucket_size=0", "deepspeed-value", f"~{ZERO}.reduce_bucket_size"),
]

WARNED = [
    (f"{RANKS}=4 parallel.pp=4 batch.global_size=2 batch.micro_size=1", "idle-stages"),
    ("precision=bf16 precision.loss_scale.initial=8", "no-effect"),
    ("precision.main_grad=true", "no-effect"),
    ("precision=bf16 precision.level=O1 precision.main_grad=true", "no-effect"),
    (f"{RANKS}=4 parallel.pp=2 sharding.overlap=true", "no-effect"),
    ("optimizer.momentum=0.9", "no-effect"),
    ("precision=fp16 precision.delay_scale=true", "nothing-to-delay"),
    ("sharding.overlap=true", "single-copy"),
    ("train.eval_every=5", "nothing-held-out"),
    ("cluster=torchrun", "remote-device"),
    ("cluster.gpu=h100_80gb cluster.device=cpu", "gpu-unused"),
    (f"cluster.gpu=h100_80gb precision=bf16 cluster.nodes=2 {RANKS}=2 parallel.tp=4", "tp-across-nodes"),
    ("cluster.gpu=h100_80gb precision=fp32", "gpu-in-fp32"),
    (
        f"cluster.gpu=h100_80gb precision.tf32=true {RANKS}=2 parallel.dp=2 sharding.overlap=false",
        "gpu-without-overlap",
    ),
    ("cluster.gpu=v100_32gb precision.tf32=true", "tf32-device"),
    ("precision.tf32=true", "tf32-device"),
    ("precision=bf16 precision.tf32=true", "no-effect"),
    ("+deepspeed.activation_checkpointing.cpu_checkpointing=true", "deepspeed-no-effect"),
    (f"sharding.stage=1 {ZERO}.max_live_parameters=1e9", "deepspeed-no-effect"),
]


@pytest.mark.parametrize(("asked", "rule", "fix"), REFUSED)
def test_a_mistake_gives_one_error_and_a_fix_that_works(asked, rule, fix):
    (error,) = check(asked).errors

    assert (error.rule, error.fix) == (rule, fix.split())
    assert check(asked, *error.fix).ok


@pytest.mark.parametrize(("asked", "rule"), WARNED)
def test_a_doubtful_setting_warns_and_passes(asked, rule):
    report = check(asked)

    assert report.ok
    assert rules(report.warnings) == [rule]


def test_the_defaults_give_no_finding():
    assert check().findings == []


def test_tuning_keys_reach_deepspeed_with_its_names_and_types():
    asked = (
        f"sharding.stage=3 {ZERO}.reduce_bucket_size=5e5 {ZERO}.max_live_parameters='1e9' deepspeed.steps_per_print=1"
    )
    config = check(asked).plan.deepspeed

    assert repr(config["zero_optimization"]["reduce_bucket_size"]) == "500000"
    assert config["zero_optimization"]["stage3_max_live_parameters"] == 10**9
    assert "max_live_parameters" not in config["zero_optimization"]
    assert "steps_per_print" not in config


@pytest.mark.parametrize(("asked", "written"), [("clipping.max_norm=0.5", 0.5), ("clipping=none", 0)])
def test_clipping_is_always_written(asked, written):
    assert check(asked).plan.deepspeed["gradient_clipping"] == written


def test_bf16_weights_in_fp16_warn(model_folder):
    folder = model_folder(weights=True, **SMALL_LLAMA, torch_dtype="bfloat16")
    asked = f"model=hf model.path={folder} data.tokenizer=bytes precision=fp16"

    assert found(check(asked), "model-dtype").fix == ["precision=bf16"]
    assert not check(asked, "model.pretrained=false").warnings


def test_a_family_with_no_formula_of_ours_is_counted_by_transformers(model_folder):
    report = check(f"model=hf model.pretrained=false model.path={model_folder(**SMALL_LLAMA | {'model_type': 'phi'})}")

    block = 2 * (64 * 64 + 64) + 2 * (64 * 32 + 32) + (64 * 96 + 96) + (96 * 64 + 64) + 2 * 64
    assert report.to_json()["plan"]["parameters"] == 2 * block + 2 * 300 * 64 + 300 + 2 * 64
    assert report.to_json()["plan"]["memory"]["weights_bytes"] == 4 * report.to_json()["plan"]["parameters"]


@pytest.mark.parametrize(
    ("family", "degree", "advised"),
    [("opt", "pp", "parallel.pp=1 sharding.stage=3"), ("opt", "tp", "parallel.tp=1 sharding.stage=3")],
)
def test_a_model_that_cannot_be_split_is_refused_and_the_advice_passes(model_folder, family, degree, advised):
    folder = model_folder(**SMALL_LLAMA | {"model_type": family})
    asked = f"model=hf model.pretrained=false model.path={folder} data.tokenizer=bytes {RANKS}=2 parallel.{degree}=2"

    (error,) = check(asked).errors

    assert (error.rule, error.fix) == (f"{degree}-model", [f"parallel.{degree}=1"])
    assert check(asked, *error.fix).ok
    assert check(f"{asked} {advised}").ok


@pytest.mark.parametrize(
    ("asked", "rule", "words"),
    [
        ("model=hf", "model-path", "needs model.path"),
        ("task.kind=classification", "task-fits-model", "data of your own"),
        ("model=hf model.path={folder} data.tokenizer=bytes", "model-path", "no weights"),
        ("data.tokenizer={folder}", "tokenizer-path", "holds no tokenizer"),
        ("train.init_from={folder}", "init-from", "checkpoint"),
        ("data=text data.path={folder}/config.json data.weights=[1,2]", "data-weights", "2 weight(s) for 1 path(s)"),
    ],
)
def test_a_path_that_holds_the_wrong_thing_is_refused(model_folder, asked, rule, words):
    finding = found(check(asked.format(folder=model_folder(**SMALL_LLAMA))), rule)

    assert (finding.severity, words in finding.message) == ("error", True)


@pytest.mark.parametrize(("sequences", "severities"), [(0, ["error"]), (3, ["warning"]), (4, [])])
def test_data_must_fill_a_sequence_and_should_fill_a_batch(tmp_path, sequences, severities):
    (path := tmp_path / "few.txt").write_text("x" * (32 * sequences + 9))

    report = check(f"data=text data.path={path} data.seq_len=32 batch.global_size=4 data.keep_tail=false")

    judged = [(finding.rule, finding.severity) for finding in report.findings if finding not in report.unchecked]
    assert judged == [("enough-data", severity) for severity in severities]


def test_another_deepspeed_is_refused_here_and_only_noted_for_another_machine(machine):
    machine(deepspeed="0.1.0")

    assert rules(check().errors) == ["deepspeed-version"]
    assert found(check(H100S), "deepspeed-version").severity == "warning"


def test_a_clear_overrun_is_refused_and_the_fix_keeps_the_batch():
    report = check(f"{LLAMA} {H100S} parallel.dp=8 sharding.stage=0 precision.main_grad=true")
    fixed = check("", *report.repaired)

    assert rules(report.errors) == ["device-memory"]
    assert fixed.ok and "device-memory" not in rules(fixed.findings)
    assert fixed.plan.learning == report.draft.learning


@pytest.mark.parametrize(("room", "severities"), [(0.99, ["error"]), (1.05, ["warning"]), (1.15, [])])
def test_the_severity_follows_the_room_left(room, severities):
    asked = f"{LLAMA} {H100S} {PLAIN} batch.micro_size=1"
    need = check(asked).to_json()["plan"]["memory"]["total_bytes"]
    report = check(f"{asked} check.device_memory_gib={room * need / 2**30}")

    assert [finding.severity for finding in report.findings if finding.rule == "device-memory"] == severities


def test_an_estimate_can_be_waived_and_is_still_shown():
    report = check(f"{LLAMA} {H100S} parallel.dp=8 sharding.stage=0 check.waive=[device-memory]")

    assert report.ok
    assert found(report, "device-memory").message.startswith("Waived")


@pytest.mark.parametrize(("gib", "severity", "words"), [(64, "error", "more than"), (200, "warning", "Saving")])
def test_offload_is_held_against_host_memory_with_a_save(gib, severity, words):
    offloaded = f"{LLAMA} {H100S} sharding.stage=3 sharding.offload_optimizer=true sharding.offload_param=true"
    finding = found(check(f"{offloaded} check.host_memory_gib={gib}"), "host-memory")

    assert finding.severity == severity
    assert words in finding.message
    assert "Not checked" in found(check(offloaded), "host-memory").message


def test_on_the_cpu_all_ranks_share_the_host(machine):
    machine(memory_bytes=1 << 30)
    wide = "model.hidden=768 batch.micro_size=1 sharding.stage=0"

    assert check(wide).ok
    assert rules(check(f"{wide} parallel.dp=4").errors) == ["host-memory"]


@pytest.mark.parametrize(
    ("checkpoints", "fix"), [(2.5, ["checkpoint.keep=1"]), (1.5, ["checkpoint.every=0"]), (0.5, [])]
)
def test_checkpoints_must_fit_the_disk(monkeypatch, checkpoints, fix):
    free = int(checkpoints * 12 * check().plan.shape.parameters)
    monkeypatch.setattr(facts, "gather_run", lambda *_: RunFacts(free_bytes=free))

    (error,) = check("checkpoint.every=10 checkpoint.keep=2").errors

    assert (error.rule, error.fix) == ("disk-space", fix)


def test_a_launch_is_checked_for_the_gpus_that_are_here(machine):
    machine(gpus=(V100, V100))
    asked = ["precision=bf16", "cluster.gpu=h100_80gb"]

    assert Checker().check(asked).ok
    assert rules(Checker(launching=True).check(asked).findings)[:2] == ["gpu-unused", "bf16-device"]
    assert found(check(f"{RANKS}=4"), "visible-devices").fix == [f"{RANKS}=2"]


def test_a_gpu_of_unknown_size_is_listed_as_not_checked(machine):
    machine(gpus=(replace(V100, memory_bytes=0),))

    assert found(check(), "device-memory").message.startswith("Not checked")


@pytest.mark.parametrize(
    ("visible", "sizes"), [(None, [1, 2, 3]), ("2,0", [3, 1]), ("GPU-b", [2]), ("1,7,0", [2]), ("", []), ("-1", [])]
)
def test_visible_devices_are_read_as_cuda_reads_them(visible, sizes):
    listing = "0, GPU-a1, A100, 1, 8.0\n1, GPU-b2, A100, 2, 8.0\n2, GPU-c3, A100, 3, 8.0\n"

    assert [gpu.memory_bytes >> 20 for gpu in select_visible(listing, visible)] == sizes


def test_a_containers_limit_counts(tmp_path):
    (tmp_path / "none").write_text("max\n")
    (tmp_path / "small").write_text("1048576\n")

    assert host_memory_bytes([tmp_path / "none", tmp_path / "absent", tmp_path / "small"]) == 1 << 20


@pytest.mark.parametrize("package", ["transformers", "peft"])
def test_a_missing_extra_is_refused_with_a_command_that_needs_no_checkout(machine, model_folder, package):
    machine(**{package: None})

    (error,) = check(f"model=hf model.pretrained=false model.path={model_folder(**SMALL_LLAMA)} lora.rank=2").errors

    assert error.message.startswith(f"{package} is not installed. Run: pip install 'peft>=")
    assert "'transformers" in error.message


@pytest.mark.parametrize(("version", "refused"), [("0.18.7", ["tracker-installed"]), ("0.19.0", []), ("1.0.0", [])])
def test_a_wandb_that_would_reject_our_settings_is_refused(machine, version, refused):
    machine(wandb=version)

    assert rules(check("tracker=wandb").errors) == refused

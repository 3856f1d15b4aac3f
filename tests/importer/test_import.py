import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.resolver.asking import check
from trainyard.config.settings import flatten, nest
from trainyard.errors import Refused
from trainyard.importer.deepspeed import import_deepspeed
from trainyard.resolver.deepspeed.known import known_keys

pytestmark = pytest.mark.usefixtures("machine")

FULL = {
    "train_batch_size": 16,
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0.5,
    "bf16": {"enabled": True},
    "data_types": {"grad_accum_dtype": "fp32"},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.0002, "betas": [0.8, 0.95], "eps": 1e-6, "weight_decay": 0.1}},
    "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 10, "total_num_steps": 200}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 500000, "offload_optimizer": {"device": "cpu"}},
}
TEXT = json.dumps(FULL, indent=2)


@pytest.fixture
def imported(cli, tmp_path):
    """The Plan of the printed config, and the remarks."""

    def run(content, line=""):
        content = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / "ds.json").write_bytes(content if isinstance(content, bytes) else content.encode())
        code, config, remarks = cli("import", tmp_path / "ds.json")
        assert code == 0, remarks
        (tmp_path / "mine.yaml").write_text(config)
        report = check(line, config_dir=tmp_path, config_name="mine")
        assert [finding for finding in report.findings if finding.rule.endswith("no-effect")] == report.errors == []
        return report.plan, remarks

    return run


def test_the_plan_means_what_the_file_meant(imported):
    plan, _ = imported(FULL, "cluster.procs_per_node=2")
    config = plan.config

    assert (plan.batch.global_size, plan.batch.micro_size, plan.batch.accumulation) == (16, 2, 4)
    assert (config.precision.weights, config.precision.gradients, config.clipping.max_norm) == ("bf16", "fp32", 0.5)
    assert (config.optimizer.lr, config.optimizer.betas, config.optimizer.eps) == (0.0002, (0.8, 0.95), 1e-6)
    assert (config.schedule.kind, config.schedule.final_fraction, plan.warmup_steps, plan.steps) == (
        "cosine",
        1e-4,
        10,
        200,
    )
    assert (config.sharding.stage, config.sharding.offload_optimizer) == (2, True)
    assert plan.deepspeed["zero_optimization"]["reduce_bucket_size"] == 500000


SPELLINGS = {
    "BOM": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "CRLF and tabs": TEXT.replace("\n", "\r\n").replace("  ", "\t"),
    "comments": TEXT.replace("16,", '16, // all\n /* more */ "_comment": "https://a/#b", # so'),
    "trailing comma": TEXT.replace('"cpu"', '"cpu",'),
    "exponent": TEXT.replace("500000", "5e5"),
    "quoted numbers": TEXT.replace("500000", '"5e5"').replace(": 16", ': "16"'),
    "python": TEXT.replace("true", "True,"),
    "old names": TEXT.replace("bf16", "bfloat16").replace("train_micro_batch_size_per_gpu", "train_step_batch_size"),
    "old offload": json.dumps(FULL).replace('"offload_optimizer": {"device": "cpu"}', '"cpu_offload": true'),
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_other_spellings_give_the_same_plan(imported, content):
    assert imported(content)[0] == imported(FULL)[0]


def scheduled(kind, **params):
    optimizer = {"type": "Adam", "params": {"lr": 1e-5}}
    return {"optimizer": optimizer, "scheduler": {"type": kind, "params": {"warmup_num_steps": 5, **params}}}


MEANINGS = [
    ({"train_batch_size": 8}, {"sharding.stage": 0, "clipping.max_norm": 1}, "Older releases did not clip"),
    ({"gradient_clipping": 0}, {"clipping.kind": "none"}, "clipping=none"),
    ({"train_micro_batch_size_per_gpu": 3}, {"batch.accumulation": 1}, "assumed   gradient_accumulation_steps"),
    ({"bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto", "hysteresis": 2}}, {}, "auto      bf16.enabled"),
    ({"fp16": {"enabled": True, "initial_scale_power": 10}}, {"precision.loss_scale.initial": 1024}, "hysteresis=2"),
    ({"fp16": {"enabled": True, "loss_scale": 8, "hysteresis": 3}}, {"precision.loss_scale.dynamic": False}, "static"),
    ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, {"precision.level": "O1"}, "precision=bf16"),
    ({"zero_optimization": {"stage": 3}}, {"sharding.overlap": True}, "assumed   zero_optimization.overlap_comm"),
    ({"zero_optimization": True}, {"sharding.stage": 1}, "sharding.stage=1"),
    ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, {}, "ignores it at this stage"),
    (
        {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}},
        {"sharding.offload_param": True},
        "NVMe",
    ),
    ({"zero_optimization": {"stage": 3, "sub_group_size": 1e14}}, {}, "passed    zero_optimization.sub_group_size"),
    ({"zero_optimization": {"comm_overlap": True}}, {}, "Did you mean zero_optimization.overlap_comm?"),
    ({"tensor_parallel": {"autotp_size": 2}}, {"parallel.tp": 2}, "parallel.tp=2"),
    (
        {"optimizer": {"type": "Muon", "params": {"lr": 0.02, "momentum": 0.9, "eps": 1e-6}}},
        {"optimizer.kind": "muon", "optimizer.momentum": 0.9, "optimizer.weight_decay": 0, "optimizer.eps": 1e-6},
        "tune the rate again",
    ),
    ({"optimizer": {"type": "Lamb"}}, {"optimizer.lr": 0.001, "schedule.kind": "constant"}, "there is no Lamb"),
    ({"optimizer": {"type": "SGD", "params": {"momentum": 0.9}}}, {"optimizer.momentum": 0.9}, "optimizer=sgd"),
    ({"optimizer": {"type": "Adam", "params": {"weight_decay": 0.1, "adam_w_mode": False}}}, {}, "not an L2 penalty"),
    (scheduled("WarmupLR", warmup_max_lr=3e-4), {"optimizer.lr": 3e-4}, "the two rates differ"),
    (scheduled("WarmupLR"), {"optimizer.lr": 1e-5, "schedule.kind": "constant"}, "logarithmic"),
    (scheduled("WarmupDecayLR"), {"optimizer.lr": 1e-3, "schedule.final_fraction": 0}, "the two rates differ"),
    (scheduled("WarmupLR", warmup_min_lr="auto"), {}, "warmup_min_lr: the warm-up starts from 0 anyway"),
    (scheduled("OneCycle"), {"schedule.kind": "constant"}, "there is no OneCycle"),
    ({"activation_checkpointing": {"cpu_checkpointing": True}}, {"train.recompute": False}, "train.recompute=true"),
]


@pytest.mark.parametrize(("content", "values", "remark"), MEANINGS)
def test_meanings_and_their_remarks(imported, content, values, remark):
    plan, remarks = imported(content)

    assert {name: plan.config[name] for name in values} == values
    assert remark in remarks


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{\n"steps_per_print": 1,\n"steps_per_print": 2\n}', "ds.json:3: steps_per_print is set twice"),
        ('{\n"fp16": {"enabled": true}\n', "not valid JSON"),
        ('{"fp16": {"enabled": true}, "bf16": {"enabled": true}}', "both enabled"),
        ('{"model_type": "llama"}', "a DeepSpeed config is a JSON object"),
        ("[1]", "a DeepSpeed config is a JSON object"),
        ("", "a DeepSpeed config is a JSON object"),
        ('{"a":' * 5000, "nested"),
    ],
    ids=lambda text: text[:20],
)
def test_an_unusable_file_is_refused(cli, tmp_path, content, cause):
    (tmp_path / "ds.json").write_text(content)

    code, config, message = cli("import", tmp_path / "ds.json")

    assert (code, config) == (2, "")
    assert cause in message


PARAMETERS = [f"optimizer.params.{name}" for name in ("lr", "betas", "weight_decay", "adam_w_mode", "max_grad_norm")]
PARAMETERS += [f"scheduler.params.{name}" for name in ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps")]
SWITCHES = ["fp16.enabled", "bf16.enabled", "zero_optimization.stage", "optimizer.type", "scheduler.type"]
entries = st.dictionaries(
    st.sampled_from([*known_keys(), "zero_optimization", "misspelt"]) | st.sampled_from(PARAMETERS + SWITCHES * 3),
    st.sampled_from(
        [True, False, None, 0, 2, 3, -1, 0.5, 1e30, "auto", "1e9", "cpu", "Adam", "WarmupDecayLR", [0.9, 0.9]]
    ),
    max_size=10,
)


@settings(max_examples=300, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(entries)
def test_every_key_of_any_file_is_accounted_for(tmp_path, values):
    content = nest({"steps_per_print": 1} | values)
    (tmp_path / "ds.json").write_text(json.dumps(content))
    try:
        translation = import_deepspeed(tmp_path / "ds.json")
    except Refused as error:
        assert "both enabled" in str(error) or "the same key" in str(error)
    else:
        assert {remark.key for remark in translation.remarks} >= dict(flatten(content)).keys()

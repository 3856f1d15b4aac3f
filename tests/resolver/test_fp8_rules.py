from dataclasses import replace

import pytest

from tests.resolver.asking import H100S, LLAMA, SMALL_LLAMA, check, found, rules
from trainyard.host.machine import Device
from trainyard.host.torch_build import TorchBuild
from trainyard.resolver.findings import NOTE, WARNING
from trainyard.resolver.rules import fp8

pytestmark = pytest.mark.usefixtures("machine")
FP8 = "precision=bf16 precision.fp8=tensorwise"


@pytest.mark.parametrize(
    ("asked", "rule", "fix"),
    [
        ("precision=fp32 precision.fp8=rowwise", "fp8-needs-bf16", "precision=bf16"),
        ("precision.dtype=fp16 precision.fp8=rowwise", "fp8-needs-bf16", "precision.dtype=bf16"),
        (f"{FP8} cluster.gpu=a100_80gb", "fp8-device", "precision.fp8=none"),
        ("precision=fp16 precision.fp8=rowwise cluster.gpu=t4_16gb", "fp8-device", "precision.fp8=none"),
        (f"{FP8} precision.level=O1 precision.fp32_ops=[linear]", "fp8-op-lists", "precision.fp32_ops=[]"),
        (f"{FP8} model.hidden=112 model.heads=4 model.kv_heads=4 parallel.tp=2", "fp8-split-widths", "parallel.tp=1"),
        (f"{FP8} model.ffn=96 parallel.tp=4", "fp8-split-widths", "parallel.tp=2"),
        (f"{FP8} model.hidden=72 model.heads=4 model.kv_heads=2", "fp8-layers", "model.hidden=96 model.ffn=224"),
    ],
)
def test_a_refusal_comes_alone_and_with_a_fix_that_passes(asked, rule, fix):
    (finding,) = check(asked).errors

    assert (finding.rule, finding.fix) == (rule, fix.split())
    assert check(asked, *finding.fix).ok


def test_a_missing_torchao_is_refused_with_the_install_command(monkeypatch):
    monkeypatch.setattr(fp8, "installed", lambda _: None)

    assert "pip install 'torchao>=" in found(check(FP8), "fp8-extra").message
    assert not check(FP8).ok
    assert check("precision=bf16").ok


def test_the_notes_of_a_run_that_passes():
    def said(line):
        report = check(line)
        assert report.ok
        return [rule for rule in rules(report.findings) if rule.startswith("fp8")]

    large = f"{LLAMA} {H100S} sharding.stage=3 precision.fp8=rowwise"

    assert said("precision=bf16") == []
    assert said(f"{large} train.compile=true parallel.tp=8") == ["fp8-scales"]
    assert said(f"{large} train.compile=false") == ["fp8-scales", "fp8-without-compile"]
    assert said(FP8) == ["fp8-device", "fp8-scales"]
    assert said(f"{FP8} data.seq_len=25 batch.micro_size=2") == ["fp8-device", "fp8-tokens", "fp8-scales"]


def test_what_stays_in_bf16_is_said():
    unfit, experts = (found(check(f"{FP8} {more}"), "fp8-layers") for more in ("model.ffn=250", "model=tiny_moe"))

    assert (unfit.severity, unfit.fix) == (WARNING, ["model.ffn=256"])
    assert "leaves out 66%" in unfit.message
    assert experts.severity == NOTE
    assert "leaves out 80%" in experts.message and "Stacked experts" in experts.message


def test_rowwise_gets_a_warning_on_the_newest_workstation_cards(machine):
    card = Device("NVIDIA GeForce RTX 5090", 32 << 30, 12.0)
    for gpu, warned in ((card, True), (replace(card, capability=8.9), False)):
        machine(gpus=(gpu,), torch=TorchBuild("2.13.0+cu130", "13.0"))

        assert ("fp8-device" in rules(check("precision=bf16 precision.fp8=rowwise").findings)) == warned
        assert "fp8-device" not in rules(check(FP8).findings)


@pytest.mark.slow
def test_a_hugging_face_model_is_judged_by_its_own_layers(model_folder):
    def report(**changes):
        return check(f"{FP8} model=hf model.pretrained=false model.path={model_folder(**SMALL_LLAMA | changes)}")

    assert "fp8-layers" not in rules(report().findings)
    assert "mlp.gate_proj with 64 and 100" in found(report(intermediate_size=100), "fp8-layers").message
    assert "Stacked experts" in found(report(model_type="mixtral", num_local_experts=4), "fp8-layers").message
    assert [(error.rule, error.fix) for error in report(hidden_size=40).errors] == [
        ("fp8-layers", ["precision.fp8=none"])
    ]

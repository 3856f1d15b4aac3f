"""The shortest commands, with all else left to be chosen. `make gpu-check` runs these first."""

import json

import pytest

from tests.support.commands import losses, succeeded, trainyard
from tests.support.device import DEVICE, PACKED, fused_attention, needs_devices, without_versions
from tests.support.device_runs import assert_verified
from tests.support.hf_models import save_model
from tests.support.plans import plan_for

pytestmark = needs_devices(1)
MACHINE = [f"cluster.device={DEVICE}", "cluster.procs_per_node=1"]


def test_the_command_trains_with_the_devices_kernels_and_no_warning(tmp_path):
    succeeded(trainyard("train", *MACHINE, "train.steps=20", f"run.dir={tmp_path / 'run'}"))

    environment = json.loads((tmp_path / "run" / "environment.json").read_text())
    assert environment["kernel"] == DEVICE
    assert without_versions(environment["attention"].split(" and ")) == {fused_attention(is_half=True)}
    assert "warning" not in (tmp_path / "run" / "logs/events.jsonl").read_text()
    assert losses(tmp_path / "run")[-1] < 0.9 * losses(tmp_path / "run")[0]


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("qwen3", "lora.rank=16"),
        ("qwen3", "model.quantize=nf4"),
        ("qwen3_moe", "model.quantize=nf4"),
        ("qwen3_5_text", ""),
    ],
)
def test_verify_says_yes(family, key, tmp_path):
    sizes = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 128, "initializer_range": 0.02}

    assert_verified(
        plan_for(*MACHINE, *PACKED, "model=hf", f"model.path={save_model(tmp_path, family, **sizes)}", *key.split())
    )

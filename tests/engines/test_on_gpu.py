"""Training on one device against one plain process on the CPU. `make gpu-check` runs these."""

import pytest
import torch

from tests.support.device import DEVICE, fused_attention, needs_devices, or_fp16, without_versions
from tests.support.device_runs import assert_verified, device_plan
from tests.support.hf_models import save_model
from trainyard.host.gpus import FP8_CAPABILITY

pytestmark = needs_devices(1)


def assert_verified_with_the_fused_kernel(precision, *asked):
    kernels = assert_verified(device_plan(1, f"precision={or_fp16(precision)}", *asked))

    assert without_versions(kernels) == {fused_attention(is_half=precision != "fp32")}


@pytest.mark.parametrize(
    ("precision", "stage", "more"),
    [
        ("bf16", 3, ""),
        ("fp32", 0, ""),
        ("bf16", 1, "precision.main_grad=true train.recompute=selective"),
        ("fp16", 2, "precision.delay_scale=true"),
        ("fp32", 3, "train.recompute=true"),
        ("fp32", 2, "precision.tf32=true"),
        ("fp16", 1, "precision.level=O1"),
        ("bf16", 0, "model=tiny_moe"),
        ("fp32", 1, "model=tiny_moe"),
        ("bf16", 2, "sharding.offload_optimizer=true"),
        ("fp16", 3, "sharding.offload_optimizer=true sharding.offload_param=true"),
        ("fp32", 1, "model=tiny_moe optimizer=muon optimizer.groups=[{pattern:embed,lr:1e-4}]"),
        ("bf16", 3, "optimizer.state_dtype=int8"),
        ("fp32", 2, "optimizer.state_dtype=bf16"),
    ],
)
def test_verify_says_yes(precision, stage, more):
    assert_verified_with_the_fused_kernel(precision, *more.split(), "model.layers=2", f"sharding.stage={stage}")


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_fp8(recipe):
    pytest.importorskip("torchao.float8")
    if DEVICE == "cuda" and float("{}.{}".format(*torch.cuda.get_device_capability())) < FP8_CAPABILITY:
        pytest.skip("this GPU does not multiply in fp8")

    assert_verified_with_the_fused_kernel("bf16", f"precision.fp8={recipe}", "model.layers=2", "sharding.stage=3")


@pytest.mark.parametrize(("family", "precision", "stage"), [("llama", "bf16", 3), ("qwen3_moe", "fp32", 1)])
def test_a_hugging_face_model(family, precision, stage, tmp_path):
    model = ["model=hf", f"model.path={save_model(tmp_path, family)}"]

    assert_verified_with_the_fused_kernel(precision, *model, f"sharding.stage={stage}")


def test_compiled_blocks():
    compiled = ["train.compile=true", "train.recompute=selective"]

    assert_verified_with_the_fused_kernel("bf16", *compiled, "model.layers=2", "sharding.stage=3")

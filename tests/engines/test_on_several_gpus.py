"""NCCL, and reductions on a stream of their own. `make gpu-check` runs these where there are two GPUs."""

import pytest

from tests.support.device import needs_devices, on_device, or_fp16
from tests.support.device_runs import assert_verified, device_plan
from tests.support.hf_models import save_model
from trainyard_plugins.training.trainer import Trainer

pytestmark = needs_devices(2)


@pytest.mark.parametrize(
    ("precision", "more"),
    [
        ("bf16", "sharding.stage=3 sharding.overlap=true"),
        ("fp16", "sharding.stage=2 sharding.overlap=true precision.delay_scale=true"),
        ("fp32", "sharding.stage=1"),
        ("fp32", "sharding.stage=0"),
        ("fp16", "sharding.stage=2 sharding.offload_optimizer=true precision.main_grad=true"),
        ("fp32", "sharding.stage=3 sharding.offload_optimizer=true sharding.offload_param=true"),
        *(("fp32", f"model=tiny_moe parallel.{degree}=2") for degree in ("tp", "pp", "ep")),
        ("bf16", "parallel.cp=2 sharding.stage=3 sharding.overlap=true"),
        ("fp32", "parallel.tp=2 parallel.sequence=true"),
        ("fp32", "sharding.stage=3 optimizer=muon optimizer.state_dtype=int8"),
        ("bf16", "sharding.stage=3 sharding.group_size=1 sharding.overlap=true"),
        ("fp32", "sharding.stage=3 sharding.group_size=1 sharding.offload_optimizer=true"),
    ],
)
def test_verify_says_yes(precision, more):
    assert_verified(device_plan(2, f"precision={or_fp16(precision)}", *more.split(), "model.layers=2"))


@pytest.mark.parametrize(
    "layout",
    ["parallel.ep=2 sharding.stage=3", "parallel.tp=2 parallel.sequence=true", "parallel.cp=2", "parallel.pp=2"],
)
def test_a_hugging_face_model(layout, tmp_path):
    model = ["model=hf", f"model.path={save_model(tmp_path, 'qwen3_moe', output_router_logits='pp' not in layout)}"]

    assert_verified(device_plan(2, "precision=fp32", *model, *layout.split()))


def gradient_norms(plan):
    trainer = Trainer(plan)
    norms = [trainer.step()["grad_norm"] for _ in range(plan.steps)]
    trainer.close()
    return norms


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_overlap_on_and_off_train_alike(stage):
    buckets = "deepspeed.zero_optimization.reduce_bucket_size=500000"  # so that several are in flight
    asked = [
        "precision=fp32",
        f"sharding.stage={stage}",
        "optimizer=sgd",
        "train.steps=20",
        "model.hidden=512",
        buckets,
    ]

    on, off = (on_device(gradient_norms, device_plan(2, *asked, f"sharding.overlap={x}")) for x in ("true", "false"))

    assert on == pytest.approx(off, rel=1e-4)

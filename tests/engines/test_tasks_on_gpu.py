"""Sampling, GRPO, distillation and images, with all else left to be chosen."""

import pytest

from tests.support.device import DEVICE, needs_devices
from tests.support.device_runs import assert_verified
from tests.support.hf_models import save_model
from tests.support.plans import plan_for
from tests.support.rollouts import REWARDS, write_prompts
from tests.support.vision import save_vision_model, write_chats

pytestmark = needs_devices(1)
MACHINE = [f"cluster.device={DEVICE}", "cluster.procs_per_node=1"]
SIZES = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 128, "initializer_range": 0.02}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3", f"task=grpo task.rewards=[{REWARDS}:varied] task.beta=0.1 rollout.updates=2 rollout.samples=4"),
        ("qwen3_5_text", "task=distill task.teacher={model} model.pretrained=false"),
    ],
    ids=["grpo", "distill"],
)
def test_verify_says_yes_to_learning_from_own_answers(family, keys, tmp_path):
    model = save_model(tmp_path / "model", family, **SIZES)
    asked = ["data=prompts", write_prompts(tmp_path / "p.jsonl"), "rollout.max_tokens=6", "batch.global_size=2"]

    assert_verified(plan_for(*MACHINE, *asked, "model=hf", f"model.path={model}", *keys.format(model=model).split()))


@pytest.mark.parametrize(
    ("family", "keys"), [("qwen3_vl", "lora.rank=4"), ("gemma3", "model.train_vision=[tower,projector]")]
)
def test_verify_says_yes_to_images(family, keys, tmp_path):
    """Gemma's images bring a mask, and so take another kernel."""
    model, data = save_vision_model(tmp_path / "model", family), write_chats(tmp_path)[1]

    assert_verified(plan_for(*MACHINE, *data, "model=hf", f"model.path={model}", "batch.global_size=2", keys))

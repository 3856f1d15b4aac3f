"""On a pretended GPU: how often the host waits for the device in a step, and that each tensor is where it belongs."""

import inspect
from pathlib import Path

import pytest
import torch
from transformers.masking_utils import eager_mask

from tests.support.hf_models import save_model
from tests.support.plans import SMALL, plan_for
from tests.support.pretend_gpu import pretend_gpu
from tests.support.ranks import on_ranks
from trainyard_plugins.training.trainer import Trainer

PACKED = ["data=chat", f"data.path={Path(__file__).parents[1] / 'support' / 'chat.jsonl'}", "data.seq_len=48"]
TWO = [*PACKED, "cluster.procs_per_node=2", "batch.micro_size=1"]
MASK_WAITS = "torch.tensor(0.0" in inspect.getsource(eager_mask)
WHY = "this transformers copies a number to the device for each eager mask; see docs/limits.md"


def waits_and_errors(plan, plant=None):
    with pretend_gpu() as gpu:
        trainer = Trainer(plan)
        for _ in range(1 + (plan.config.sharding.stage == 3)):  # stage 3 compares its first passes between the ranks
            trainer.step()
        trainer.snapshot(copy=True)
        if plant:
            trainer.blueprint.blocks[0].register_forward_pre_hook(plant)
        gpu.waits.clear()
        trainer.step()
        waits = dict(gpu.waits)
        trainer.engine.evaluate(trainer.next_batches()[0])
        trainer.close()
    return waits, dict(gpu.errors)


def assert_waits(most, *overrides, ranks=2):
    for waits, errors in on_ranks(ranks, waits_and_errors, plan_for(*overrides)):
        assert errors == {}
        assert sum(waits.values()) <= most, waits


@pytest.mark.parametrize(
    "layout",
    [
        "sharding.stage=0 sharding.overlap=true",
        "sharding.stage=1 sharding.overlap=true precision=fp16 precision.level=O1",
        "sharding.stage=2 sharding.overlap=true precision=bf16 train.recompute=selective",
        "sharding.stage=2 precision=bf16 precision.main_grad=true",
        "sharding.stage=3 sharding.overlap=true precision=bf16 train.recompute=true",
        "sharding.stage=3 sharding.offload_optimizer=true precision=bf16",
        "parallel.tp=2",
        "parallel.pp=2",
        "model=tiny_moe",
    ],
)
def test_the_host_waits_twice_a_step(layout):
    assert_waits(2, *SMALL, *TWO, "batch.global_size=6", *layout.split())


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama", "lora.rank=2"),
        ("gemma2", "parallel.tp=2"),
        ("gpt2", "sharding.stage=3"),
        pytest.param("bloom", "sharding.stage=3", marks=pytest.mark.xfail(MASK_WAITS, reason=WHY, strict=True)),
    ],
)
def test_so_it_does_for_a_hugging_face_model(tmp_path, family, more):
    model = ["model=hf", f"model.path={save_model(tmp_path, family)}", "data.tokenizer=bytes", "cluster.device=cpu"]

    assert_waits(2, *model, *TWO, "batch.global_size=6", more)


@pytest.mark.parametrize("offload", ["false", "true"])
def test_so_it_does_at_stage_3_on_one_rank(offload):
    layout = ["sharding.stage=3", f"sharding.offload_optimizer={offload}", f"sharding.offload_param={offload}"]

    assert_waits(2, *SMALL, *PACKED, "batch.global_size=2", "precision=bf16", *layout, ranks=1)


def gathers_wait_for_the_new_weights(plan):
    with pretend_gpu() as gpu:
        trainer = Trainer(plan)
        trainer.step()
        uploaded = max(index for index, (_, what, _) in enumerate(gpu.order) if what == "upload")
        trainer.step()
        trainer.close()
    later_events, waiting = [], []
    for stream, what, event in gpu.order[uploaded:]:
        if (stream, what) == ("compute", "record"):
            later_events.append(event)
        elif what == "wait" and event in later_events:
            waiting.append(stream)
        elif what == "message" and stream != "compute":  # the next step's first gather
            return stream in waiting
    return None


def test_overlapped_gathers_wait_for_the_weights_that_the_host_uploads():
    layout = ["sharding.stage=3", "sharding.overlap=true", "sharding.offload_optimizer=true", "precision=bf16"]
    plan = plan_for(*SMALL, *TWO, "batch.global_size=2", *layout)

    assert on_ranks(2, gathers_wait_for_the_new_weights, plan) == [True, True]


def test_expert_parallelism_adds_one_wait_for_each_layer_and_micro_batch():
    assert_waits(2 + 2 * 3, "model=tiny_moe", *SMALL, *TWO, "batch.global_size=6", "parallel.ep=2")


def look_and_mix(_block, inputs):
    inputs[0].sum().item()
    inputs[0] + torch.ones(inputs[0].shape)


def test_a_planted_wait_and_a_planted_host_tensor_are_found():
    waits, errors = on_ranks(2, waits_and_errors, plan_for(*SMALL, *TWO, "batch.global_size=6"), look_and_mix)[0]

    assert sum(waits.values()) == 2 + 3
    assert [message.partition(",")[0] for message in errors] == ["host and device tensors in add in look_and_mix"]

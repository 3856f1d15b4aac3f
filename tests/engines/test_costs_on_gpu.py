"""The memory that a step takes on the device, and how often the host waits. `make gpu-check` runs these."""

import gc
import json
import warnings

import pytest
import torch

from tests.resolver.tensor_meter import measure
from tests.support.device import DEVICE, ON_GPU, needs_devices, on_device, or_fp16
from tests.support.device_runs import device_plan
from tests.support.hf_models import save_model
from trainyard.launch.start import check_and_prepare
from trainyard.resolver.checker import Checker
from trainyard.resolver.estimates.memory import device_memory
from trainyard.resolver.estimates.workload import Workload
from trainyard_plugins.training.trainer import Trainer

pytestmark = needs_devices(1)

SIZES = {
    # Gigabytes, beside which cuBLAS's workspaces and the allocator's rounding are small.
    "cuda": "model.hidden=1024 model.layers=6 model.vocab=16000 data.seq_len=2048 batch.micro_size=4",
    "cpu": "data.seq_len=64 batch.micro_size=8",
}


def peak_bytes(plan):
    if not ON_GPU:
        return measure(plan)["peak"]
    gc.collect()
    earlier = torch.cuda.memory_allocated()  # left by other cases
    trainer = Trainer(plan)
    trainer.step()
    torch.cuda.reset_peak_memory_stats()
    trainer.step()
    peak = torch.cuda.max_memory_allocated()
    trainer.close()
    return peak - earlier


@pytest.mark.parametrize(
    ("precision", "more"),
    [
        ("bf16", "sharding.stage=1"),
        ("bf16", "sharding.stage=3 train.recompute=true"),
        ("bf16", "sharding.stage=2 train.recompute=selective"),
        ("fp32", "sharding.stage=0"),
    ],
)
def test_the_estimated_peak_is_within_10_percent(precision, more, tmp_path):
    texts = (json.dumps({"text": "coal for the coast " * (1 + n % 40)}) for n in range(400))
    (tmp_path / "texts.jsonl").write_text("\n".join(texts))
    asked = [f"cluster.device={DEVICE}", "cluster.procs_per_node=1", f"precision={or_fp16(precision)}"]
    asked += ["data=text", f"data.path={tmp_path / 'texts.jsonl'}", "batch.accumulation=2"]
    report = check_and_prepare(Checker(launching=True), [*asked, *SIZES[DEVICE].split(), *more.split()])
    assert report.plan, [finding.message for finding in report.errors]

    estimated, measured = device_memory(Workload.of(report.draft)).tensors, on_device(peak_bytes, report.plan)

    print(f"estimated {estimated / 2**20:.1f} MiB, measured {measured / 2**20:.1f} MiB: {estimated / measured:.3f}")
    assert estimated / measured == pytest.approx(1, rel=0.10)


def waits_of(work):
    """Returns the line of each wait that torch reports. It reports none for events."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{found.filename}:{found.lineno}" for found in caught if "called a synchronizing" in str(found.message)]


def waits_in_a_step(plan):
    assert waits_of(torch.ones(1, device=DEVICE).item), "torch does not report a wait"
    trainer = Trainer(plan)
    for _ in range(2):  # stage 3 records the order of the blocks first
        trainer.step()
    waits = waits_of(trainer.step)
    trainer.close()
    return waits


@pytest.mark.skipif(not ON_GPU, reason="the CPU has no device to wait for")
@pytest.mark.parametrize(("kind", "stage"), [*(("decoder", stage) for stage in range(4)), ("hf", 3)])
def test_the_host_waits_at_most_twice_in_a_step_of_four_micro_batches(kind, stage, tmp_path):
    asked = [f"precision={or_fp16('bf16')}", f"sharding.stage={stage}", "batch.micro_size=1"]
    if kind == "hf":
        asked += ["model=hf", f"model.path={save_model(tmp_path)}"]

    waits = on_device(waits_in_a_step, device_plan(1, *asked))

    print(f"The host waits at {waits}")
    assert len(waits) <= 2

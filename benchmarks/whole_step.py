"""The whole optimizer step after backward, ours against DeepSpeed's own with the best peer optimizer.

One rank, bf16, clipping active, and an overflow check on both sides.
"""

import argparse
import logging
import os
import sys
from contextlib import redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.bare_update import find_peers
from benchmarks.layout import PLAIN
from benchmarks.race import Contender, markdown_table, race
from trainyard import check

# Parameters, tensors, stage, offload.
CASES = [(size, 48, 2, False) for size in (10**6, 10**7, 10**8)] + [(10**6, 500, 2, False)]
CASES += [(10**7, 48, stage, False) for stage in (0, 1, 3)] + [(10**7, 48, 2, True), (10**7, 48, 3, True)]


class Dense(nn.Module):
    """Dense gradients at almost no cost, with a norm far above the limit."""

    def __init__(self, parameters: int, tensors: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.rand(1, parameters // tensors) - 0.5 for _ in range(tensors))

    def forward(self, _: Tensor) -> Tensor:
        return torch.stack([weight.square().sum() for weight in self.weights]).sum()


class OutputIsTheLoss:
    def count(self, batch: dict[str, Tensor]) -> int:
        return 1

    def inputs(self, batch: dict[str, Tensor]) -> Tensor:
        return batch["inputs"]

    def loss_sum(self, output: Tensor, batch: dict[str, Tensor]) -> Tensor:
        return output


def one_sample() -> list[tuple[int, int]]:
    return [(0, 0)]


def ours(device: str, parameters: int, tensors: int, stage: int, offload: bool) -> tuple[Contender, dict[str, Any]]:
    from trainyard_plugins.training.trainer import Trainer

    here = "benchmarks.whole_step"
    report = check(
        [
            *PLAIN,
            *(f"model._target_={here}.Dense", f"model.args={{parameters:{parameters},tensors:{tensors}}}"),
            *(f"task._target_={here}.OutputIsTheLoss", f"data._target_={here}.one_sample", "batch.global_size=1"),
            *(f"cluster.device={device}", "cluster.procs_per_node=1", "precision=bf16", "schedule=constant"),
            *(f"sharding.stage={stage}", f"sharding.offload_optimizer={offload}"),
            "deepspeed.zero_optimization.reduce_bucket_size=5000000",
        ]
    )
    assert report.plan, report.errors
    trainer = Trainer(report.plan)
    loss_sum = torch.zeros((), device=trainer.mesh.device)

    def backward() -> None:
        trainer.engine.backward(trainer.next_batches()[0], trainer.optimizer.loss_weight(1))

    def step() -> None:
        assert not trainer.optimizer.run(loss_sum, 1, stop=False).skipped

    return Contender(step, backward), report.plan.deepspeed


def deepspeeds(optimizer: Any, config: dict[str, Any], parameters: int, tensors: int) -> Contender:
    import deepspeed

    model, config = Dense(parameters, tensors), config | {"bf16": {"enabled": True, "check_grad_overflow": True}}
    engine = deepspeed.initialize(model=model, optimizer=optimizer(list(model.parameters())), config=config)[0]
    return Contender(engine.step, lambda: engine.backward(engine(None)))


def measure(device: str, parameters: int, tensors: int, stage: int, offload: bool) -> list[object]:
    contender, config = ours(device, parameters, tensors, stage, offload)
    peers = find_peers(torch.device("cpu" if offload else device))
    contenders = {name: deepspeeds(make, config, parameters, tensors) for name, make in peers.items()}
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    times = race({"ours": contender, **contenders}, rounds=min(61, 10**9 // parameters + 1), synchronize=synchronize)
    best = times.fastest(peers)
    layout = f"{stage}, offload" if offload else stage
    gains = [times.speedup("ours", over=name) for name in ("torch fused", best)]
    return [
        f"{parameters // 10**6}M",
        tensors,
        layout,
        times.milliseconds("ours"),
        times.milliseconds(best),
        best,
        *gains,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    os.environ.update(DS_ACCELERATOR=device, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    logging.disable(logging.WARNING)
    with redirect_stdout(sys.stderr):
        rows = [measure(device, *case) for case in CASES]
    header = [
        "parameters",
        "tensors",
        "stage",
        "ours, ms",
        "DeepSpeed, ms",
        "best peer",
        "gain over torch fused",
        "over best",
    ]
    print(f"Whole step on {device}, {torch.get_num_threads()} threads\n\n{markdown_table(header, rows)}\n")


if __name__ == "__main__":
    main()

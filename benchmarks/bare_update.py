"""AdamW without an engine around it: ours against its peers and against the speed of memory.

    python -m benchmarks.bare_update [--device cuda] [--cases 1e7 1e6/500]

The first table is `optimizer.step()` on fp32 parameters. The second is the kernel's two passes on bf16
gradients and weights, with clipping, against the same work in torch's own operators.
"""

import argparse
import contextlib
import ctypes
import functools
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks.race import Contender, Times, markdown_table, race
from trainyard_plugins.optimizers import FusedAdamW
from trainyard_plugins.optimizers.kernels import make_kernel
from trainyard_plugins.optimizers.kernels.cpu_build import load_library
from trainyard_plugins.optimizers.rules.adamw import ADAMW
from trainyard_plugins.optimizers.shards import Scaling, Shard

HYPER: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
UPDATE_BYTES = 28  # a parameter: four fp32 reads and three writes
TWO_PASS_BYTES = 30  # the bf16 gradient read twice, three fp32 arrays read and written, one bf16 write

# Adam's reads and writes with next to no arithmetic.
STREAM_SOURCE = """
extern "C" void stream(long long size, int threads, const float* grad, float* w, float* m, float* v) {
#pragma omp parallel for simd num_threads(threads)
  for (long long i = 0; i < size; i++) {
    const float g = grad[i];
    w[i] -= g, m[i] -= g, v[i] -= g;
  }
}
"""

OptimizerFactory = Callable[[list[Tensor]], torch.optim.Optimizer]
TORCH_FUSED = functools.partial(torch.optim.AdamW, fused=True, **HYPER)


@dataclass(frozen=True)
class Case:
    parameters: int
    tensors: int

    @classmethod
    def parse(cls, text: str) -> "Case":
        parameters, _, tensors = text.partition("/")
        return cls(int(float(parameters)), int(tensors or 1))

    def __str__(self) -> str:
        return f"{self.parameters / 1e6:g}M" + (f" in {self.tensors} tensors" if self.tensors > 1 else "")

    def draw(self, device: torch.device, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        size = self.parameters // self.tensors
        return [torch.empty(size, device=device, dtype=dtype).uniform_(-1, 1) for _ in range(self.tensors)]


Maker = Callable[[Case, torch.device], Contender]


def find_peers(device: torch.device) -> dict[str, OptimizerFactory]:
    peers: dict[str, OptimizerFactory] = {"torch fused": TORCH_FUSED}
    name = "FusedAdam" if device.type == "cuda" else "DeepSpeedCPUAdam"
    try:
        with contextlib.redirect_stdout(sys.stderr):
            from deepspeed.ops import adam

            factory = functools.partial(getattr(adam, name), **HYPER)
            factory([torch.zeros(1, device=device)])  # builds DeepSpeed's operator
    except Exception as error:
        print(f"{name} is left out, as it could not be loaded: {error}\n")
    else:
        peers[name] = factory
    return peers


def memory_limit(case: Case, device: torch.device, bytes_each: int) -> Contender:
    """On CPU a loop over Adam's four arrays; on CUDA a copy that moves `bytes_each` a parameter."""
    if device.type == "cuda":
        source = torch.ones(case.parameters * bytes_each // 2, dtype=torch.uint8, device=device)
        return Contender(functools.partial(torch.empty_like(source).copy_, source))
    stream = load_library("stream", STREAM_SOURCE).stream
    stream.argtypes = [ctypes.c_int64, ctypes.c_int, *[ctypes.c_void_p] * 4]
    arrays = [torch.ones(case.parameters * bytes_each // UPDATE_BYTES) for _ in range(4)]
    return Contender(lambda: stream(len(arrays[0]), torch.get_num_threads(), *map(Tensor.data_ptr, arrays)))


def bare_step(factory: OptimizerFactory, case: Case, device: torch.device) -> Contender:
    params = case.draw(device)
    for param, grad in zip(params, case.draw(device), strict=True):
        param.requires_grad_().grad = grad
    return Contender(factory(params).step)


def our_two_passes(case: Case, device: torch.device) -> Contender:
    shards = [
        Shard(master, (torch.zeros_like(master), torch.zeros_like(master)), master.bfloat16())
        for master in case.draw(device)
    ]
    grads = case.draw(device, torch.bfloat16)
    total = torch.zeros(1, dtype=torch.float64, device=device)
    kernel = make_kernel(ADAMW, shards)

    def run() -> None:
        kernel.sum_squares(grads, total)
        kernel.update(grads, total, Scaling(max_norm=1.0), HYPER, step=1)

    return Contender(run)


def peer_mixed_step(factory: OptimizerFactory, case: Case, device: torch.device) -> Contender:
    masters, grads = case.draw(device), case.draw(device, torch.bfloat16)
    halves, wide_grads = [master.bfloat16() for master in masters], [grad.float() for grad in grads]
    for master, grad in zip(masters, wide_grads, strict=True):
        master.grad = grad
    optimizer = factory(masters)

    def run() -> None:
        torch._foreach_copy_(wide_grads, grads)
        torch.nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_copy_(halves, masters)

    return Contender(run)


def run_race(contenders: dict[str, Contender], case: Case, device: torch.device) -> Times:
    rounds = max(21, min(201, 10**9 // case.parameters))
    if device.type == "cuda":
        return race(contenders, rounds=rounds, synchronize=torch.cuda.synchronize)
    return race(contenders, rounds=rounds)


def compare(
    cases: list[Case],
    device: torch.device,
    bytes_each: int,
    ours: Maker,
    peers: dict[str, Maker],
) -> str:
    limit = "copy" if device.type == "cuda" else "loop"
    makers: dict[str, Maker] = {limit: functools.partial(memory_limit, bytes_each=bytes_each), **peers, "ours": ours}
    rows = []
    for case in cases:
        times = run_race({name: make(case, device) for name, make in makers.items()}, case, device)
        gain = times.speedup("ours", over=times.fastest(peers))
        share = times.speedup("ours", over=limit)
        rate = case.parameters * bytes_each / times.milliseconds("ours") / 1e6
        rows.append([case, *map(times.milliseconds, makers), f"{gain:.2f}x", f"{share:.0%}", f"{rate:.0f}"])
    return markdown_table(["parameters", *makers, "over best peer", f"of the {limit}", "GB/s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument(
        "--cases",
        nargs="+",
        type=Case.parse,
        default=list(map(Case.parse, ["1e6", "1e7", "1e8", "1e6/500"])),
        metavar="PARAMETERS[/TENSORS]",
    )
    args = parser.parse_args()
    device = args.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device.")
    warnings.filterwarnings("error", ".*runs in torch ops")  # timing the fallback would mislead
    peers = find_peers(device)
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"

    print(f"Bare fp32 AdamW update, in milliseconds ({where})\n")
    ours = functools.partial(bare_step, functools.partial(FusedAdamW, **HYPER))
    steps: dict[str, Maker] = {name: functools.partial(bare_step, peer) for name, peer in peers.items()}
    print(compare(args.cases, device, UPDATE_BYTES, ours, steps), flush=True)

    print(f"\nNorm, clipping, AdamW and bf16 weights, in milliseconds ({where})\n")
    steps = {name: functools.partial(peer_mixed_step, peer) for name, peer in peers.items()}
    print(compare(args.cases, device, TWO_PASS_BYTES, our_two_passes, steps))


if __name__ == "__main__":
    main()

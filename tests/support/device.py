"""The device of the tests that `make gpu-check` runs, and ranks on it. GPU_CHECK_DEVICE=cpu rehearses them."""

import multiprocessing
import os
import socket
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support import ranks
from trainyard_plugins.base.mesh import join_process_group

DEVICE = os.environ.get("GPU_CHECK_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"
# Several chats to a row, and micro-batches that hold unequal numbers of counted tokens.
PACKED = ["data=chat", f"data.path={Path(__file__).with_name('chat.jsonl')}", "data.tokenizer=bytes", "data.seq_len=96"]


def needs_devices(count):
    lacks = ON_GPU and torch.cuda.device_count() < count
    return [pytest.mark.gpu, pytest.mark.skipif(lacks, reason=f"needs {count} CUDA device(s)")]


def _join_as_a_run_does(port):
    dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    join_process_group(DEVICE, timedelta(seconds=ranks.HANG_SECONDS))


class _DevicePool(ranks._Pool):
    """Its ranks are spawned, as the fork server has set DeepSpeed up for the CPU."""

    def __init__(self, world):
        context = multiprocessing.get_context("spawn")
        self.folder, self.calls = tempfile.TemporaryDirectory(), 0
        self.connections, self.processes = [], []
        environment = {"DS_ACCELERATOR": DEVICE, "GLOO_SOCKET_IFNAME": "lo"}
        for rank in range(world):
            ours, theirs = context.Pipe()
            arguments = (rank, world, self.folder.name, theirs, environment)
            self.processes.append(context.Process(target=ranks._serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.connections.append(ours)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on_device(function, plan, *arguments):
    """Returns rank 0's result of `function(plan, *arguments)`. The ranks are kept for the module's next case."""
    key = (DEVICE, plan.world_size)
    try:
        if key not in ranks._pools:
            ranks._pools[key] = _DevicePool(plan.world_size)
            ranks._pools[key].call(_join_as_a_run_does, (_free_port(),))
        return ranks._pools[key].call(function, (plan, *arguments))[0]
    except BaseException:
        ranks.close_pools()
        raise


def fused_attention(is_half):
    """Names the kernel that the device must run for plain causal attention."""
    if not ON_GPU:
        return "cpu-flash"
    return "flash" if is_half and has_ampere() else "efficient"


def without_versions(kernels):
    return {"flash" if name.startswith(("flash", "cudnn")) else name for name in kernels}


def has_ampere():
    return ON_GPU and torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)


def or_fp16(dtype):
    """GPUs before Ampere have no bf16."""
    return "fp16" if dtype == "bf16" and ON_GPU and not has_ampere() else dtype

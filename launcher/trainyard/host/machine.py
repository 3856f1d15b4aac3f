"""The machine that the check runs on."""

import os
import re
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainyard.host.torch_build import TorchBuild, gather_torch_build
from trainyard.versions import installed

CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_LIST_GPUS = """
import torch
for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
    print("gpu", gpu.total_memory, gpu.name)
"""


@dataclass(frozen=True)
class Device:
    name: str
    memory_bytes: int
    capability: float


@dataclass(frozen=True, kw_only=True)
class Machine:
    gpus: tuple[Device, ...]  # the visible ones that the installed torch can use
    memory_bytes: int
    deepspeed: str | None
    transformers: str | None
    peft: str | None
    working_dir: str
    torch: TorchBuild = TorchBuild()
    wandb: str | None = None
    open_files: int = resource.RLIM_INFINITY  # the most that a process may have
    cpu_has_bf16: bool = False


def _cpu_has_bf16() -> bool:
    try:
        with Path("/proc/cpuinfo").open("rb") as file:
            return b"avx512_bf16" in file.read(1 << 13)
    except OSError:
        return False


def gather_machine() -> Machine:
    torch = gather_torch_build()
    return Machine(
        gpus=_usable_gpus(torch),
        torch=torch,
        cpu_has_bf16=_cpu_has_bf16(),
        memory_bytes=host_memory_bytes(),
        deepspeed=installed("deepspeed"),
        transformers=installed("transformers"),
        peft=installed("peft"),
        wandb=installed("wandb"),
        working_dir=str(Path.cwd()),
        open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    )


def _usable_gpus(torch: TorchBuild) -> tuple[Device, ...]:
    if torch.hip:
        return amd_gpus()
    return () if torch.version.endswith("+cpu") else visible_gpus()


def amd_gpus() -> tuple[Device, ...]:
    """Asks a ROCm build of torch, in a process of its own. Compute capabilities are NVIDIA's, so these have none."""
    try:
        probe = [sys.executable, "-P", "-c", _LIST_GPUS]
        listing = subprocess.run(probe, capture_output=True, text=True, timeout=120, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(Device(name, int(size), 0.0) for size, name in re.findall(r"^gpu (\d+) (.*)$", listing, re.MULTILINE))


def host_memory_bytes(limits: Iterable[Path] = CONTAINER_LIMITS) -> int:
    """Returns the machine's memory, or a container's share of it."""
    sizes = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for limit in limits:
        with suppress(OSError, ValueError):  # no such controller, or "max"
            sizes.append(int(limit.read_text()))
    return min(sizes)


def visible_gpus() -> tuple[Device, ...]:
    if not shutil.which("nvidia-smi"):
        return ()
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ()
    return select_visible(listing, os.environ.get("CUDA_VISIBLE_DEVICES"))


def select_visible(listing: str, visible: str | None) -> tuple[Device, ...]:
    """Picks the visible GPUs as CUDA does: by indices or UUID prefixes, up to the first that names nothing."""
    lines = [line.split(", ") for line in listing.splitlines()]
    rows = [row for row in lines if len(row) == 5]
    words = [row[0] for row in rows] if visible is None else [word.strip() for word in visible.split(",")]
    chosen = []
    for word in words:
        if word.startswith("MIG-") and rows:  # a slice of a GPU, whose size the listing does not give
            chosen.append(Device(rows[0][2], 0, _number(rows[0][4])))
            continue
        found = next((row for row in rows if word == row[0] or (len(word) > 4 and row[1].startswith(word))), None)
        if found is None:
            break
        chosen.append(Device(found[2], int(_number(found[3])) << 20, _number(found[4])))
    return tuple(chosen)


def _number(text: str) -> float:
    return float(text) if text.replace(".", "", 1).isdigit() else 0.0  # "[N/A]" on unified memory

"""What a rank says when its device has no memory left."""

import resource
import shlex
import sys

from trainyard.config.overrides import format_changes
from trainyard.plan import Plan
from trainyard.runs.folder import RunFolder
from trainyard.units import format_bytes

# Of the host's allocator, and of libraries that ask the driver for memory themselves.
_WORDS = ("DefaultCPUAllocator", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _WORDS)


def describe_out_of_memory(error: BaseException, plan: Plan, folder: RunFolder, rank: int) -> str:
    estimate = "The check had no estimate."
    if plan.estimated_bytes:
        estimate = f"The check estimated {format_bytes(plan.estimated_bytes)} of tensors."
    asked = str(error).partition("ried to allocate ")[2].partition(". ")[0]
    refused = f", and then could not get {asked}" if asked else ""
    lines = [f"Rank {rank} ran out of memory. {_real_use(plan)}{refused}. {estimate}"]
    if plan.memory_fix:
        command = ["trainyard", "train", "--config-dir", str(folder.path), *format_changes(plan.memory_fix)]
        lines += ["This goes on with the same learning in less:", "", f"  {shlex.join(command)}"]
    else:
        lines.append("No setting is left that learns the same in less. Use more devices, or a shorter data.seq_len.")
    return "\n".join(lines)


def _real_use(plan: Plan) -> str:
    if plan.device != "cuda":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return f"Its process had reached {format_bytes(peak)}"
    import torch

    try:
        free, total = torch.cuda.mem_get_info()
    except RuntimeError:  # there was no room even for CUDA's context
        return "Its GPU is full"
    tensors, reserved = torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved()
    return (
        f"Its tensors had reached {format_bytes(tensors)} of the GPU's {format_bytes(total)}, with "
        f"{format_bytes(total - free - reserved)} taken by CUDA and other programs"
    )

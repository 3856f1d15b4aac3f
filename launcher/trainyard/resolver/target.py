"""The GPU that a run will train on."""

from dataclasses import replace

from trainyard.host.gpus import BF16_CAPABILITY, GPUS, Accelerator, gpus_called
from trainyard.host.machine import Device
from trainyard.resolver.draft import Draft
from trainyard.units import GIB

# The keys that describe a GPU, with the figure that each replaces.
FIGURES = {
    "check.gpu_tflops": "half_tflops",
    "check.gpu_fp32_tflops": "fp32_tflops",
    "check.gpu_memory_gb_per_second": "memory_gb_per_second",
    "check.gpu_link_gb_per_second": "link_gb_per_second",
    "check.gpu_capability": "capability",
    "cluster.network_gbit": "network_gbit",
}
# Those that a GPU outside the table must have.
NEEDED = ("check.device_memory_gib", "check.gpu_tflops", "check.gpu_memory_gb_per_second", "check.gpu_capability")
PCIE_GB_PER_SECOND, MODEST_NETWORK_GBIT, FP32_SHARE = 25, 25, 1 / 8


def local_gpu(draft: Draft) -> Device | None:
    """Returns the weakest GPU that the run gets here. In a dry-run, cluster.gpu stands in for it."""
    stands_in = draft.config.cluster.gpu and not draft.facts.launching
    if draft.device != "cuda" or not draft.runs_here or stands_in:
        return None
    return min(draft.facts.machine.gpus[: draft.procs_per_node], key=lambda gpu: gpu.memory_bytes, default=None)


def target_gpu(draft: Draft) -> Accelerator | None:
    """Returns what the run will train on, if that is a GPU and it is known."""
    if here := local_gpu(draft):
        alike = nearest_entry(here)
        return with_figures(
            replace(alike, name=here.name, memory_gib=here.memory_bytes / GIB, capability=here.capability), draft
        )
    config = draft.config
    if draft.device != "cuda" or not config.cluster.gpu:
        return None
    gpu = GPUS.get(config.cluster.gpu.lower())
    if gpu is None and all(config[name] for name in NEEDED):
        gib, tflops, bandwidth, capability = (config[name] for name in NEEDED)
        speeds = (tflops, FP32_SHARE * tflops, bandwidth, PCIE_GB_PER_SECOND, MODEST_NETWORK_GBIT)
        gpu = Accelerator(config.cluster.gpu, gib, capability, *speeds)
    return gpu and with_figures(gpu, draft)


def is_before_ampere(draft: Draft) -> bool:
    gpu = target_gpu(draft)
    return gpu is not None and 0 < gpu.capability < BF16_CAPABILITY


def nearest_entry(device: Device) -> Accelerator:
    """Returns the table's entry of that name or, failing that, of that generation and size."""
    return min(
        gpus_called(device.name) or GPUS.values(),
        key=lambda gpu: (abs(gpu.capability - device.capability), abs(gpu.memory_gib * GIB - device.memory_bytes)),
    )


def with_figures(gpu: Accelerator, draft: Draft) -> Accelerator:
    stated = {figure: draft.config[name] for name, figure in FIGURES.items() if draft.config[name]}
    return replace(gpu, **stated) if stated else gpu

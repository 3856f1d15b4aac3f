"""What the devices can do."""

from collections.abc import Iterator

from trainyard.errors import did_you_mean, nearest
from trainyard.host.gpus import BF16_CAPABILITY, BLACKWELL_CAPABILITY, GPUS, TURING_CAPABILITY
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import NOTE, WARNING, Problem
from trainyard.resolver.rules.layout import lower_degrees
from trainyard.resolver.rules.rule import rule
from trainyard.resolver.target import FIGURES, NEEDED, local_gpu, target_gpu


@rule("unknown-gpu", keys=("cluster.gpu",))
def unknown_gpu(draft: Draft) -> Iterator[Problem]:
    """Memory and number formats are checked against a table of GPUs. One outside it must be described."""
    draft.require(*NEEDED)
    asked, lacking = draft.config.cluster.gpu, [name for name in NEEDED if not draft.config[name]]
    if asked and asked.lower() not in GPUS and lacking:
        sizes = [name for name in GPUS if name.startswith(asked.lower() + "_")]
        meant = sizes[-1] if sizes else nearest(asked, GPUS)
        yield Problem(
            f"This GPU is not known.{did_you_mean(meant or '', GPUS)} Known: {', '.join(GPUS)}. "
            f"To describe another, set {', '.join(lacking)}.",
            [{"cluster.gpu": meant}] if meant else [],
        )


@rule("gpu-unused", keys=("cluster.gpu", "cluster.device", "check.device_memory_gib"), severity=WARNING)
def gpu_unused(draft: Draft) -> Iterator[Problem]:
    """cluster.gpu describes a machine that is not at hand. It does not choose a device."""
    figures = [name for name in FIGURES if name.startswith("check.")] + ["cluster.gpu_hour_price"]
    for name in ("cluster.gpu", "check.device_memory_gib", *figures):
        if draft.config[name] and draft.device == "cpu":
            yield Problem(f"{name} has no effect on the CPU.", [{f"~{name}": None}], keys=(name, "cluster.device"))
        elif draft.config[name] and name in figures and not (draft.config.cluster.gpu or target_gpu(draft)):
            yield Problem(f"{name} has no effect until cluster.gpu names a GPU.", [{f"~{name}": None}], keys=(name,))
    named, here = draft.config.cluster.gpu, local_gpu(draft)
    is_listed = named is not None and named.lower() in GPUS
    if named and here and is_listed and named.lower().partition("_")[0] not in here.name.lower().replace(" ", ""):
        yield Problem(f"The run gets this machine's {here.name}, and is checked for that.", [{"~cluster.gpu": None}])


@rule("bf16-device", keys=("precision.dtype", "cluster.gpu"))
def bf16_device(draft: Draft) -> Iterator[Problem]:
    """GPUs before Ampere, such as the V100 and T4, have no bf16 arithmetic."""
    gpu = target_gpu(draft)
    if draft.config.precision.dtype == "bf16" and gpu and 0 < gpu.capability < BF16_CAPABILITY:
        yield Problem(
            f"{gpu.name} has compute capability {gpu.capability}, and bf16 needs {BF16_CAPABILITY}.",
            [{"precision.dtype" if draft.was_set("precision.dtype") else "precision": "fp16"}],
        )


@rule("torch-build", keys=("cluster.gpu", "cluster.python"))
def torch_build(draft: Draft) -> Iterator[Problem]:
    """A build of torch holds code for some generations of GPU only. Those for CUDA 13 have none for the V100."""
    gpu, build = target_gpu(draft), draft.facts.machine.torch
    if gpu is None or not gpu.capability:
        return
    if gpu.capability < TURING_CAPABILITY:
        suitable = "CUDA 12.6"
        unfit = build.version.endswith(("+cu128", "+cu129")) or int((build.cuda or "0").partition(".")[0]) >= 13
    elif gpu.capability >= BLACKWELL_CAPABILITY:
        suitable, unfit = "CUDA 12.8 or newer", build.version.endswith("+cu126")
    else:
        return
    has_other_torch = draft.config.cluster.python and draft.config.has_effect("cluster.python")
    if has_other_torch or not build.cuda:
        yield Problem(f"Not checked: that torch has code for the {gpu.name}. Builds for {suitable} do.", severity=NOTE)
    elif unfit:
        yield Problem(
            f"torch {build.version} is built for CUDA {build.cuda}, and has no code for the {gpu.name} (compute "
            f"capability {gpu.capability}). Install a build for {suitable}. If the nodes have one, name their "
            "interpreter in cluster.python."
        )


@rule("rocm", keys=("cluster.device",), severity=WARNING)
def rocm(draft: Draft) -> Iterator[Problem]:
    """A ROCm build of torch calls AMD's GPUs cuda. Trainyard finds them, but has never run on one."""
    build = draft.facts.machine.torch
    if not (build.hip and draft.runs_here):
        return
    if draft.device == "cuda":
        yield Problem("Trainyard has never run on an AMD GPU. Try `trainyard verify` first.", severity=NOTE)
    elif draft.config.cluster.device == "auto":
        yield Problem(
            f"torch {build.version} is built for ROCm and finds no GPU, so the run would train on the CPU. "
            "Check the driver, your access to /dev/kfd, and HIP_VISIBLE_DEVICES.",
            [{"cluster.device": "cpu"}],
        )


@rule("model-dtype", keys=("precision.dtype", "model.path"), severity=WARNING)
def model_dtype(draft: Draft) -> Iterator[Problem]:
    """A model trained in bf16 may have activations past 65,504. In fp16 they overflow, and no loss scale helps."""
    if draft.saved_dtype == "bfloat16" and draft.config.precision.dtype == "fp16":
        name = "precision.dtype" if draft.was_set("precision.dtype") else "precision"
        yield Problem("These weights were saved in bf16, and may overflow in fp16.", [{name: "bf16"}, {name: "fp32"}])


@rule("tp-across-nodes", keys=("parallel.tp", "cluster.procs_per_node", "cluster.nodes"), severity=WARNING)
def tp_across_nodes(draft: Draft) -> Iterator[Problem]:
    """Tensor parallelism waits for four all-reduces in every block. Between nodes they take many times as long."""
    tp, per_node = draft.parallel.tp, draft.procs_per_node
    if per_node % tp:
        yield Problem(
            f"Groups of tp = {tp} ranks do not fit nodes of {per_node}, so every block would wait for the network.",
            lower_degrees("parallel.tp", tp, per_node),
        )

"""What the devices can do."""

from collections.abc import Iterator

from trainyard.errors import did_you_mean, nearest
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import WARNING, Problem
from trainyard.resolver.gpus import BF16_CAPABILITY, GPUS, local_gpu, target_gpu
from trainyard.resolver.rules.layout import lower_degrees
from trainyard.resolver.rules.rule import rule


@rule("unknown-gpu", keys=("cluster.gpu",))
def unknown_gpu(draft: Draft) -> Iterator[Problem]:
    """Memory and number formats are checked against a table of GPUs. A name outside it would check nothing."""
    asked = draft.config.cluster.gpu
    if asked and asked.lower() not in GPUS:
        sizes = [name for name in GPUS if name.startswith(asked.lower() + "_")]
        meant = sizes[-1] if sizes else nearest(asked, GPUS)
        yield Problem(
            f"This GPU is not known.{did_you_mean(meant or '', GPUS)} Known: {', '.join(GPUS)}. "
            "For another, name one of its generation and set check.device_memory_gib.",
            [{"cluster.gpu": meant}] if meant else [],
        )


@rule("gpu-unused", keys=("cluster.gpu", "cluster.device", "check.device_memory_gib"), severity=WARNING)
def gpu_unused(draft: Draft) -> Iterator[Problem]:
    """cluster.gpu describes a machine that is not at hand. It does not choose a device."""
    for name in ("cluster.gpu", "check.device_memory_gib"):
        if draft.config[name] and draft.device == "cpu":
            yield Problem(f"{name} has no effect on the CPU.", [{f"~{name}": None}], keys=(name, "cluster.device"))
    named, here = draft.config.cluster.gpu, local_gpu(draft)
    if named and here and named.lower().partition("_")[0] not in here.name.lower().replace(" ", ""):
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


@rule("model-dtype", keys=("precision.dtype", "model.path"), severity=WARNING)
def model_dtype(draft: Draft) -> Iterator[Problem]:
    """A model trained in bf16 may have activations past 65,504. In fp16 they overflow, and no loss scale helps."""
    found = draft.facts.model
    saved = found and draft.config.model.pretrained and (found.config.get("dtype") or found.config.get("torch_dtype"))
    if saved == "bfloat16" and draft.config.precision.dtype == "fp16":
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

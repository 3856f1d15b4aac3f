"""Speed that a GPU run leaves unused."""

from collections.abc import Iterator

from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import WARNING, Changes, Problem
from trainyard.resolver.rules.rule import rule
from trainyard.resolver.target import is_before_ampere, target_gpu


@rule("gpu-in-fp32", keys=("precision.dtype", "precision.tf32"), severity=WARNING)
def gpu_in_fp32(draft: Draft) -> Iterator[Problem]:
    """fp32 products leave a GPU's tensor cores idle, and flash attention needs half precision."""
    precision, gpu = draft.config.precision, target_gpu(draft)
    if draft.device != "cuda" or precision.dtype != "fp32" or precision.tf32 or draft.was_chosen("precision.dtype"):
        return
    name = "precision.dtype" if draft.was_set("precision.dtype") else "precision"
    fixes: list[Changes] = [{name: "fp16"}] if is_before_ampere(draft) else [{name: "bf16"}, {"precision.tf32": True}]
    factor = f"{gpu.half_tflops / gpu.fp32_tflops:.0f}" if gpu and gpu.capability else "several"
    yield Problem(f"This GPU multiplies matrices {factor} times as fast in half precision as in fp32.", fixes)


@rule("gpu-without-overlap", keys=("sharding.overlap", "parallel.dp"), severity=WARNING)
def gpu_without_overlap(draft: Draft) -> Iterator[Problem]:
    """Without overlap, a GPU stands idle while its gradients travel and, at stage 3, while weights are gathered."""
    degrees = draft.parallel
    is_turned_off = not (draft.config.sharding.overlap or draft.was_chosen("sharding.overlap"))
    if draft.device == "cuda" and degrees.reducing > 1 and degrees.pp == 1 and is_turned_off:
        message = f"The {degrees.reducing} copies of the model would stop computing whenever they exchange gradients."
        yield Problem(message, [{"sharding.overlap": True}])


@rule("tf32-device", keys=("precision.tf32", "cluster.device", "cluster.gpu"), severity=WARNING)
def tf32_device(draft: Draft) -> Iterator[Problem]:
    """Only GPUs from Ampere on compute in TF32."""
    is_asked = draft.config.precision.tf32 and draft.config.has_effect("precision.tf32")
    if is_asked and (draft.device == "cpu" or is_before_ampere(draft)):
        yield Problem("precision.tf32 has no effect here. It needs a GPU from Ampere on.", [{"precision.tf32": False}])

"""Products in eight bits."""

import math
from collections.abc import Iterator

from trainyard.host.gpus import FP8_CAPABILITY, RTX_BLACKWELL_CAPABILITY
from trainyard.plan.fp8 import ALIGNMENT, is_aligned, sort_layers
from trainyard.plan.shape import decoder_tensors
from trainyard.resolver.draft import Draft, Underivable
from trainyard.resolver.findings import ERROR, NOTE, WARNING, Changes, Problem
from trainyard.resolver.rules.layout import lower_degrees
from trainyard.resolver.rules.rule import rule
from trainyard.resolver.target import target_gpu
from trainyard.versions import install_command, installed

OFF: Changes = {"precision.fp8": "none"}
LARGE_PART = 0.25  # of the blocks' matrices


def _is_asked(draft: Draft) -> bool:
    return draft.config.precision.fp8 != "none"


def _applies(draft: Draft) -> bool:
    """False if another rule refuses fp8 whatever the model and the layout."""
    draft.require("precision.dtype")
    return _is_asked(draft) and draft.config.precision.dtype == "bf16" and not _is_before_fp8(draft)


def _is_before_fp8(draft: Draft) -> bool:
    gpu = target_gpu(draft)
    return gpu is not None and 0 < gpu.capability < FP8_CAPABILITY


@rule("fp8-extra", keys=("precision.fp8",))
def fp8_extra(draft: Draft) -> Iterator[Problem]:
    """The fp8 products are torchao's."""
    if _is_asked(draft) and not installed("torchao"):
        message = f"torchao is not installed. Run: {install_command('fp8')}"
        yield Problem(message, [OFF], severity=ERROR if draft.needs_packages_here else WARNING)


@rule("fp8-needs-bf16", keys=("precision.fp8", "precision.dtype"))
def fp8_needs_bf16(draft: Draft) -> Iterator[Problem]:
    """Only the operands of products are in fp8. Their results, and all that lies between them, are in bf16."""
    dtype = draft.config.precision.dtype
    if _is_asked(draft) and dtype != "bf16" and not _is_before_fp8(draft):
        name = "precision.dtype" if draft.was_set("precision.dtype") else "precision"
        yield Problem(f"fp8 works on top of bf16, and this run is in {dtype}.", [{name: "bf16"}, OFF])


@rule("fp8-op-lists", keys=("precision.fp8", "precision.fp32_ops"))
def fp8_op_lists(draft: Draft) -> Iterator[Problem]:
    """A converted layer has its own product, which the op lists do not reach."""
    ops = draft.config.precision.fp32_ops
    if _applies(draft) and "linear" in ops and draft.config.has_effect("precision.fp32_ops"):
        others = [op for op in ops if op != "linear"]
        yield Problem("linear cannot run both in fp8 and in fp32.", [{"precision.fp32_ops": others}, OFF])


@rule("fp8-device", keys=("precision.fp8", "cluster.gpu", "cluster.device"))
def fp8_device(draft: Draft) -> Iterator[Problem]:
    """GPUs multiply in fp8 from Ada and Hopper on. The CPU gives the same rounding, and no speed."""
    if not _is_asked(draft):
        return
    gpu = target_gpu(draft)
    if draft.device == "cpu":
        yield Problem("On the CPU, fp8 is slower than bf16. It serves to check a run.", severity=NOTE)
    elif gpu is None or not gpu.capability:
        yield Problem("Not checked: that the GPU multiplies in fp8. NVIDIA's do from Ada and Hopper on.", severity=NOTE)
    elif gpu.capability < FP8_CAPABILITY:
        yield Problem(f"{gpu.name} has compute capability {gpu.capability}, and fp8 needs {FP8_CAPABILITY}.", [OFF])
    elif gpu.capability >= RTX_BLACKWELL_CAPABILITY and draft.config.precision.fp8 == "rowwise":
        yield Problem(
            f"Some builds of torch have no rowwise product for compute capability {gpu.capability}, that of the "
            f"{gpu.name}. Try `trainyard verify` first.",
            [{"precision.fp8": "tensorwise"}],
            severity=WARNING,
        )


def _matrices(draft: Draft) -> tuple[dict[str, list[int]], int]:
    """Returns the widths of the blocks' linear layers, and the parameters of stacked experts."""
    model, survey = draft.config.model, draft.facts.survey
    if model.is_built_in:
        tensors = decoder_tensors(draft.shape)
        layers = {name: size for name, size in tensors.items() if ".layers." in name and len(size) == 2}
    elif model.is_hugging_face and survey and survey.trained and draft.facts.machine.peft:
        tensors, layers = survey.trained, survey.linear_layers
    else:
        raise Underivable
    stacked = sum(math.prod(size) for size in tensors.values() if len(size) == 3 and size[0] == draft.shape.experts)
    return {name.removesuffix(".weight"): size for name, size in layers.items()}, stacked


def _aligned_sizes(draft: Draft) -> list[Changes]:
    """Returns the nearest larger sizes that suit fp8 under this tp, if the sizes are the user's to choose."""
    if draft.facts.model or not draft.config.model.is_built_in:
        return []
    shape, step = draft.shape, ALIGNMENT * draft.config.parallel.tp
    head_step = math.lcm(2, step // math.gcd(step, shape.kv_heads))
    hidden = shape.heads * math.ceil(shape.head_dim / head_step) * head_step
    sizes = {"model.hidden": (shape.hidden, hidden), "model.ffn": (shape.ffn, math.ceil(shape.ffn / step) * step)}
    changes = {name: new for name, (old, new) in sizes.items() if new != old}
    return [changes] if changes else []


@rule("fp8-layers", keys=("precision.fp8",))
def fp8_layers(draft: Draft) -> Iterator[Problem]:
    """A linear layer is converted if both of its widths are multiples of 16. Stacked experts stay in bf16."""
    if not _applies(draft):
        return
    layers, stacked = _matrices(draft)
    converted, unfit = sort_layers(layers)
    left = stacked + sum(math.prod(layers[name]) for name in unfit)
    causes = ["Stacked experts stay in bf16."] if stacked else []
    if unfit:
        name, widths = unfit[0], layers[unfit[0]]
        causes.append(
            f"fp8 needs widths that are multiples of {ALIGNMENT}, and {len(unfit)} layer(s) have others, "
            f"such as {name} with {widths[0]} and {widths[1]}."
        )
    fixes = _aligned_sizes(draft) if unfit else []
    if not converted:
        yield Problem(" ".join(["No layer of this model would multiply in fp8.", *causes]), [*fixes, OFF])
    elif left:
        part = left / (left + sum(math.prod(layers[name]) for name in converted))
        message = " ".join([f"fp8 leaves out {part:.0%} of the weights in the blocks' matrices.", *causes])
        yield Problem(message, fixes, severity=WARNING if unfit and part >= LARGE_PART else NOTE)


@rule("fp8-split-widths", keys=("precision.fp8", "parallel.tp"))
def fp8_split_widths(draft: Draft) -> Iterator[Problem]:
    """Under tp a rank multiplies its own part of a layer, whose widths must be multiples of 16 too."""
    tp = draft.config.parallel.tp
    if not _applies(draft) or tp == 1 or draft.shape.kv_heads % tp or not is_aligned([draft.shape.hidden]):
        return
    shape = draft.shape
    widths = {"keys": shape.kv_heads * shape.head_dim, "queries": shape.heads * shape.head_dim}
    if not shape.experts:
        widths["MLP"] = shape.ffn
    for name, width in widths.items():
        if is_aligned([width]) and width % (ALIGNMENT * tp):
            yield Problem(
                f"Over {tp} ranks, the {width} columns of the {name} leave {width / tp:g} to each, "
                f"and fp8 needs a multiple of {ALIGNMENT}.",
                [*lower_degrees("parallel.tp", tp, tp), *_aligned_sizes(draft), OFF],
            )
            return


@rule("fp8-tokens", keys=("precision.fp8", "data.seq_len", "batch.micro_size", "parallel.cp"), severity=NOTE)
def fp8_tokens(draft: Draft) -> Iterator[Problem]:
    """A weight's gradient sums over the tokens, so their number must be a multiple of 16. Zeros make up the rest."""
    if not _applies(draft):
        return
    tokens = draft.batch.micro_size * draft.config.data.seq_len // draft.config.parallel.cp
    if tokens % ALIGNMENT:
        yield Problem(
            f"A rank's micro-batch has {tokens} tokens, which is no multiple of {ALIGNMENT}. Each fp8 layer pads a "
            "copy of its input, which takes time and memory and does not change the result."
        )


@rule("fp8-scales", keys=("precision.fp8",), severity=NOTE)
def fp8_scales(draft: Draft) -> Iterator[Problem]:
    """A scale comes from the largest value in a rank's part of a tensor, or of one of its rows or columns."""
    if _applies(draft):
        yield Problem(
            "fp8's scales depend on the layout: on which tokens share a micro-batch, and on how tp and cp cut the "
            "tensors. Another layout rounds differently, and learns nearly the same."
        )


@rule("fp8-without-compile", keys=("precision.fp8", "train.compile"), severity=WARNING)
def fp8_without_compile(draft: Draft) -> Iterator[Problem]:
    """Scaling and rounding an operand takes several passes over it, unless the compiler fuses them."""
    if _applies(draft) and draft.device == "cuda" and not draft.config.train.compile and draft.was_set("train.compile"):
        message = "Uncompiled, rounding the operands to fp8 may take more time than the faster products save."
        yield Problem(message, [{"train.compile": True}])

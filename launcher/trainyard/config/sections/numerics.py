from dataclasses import dataclass, field
from typing import Literal

from trainyard.config.keys import LEARNING, OPERATIONAL, Needs, chosen, key

# What precision.half_ops and precision.fp32_ops may name.
CASTABLE_OPS = (
    "attention", "conv", "gelu", "layer_norm", "linear", "log_softmax",
    "matmul", "relu", "rms_norm", "silu", "softmax", "tanh",
)  # fmt: skip

HALF = Needs("precision=bf16 or precision=fp16", lambda c: c.precision.dtype != "fp32")
O1 = Needs("half precision at precision.level=O1", lambda c: c.precision.autocasts)
O2 = Needs("half precision at precision.level=O2", lambda c: c.precision.weights != "fp32")
FP32_OPS = Needs("precision=fp32, or precision.level=O1", lambda c: c.precision.weights == "fp32")
FP16 = Needs("precision=fp16", lambda c: c.precision.dtype == "fp16")
DYNAMIC = Needs("precision=fp16 with a dynamic scale", lambda c: FP16.holds(c) and c.precision.loss_scale.dynamic)


@dataclass(frozen=True, kw_only=True)
class LossScale:
    """The factor that keeps small fp16 gradients from underflowing."""

    dynamic: bool = key(True, "Halve the scale on overflow, and double it when calm.", LEARNING, FP16)
    initial: float = key(65536.0, "The first scale, or the static one.", LEARNING, FP16, above=0, at_most=2**64)
    minimum: float = key(1.0, "The scale never falls below this.", LEARNING, DYNAMIC, above=0)
    window: int = key(1000, "Steps without overflow before the scale doubles.", LEARNING, DYNAMIC, at_least=1)
    hysteresis: int = key(1, "Overflows in a row before the scale halves.", LEARNING, DYNAMIC, at_least=1)


@dataclass(frozen=True, kw_only=True)
class Precision:
    """The number formats of weights, activations and gradients."""

    dtype: Literal["fp32", "bf16", "fp16"] = chosen("fp32", "The format that the model computes in.", LEARNING)
    level: Literal["O1", "O2"] = key(
        "O2", "O1: fp32 weights, cast for each op. O2: half weights, fp32 masters.", LEARNING, HALF
    )
    tf32: bool = key(False, "On GPUs from Ampere on, round the inputs of fp32 products to TF32.", LEARNING, FP32_OPS)
    fp8: Literal["none", "tensorwise", "rowwise"] = key(
        "none", "On top of bf16, linear layers multiply in fp8, with a scale for each tensor or each row.", LEARNING
    )
    main_grad: bool = chosen(False, "Accumulate and reduce gradients in fp32.", LEARNING, O2)
    delay_scale: bool = key(False, "Divide by the accumulation count once, after the reduction.", LEARNING, HALF)
    half_ops: tuple[str, ...] = key((), "Ops to run in half precision, beyond torch's autocast.", LEARNING, O1)
    fp32_ops: tuple[str, ...] = key((), "Ops to run in fp32, beyond torch's autocast.", LEARNING, O1)
    loss_scale: LossScale = field(default_factory=LossScale)
    max_skips: int = key(
        8, "Skipped steps in a row, with no scale left to lower, that end the run.", OPERATIONAL, at_least=1
    )

    @property
    def autocasts(self) -> bool:
        return self.dtype != "fp32" and self.level == "O1"

    @property
    def weights(self) -> str:
        """The format of the weights that forward sees."""
        return self.dtype if self.level == "O2" else "fp32"

    @property
    def gradients(self) -> str:
        """The format in which gradients are accumulated and reduced."""
        return "fp32" if self.main_grad else self.weights


@dataclass(frozen=True, kw_only=True)
class Clipping:
    """The limit on the mean gradient of the global batch."""

    kind: Literal["global_norm", "value", "none"] = key("global_norm", "What is limited.", LEARNING)
    max_norm: float = key(
        1.0,
        "Largest norm of the whole model's gradient.",
        LEARNING,
        Needs("clipping=global_norm", lambda c: c.clipping.kind == "global_norm"),
        above=0,
    )
    max_value: float = key(
        1.0,
        "Largest magnitude of each gradient element.",
        LEARNING,
        Needs("clipping=value", lambda c: c.clipping.kind == "value"),
        above=0,
    )

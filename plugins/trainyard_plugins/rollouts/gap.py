"""How far the sampler's log-probabilities may lie from the trainer's."""

import torch
from torch import Tensor

from trainyard.errors import RunFailed
from trainyard.plan import Plan

# Of a token, on average. Rounding alone gives about a quarter of these, or less.
LIMITS = {"fp32": 2e-4, "fp16": 0.03, "bf16": 0.15}
MOST_CORRECTION = 3.0  # of a token's weight


def differences(trained: Tensor, sampled: Tensor) -> Tensor:
    """vLLM gives no number for some tokens that it is sure of."""
    return torch.where(sampled.isnan() & trained.isfinite(), 0.0, trained.detach() - sampled)


def correction(difference: Tensor) -> Tensor:
    """Weighs each token by how much likelier the trainer finds it than the sampler did."""
    return difference.exp().clamp(max=MOST_CORRECTION)


def checked_gap(plan: Plan, total: float, tokens: float) -> float:
    """Returns the mean. All ranks have the same sums, so all stop, and before the step is saved."""
    precision, gap = plan.config.precision, total / max(tokens, 1)
    is_tf32 = precision.tf32 and plan.config.has_effect("precision.tf32") and plan.device == "cuda"
    limit = LIMITS["fp16" if is_tf32 else precision.dtype]
    if gap <= limit:
        return gap
    cause = "The run may have diverged, or this family's cache is not exact. Lower optimizer.lr, or use fp32."
    if plan.config.rollout.server:
        cause = (
            "The server has other weights, or other settings. It must serve model.path in the run's precision, not "
            "quantised, with --logprobs-mode processed_logprobs, and for this run alone. Restart it after a run that "
            "has sent it whole weights."
        )
    raise RunFailed(
        f"The sampler is not the model that trains: their log-probabilities differ by {gap:.3g} a token, and rounding "
        f"in {precision.dtype} explains {limit:g}. {cause} This step was not saved."
    )

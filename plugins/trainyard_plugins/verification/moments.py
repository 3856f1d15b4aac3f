"""How far the rounding of small moments may move a step from that of the plain process, whose moments are fp32."""

from trainyard.plan import Plan

# Neighbouring values are at most 1/128 (bf16) or 1/8 (int8) apart, so unbiased rounding has a deviation of at most half
# of that. It bounds the distance. Noise is at right angles to the step, and changes its length far less.
ALLOWANCES = {"bf16": {"change": 1e-3, "distance": 1 / 256}, "int8": {"change": 1e-2, "distance": 1 / 16}}


def rounding_allowance(plan: Plan) -> dict[str, float]:
    """Returns what is added to the limits after the first update, which reads only zeros and so gets nothing."""
    if not plan.config.has_effect("optimizer.state_dtype"):
        return {}
    return ALLOWANCES.get(plan.config.optimizer.state_dtype, {})

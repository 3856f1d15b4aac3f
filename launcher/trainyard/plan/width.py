"""The maximal update parametrisation (µP) of the built-in decoder.

Its two multipliers, on the logits and on the attention's scores, are folded into the last norm's gain and into the
queries' matrix. So only starting values and rates change, and the model stays a plain Llama.
"""

from typing import NamedTuple

from trainyard.config.schema import Config


class Scales(NamedTuple):
    start: float = 1.0
    rate: float = 1.0  # the decay gets its inverse, so that a step shrinks a weight as much at any width


def scales_of(name: str, config: Config, takes_muon: bool = False) -> Scales:
    if not config.has_effect("model.base_head_dim"):
        return Scales()
    model = config.model
    assert model.base_width
    growth, head_dim = model.hidden / model.base_width, model.hidden // model.heads
    if name == "model.norm.weight":
        return Scales(1 / growth, 1 / growth)
    if name.endswith("router.weight"):  # whose outputs do not become more
        return Scales(growth**-0.5, 1 / growth)
    if not name.endswith("_proj.weight"):
        return Scales()
    multiplier = ((model.base_head_dim or head_dim) / head_dim) ** 0.5 if name.endswith("q_proj.weight") else 1.0
    # AdamW's step has a spectral norm in proportion to the width, and Muon's to its root.
    return Scales(multiplier * growth**-0.5, multiplier * growth ** (-0.5 if takes_muon else -1))

from dataclasses import dataclass
from typing import Any, Literal, Required, TypedDict

from trainyard.config.keys import LAYOUT, LEARNING, Needs, chosen, key

BUILT_IN = ("adamw", "lion", "muon", "sgd")
OURS = Needs("optimizer._target_ unset", lambda c: not c.optimizer._target_)
OWN = Needs("an optimizer of your own", lambda c: c.optimizer._target_ or c.optimizer.kind not in BUILT_IN)
FUSABLE = Needs("optimizer=adamw, lion, muon or sgd", lambda c: not OWN.holds(c))


def _optimizer(*kinds: str) -> Needs:
    return Needs(
        " or ".join(f"optimizer={kind}" for kind in kinds),
        lambda c: c.optimizer.kind in kinds and not c.optimizer._target_,
    )


def _trains(part: str) -> Needs:
    return Needs(f"{part} in model.train_vision", lambda c: c.model.sees and part in (c.model.train_vision or ()))


class Group(TypedDict, total=False):
    """An entry of optimizer.groups. What it leaves out stays as it would be without the entry."""

    pattern: Required[str]
    lr: float
    weight_decay: float
    rule: Literal["adamw", "muon"]


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """The update rule."""

    kind: str = key("adamw", "The optimizer plugin: adamw, lion, muon, sgd, or an installed one.", LEARNING, OURS)
    _target_: str | None = key(None, "The import path of a torch.optim.Optimizer class.", LEARNING)
    args: dict[str, Any] = key({}, "Its keyword arguments, besides lr and weight_decay.", LEARNING, OWN)
    lr: float = chosen(3e-4, "The peak learning rate.", LEARNING, above=0)
    weight_decay: float = chosen(0.01, "Decay of matrices. Biases and norm gains have none.", LEARNING, at_least=0)
    tower_lr: float | None = key(
        None, "The tower's peak rate. Unset: optimizer.lr.", LEARNING, _trains("tower"), above=0
    )
    projector_lr: float | None = key(None, "The same for the projector.", LEARNING, _trains("projector"), above=0)
    groups: tuple[Group, ...] = key(
        (),
        "Parameters with their own peak rate and decay, as in [{pattern:embed,lr:1e-4,weight_decay:0}]. A pattern is "
        "a regular expression that is searched for in the name, and the first match wins. Under optimizer=muon, "
        "rule chooses between muon and adamw.",
        LEARNING,
        at_least=0,
    )
    betas: tuple[float, float] = chosen(
        (0.9, 0.999),
        "Decay rates of the moving averages. Under muon, those of its AdamW part.",
        LEARNING,
        _optimizer("adamw", "lion", "muon"),
        at_least=0,
        below=1,
    )
    eps: float = key(1e-8, "Added to the denominator.", LEARNING, _optimizer("adamw", "muon"), above=0)
    momentum: float = chosen(
        0.0, "Decay rate of the velocity.", LEARNING, _optimizer("muon", "sgd"), at_least=0, below=1
    )
    state_dtype: Literal["fp32", "bf16", "int8"] = key(
        "fp32",
        "The format of the moments. int8 has a scale for each block. Muon's own momentum is always fp32.",
        LEARNING,
        FUSABLE,
    )
    fused: bool = key(True, "false runs the same step in plain torch ops.", LAYOUT, FUSABLE)

    @property
    def is_muon(self) -> bool:
        return self.kind == "muon" and not self._target_


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How the learning rate changes. It advances once for each step that is not skipped."""

    kind: Literal["cosine", "linear", "wsd", "constant"] = key(
        "cosine", "The shape after warm-up. wsd holds the peak, then falls linearly.", LEARNING
    )
    warmup_steps: int | None = key(
        None, "Steps of linear warm-up. Unset: schedule.warmup_fraction, else 5% of the run.", LEARNING, at_least=0
    )
    warmup_fraction: float | None = key(
        None,
        "The warm-up as a share of the run, rounded up to whole steps.",
        LEARNING,
        Needs("schedule.warmup_steps unset", lambda c: c.schedule.warmup_steps is None),
        at_least=0,
        at_most=1,
    )
    warmup_from_zero: bool = key(
        False, "The first step has a rate of 0, and the peak comes a step later, as in transformers.", LEARNING
    )
    final_fraction: float = key(
        0.1,
        "The rate at the end, as a share of the peak.",
        LEARNING,
        Needs("a schedule that decays", lambda c: c.schedule.kind != "constant"),
        at_least=0,
        at_most=1,
    )
    decay_fraction: float = key(
        0.2,
        "The share of the run, at its end, in which the rate falls.",
        LEARNING,
        Needs("schedule=wsd", lambda c: c.schedule.kind == "wsd"),
        above=0,
        at_most=1,
    )

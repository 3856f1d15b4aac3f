"""Gives a transformers model our fused functions, wherever they compute what its own modules do.

The names of classes only say what to try. Each module's own code then runs beside ours, forward and backward.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from trainyard_plugins.models.fused.adapter import NAME, adapted_forward
from trainyard_plugins.models.fused.gate import ACTIVATIONS, gated
from trainyard_plugins.models.fused.norm import rms_norm
from trainyard_plugins.models.fused.rotary import rotate

ROTARY = "apply_rotary_pos_emb"  # each family's module has its own
WIDTH = 16
TOLERANCE = 2e-5  # of a token's largest value. The two kinds of GELU differ by ten times as much
NORMS, ROTATIONS, GATES, ADAPTERS = "norms", "rotary positions", "activations", "adapters"


@dataclass
class Swaps:
    made: set[str] = field(default_factory=set)  # their kinds
    declined: set[str] = field(default_factory=set)  # the names of what computes something else


def swap_in(modules: Iterable[nn.Module], kinds: Collection[str] = (NORMS, ROTATIONS, GATES, ADAPTERS)) -> Swaps:
    """Changes the modules in place. Their parameters and hooks stay, and need no values."""
    swaps = Swaps()
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        for module in modules:
            for kind, try_swap in _SWAPS:
                if kind not in kinds:
                    continue
                if is_swapped := try_swap(module):
                    swaps.made.add(kind)
                elif is_swapped is False:
                    swaps.declined.add(f"the {kind} of {type(module).__name__}")
    return swaps


def agree(own: Callable[..., Any], ours: Callable[..., Any], inputs: Sequence[Tensor], weights: Any = ()) -> bool:
    """Compares the results, and the gradients of `inputs` and `weights`."""

    def run(function: Callable[..., Any]) -> list[Tensor]:
        leaves = [part.clone().requires_grad_() for part in inputs]
        results = function(*leaves)
        results = list(results) if isinstance(results, tuple) else [results]
        outer = [torch.arange(part.numel()).view(part.shape).cos() for part in results]
        return [*results, *torch.autograd.grad(results, [*leaves, *weights], outer)]

    try:
        pairs = list(zip(run(own), run(ours), strict=True))
    except Exception:  # a module of another make may fail in any way
        return False
    return all(
        theirs.shape == mine.shape and ((theirs - mine).abs() <= TOLERANCE * theirs.abs().amax(-1, keepdim=True)).all()
        for theirs, mine in pairs
    )


def _tokens(width: int) -> Tensor:
    """Small ones show an epsilon, and large ones a clamp."""
    return torch.randn(2, 4, width) * torch.tensor([1e-3, 1.0, 3.0, 1e3])[:, None]


def _stand_in(module: Any, parameters: dict[str, Tensor], children: dict[str, nn.Module]) -> Any:
    other = copy.copy(module)
    other._parameters, other._modules = parameters, module._modules | children
    other.training = True
    return other


def _takes_one_input(module: nn.Module) -> bool:
    return "forward" not in vars(module) and len(inspect.signature(module.forward).parameters) == 1


def _first_that_agrees(other: Any, name: str, forms: Iterator[partial[Tensor]], x: Tensor, module: Any) -> bool:
    """Tries each form in place of a method of the stand-in, and gives the module the first that is right."""
    for form in forms:
        if agree(getattr(other, name), partial(form, other), [x], list(other._parameters.values())):
            setattr(module, name, partial(form, module))
            return True
    return False


def _norm(module: Any) -> bool | None:
    own = dict(module.named_parameters())
    if not (type(module).__name__.endswith("RMSNorm") and list(own) == ["weight"] and _takes_one_input(module)):
        return None
    if own["weight"].ndim != 1 or type(module) is nn.RMSNorm:
        return None
    width, eps = len(own["weight"]), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    in_half = _stand_in(module, {"weight": torch.ones(width).bfloat16()}, {})
    with suppress(RuntimeError):  # then its model never gives it fp32 beside such gains
        if any(in_half.forward(x).dtype != x.dtype for x in (_tokens(width).bfloat16(), _tokens(width))):
            return False
    other = _stand_in(module, {"weight": nn.Parameter(torch.randn(width))}, {})
    forms = (partial(_normalised, eps, offset) for offset in (0.0, 1.0))
    return _first_that_agrees(other, "forward", forms, _tokens(width), module)


def _normalised(eps: Any, offset: float, module: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, module.weight, eps, offset)


def _mlp(module: Any) -> bool | None:
    widths = {"gate_proj": WIDTH, "up_proj": WIDTH, "gate_up_proj": 2 * WIDTH, "down_proj": WIDTH}
    layers = {name: width for name, width in widths.items() if name in module._modules}
    if not ("down_proj" in layers and layers.keys() & {"gate_proj", "gate_up_proj"} and _takes_one_input(module)):
        return None
    other = _stand_in(module, {}, {name: nn.Linear(WIDTH, width, bias=False) for name, width in layers.items()})
    forms = (partial(_gated_mlp, activation) for activation in ACTIVATIONS)
    return _first_that_agrees(other, "forward", forms, _tokens(WIDTH), module)


def _gated_mlp(activation: str, mlp: Any, hidden_states: Tensor) -> Tensor:
    if hasattr(mlp, "gate_up_proj"):
        return mlp.down_proj(_gated_halves(activation, mlp, mlp.gate_up_proj(hidden_states)))
    return mlp.down_proj(gated(mlp.gate_proj(hidden_states), mlp.up_proj(hidden_states), activation))


def _experts(module: Any) -> bool | None:
    if not (getattr(module, "has_gate", False) and hasattr(module, "_apply_gate")):
        return None
    forms = (partial(_gated_halves, activation) for activation in ACTIVATIONS)
    return _first_that_agrees(_stand_in(module, {}, {}), "_apply_gate", forms, _tokens(2 * WIDTH), module)


def _gated_halves(activation: str, _module: nn.Module, both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return gated(gate, up, activation)


def _rotary(attention: Any) -> bool | None:
    """The function is a global of the family's code. This module alone gets a forward that finds ours there."""
    forward = inspect.unwrap(type(attention).forward)
    if "forward" in vars(attention) or ROTARY not in forward.__code__.co_names:
        return None
    if ours := _checked_rotary(forward.__globals__.get(ROTARY)):
        attention.forward = MethodType(_with_rotary(type(attention).forward, ours), attention)
    return bool(ours)


@cache
def _with_rotary(function: Any, rotary: Callable[..., Any]) -> Any:
    """Returns a copy of the function, and of the decorators around it."""
    scope, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        cells = tuple(CellType(_with_rotary(inner, rotary)) if cell.cell_contents is inner else cell for cell in cells)
    else:
        scope = scope | {ROTARY: rotary}
    changed = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    changed.__kwdefaults__ = function.__kwdefaults__
    return changed


@cache
def _checked_rotary(own: Any) -> Callable[..., Any] | None:
    """A family's function takes the queries and the keys, or one of them. It may turn only a part of each head."""
    function = getattr(own, "forward", own)  # transformers makes a module of one that the hub has a kernel for
    parameters = inspect.signature(function).parameters if callable(function) else {}
    forms: dict[str, Any] = {"q k cos sin unsqueeze_dim": _rotate_both, "x cos sin unsqueeze_dim": _rotate_one}
    if (ours := forms.get(" ".join(parameters))) is None:
        return None
    q, k = (torch.randn(2, heads, 4, WIDTH) for heads in (6, 3))
    calls = [[q]] if "k" not in parameters else [[q, k], [q]] if parameters["k"].default is None else [[q, k]]
    for cos, sin in (torch.randn(2, 2, 4, WIDTH // 2), torch.randn(2, 2, 4, WIDTH)):
        if all(agree(partial(own, cos=cos, sin=sin), partial(ours, cos=cos, sin=sin), heads) for heads in calls):
            return ours
    return None


def _rotate_one(x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Tensor:
    return rotate(x, cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim))


def _rotate_both(q: Tensor, k: Tensor | None = None, cos: Any = None, sin: Any = None, unsqueeze_dim: int = 1) -> Any:
    queries = _rotate_one(q, cos, sin, unsqueeze_dim)
    return queries if k is None else (queries, _rotate_one(k, cos, sin, unsqueeze_dim))


def _adapter(layer: Any) -> bool | None:
    if not (hasattr(layer, "lora_A") and type(layer).__name__ == "Linear"):
        return None
    base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
    down, up = nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False)
    parts = {"lora_A": down, "lora_B": up, "lora_dropout": nn.Identity()}
    other = _stand_in(layer, {}, {"base_layer": base} | {name: nn.ModuleDict({NAME: parts[name]}) for name in parts})
    if not agree(other.forward, partial(adapted_forward, other), [_tokens(WIDTH)], [down.weight, up.weight]):
        return False
    layer.forward = partial(adapted_forward, layer)
    return True


# Each returns None for a module that is not of its kind, and otherwise whether it has swapped.
_SWAPS = ((NORMS, _norm), (GATES, _mlp), (GATES, _experts), (ROTATIONS, _rotary), (ADAPTERS, _adapter))

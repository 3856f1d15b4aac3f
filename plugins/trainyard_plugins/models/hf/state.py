"""Keeps packed documents apart in the layers that carry a state along the sequence, such as Mamba's.

Such a *mixer* gets each document in a row of its own or, where its kernels take them, the documents' bounds.
"""

import copy
import inspect
import re
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from trainyard_plugins.base.batch import DeviceBatch, send
from trainyard_plugins.base.boxes import Box, TensorSource
from trainyard_plugins.models.attention import Documents
from trainyard_plugins.models.hf.anatomy import text_blocks
from trainyard_plugins.models.hf.unpacking import PADDING, unpack

_WITHOUT_CONVOLUTION = re.compile("LightningAttention$|^Rwkv(SelfAttention|FeedForward)$|^xLSTMLayer$")
SHORTEST = 0.8  # of the longest document in a pass
TRIAL_LENGTHS = (37, 91, 128)  # the second starts within a kernel's chunk
TRIAL_ROUNDINGS = 8


def mixers(module: nn.Module) -> list[nn.Module]:
    """This goes by their build. The probe of the routes shows if one is missed."""
    has_convolution = any(isinstance(child, nn.Conv1d) for child in module.children())
    if has_convolution or _WITHOUT_CONVOLUTION.search(type(module).__name__):
        return [module]
    return [mixer for child in module.children() for mixer in mixers(child)]


def mixers_in_blocks(model: Any) -> list[nn.Module]:
    return [mixer for block in text_blocks(model) for child in block.children() for mixer in mixers(child)]


class Separation:
    """The two ways to run a mixer on one micro-batch. All layers share the indices."""

    def __init__(self, documents: Documents, shape: torch.Size) -> None:
        self.documents, self.shape = documents, shape

    @cached_property
    def _passes(self) -> tuple[list[Tensor], Tensor]:
        """The tokens of each pass, where one past the last is padding, and each token's place among all passes."""
        tokens, device = self.shape.numel(), self.documents.device_bounds.device
        passes = unpack(self.documents, torch.ones(tokens, dtype=torch.bool), shortest=SHORTEST)
        passes = [places.masked_fill(places == PADDING, tokens) for places in passes]
        way_back = torch.cat([places.flatten() for places in passes]).argsort()[:tokens]
        return [send(places, device) for places in passes], send(way_back, device)

    @cached_property
    def _bounds(self) -> dict[str, Any]:
        """Under the names that transformers hands on to its kernels."""
        lengths = torch.tensor(self.documents.lengths())
        numbers = torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(lengths)
        bounds = self.documents.device_bounds[: len(lengths) + 1]
        return {"cu_seq_lens_q": bounds, "seq_idx": send(numbers[None], bounds.device)}

    def by_document(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        passes, way_back = self._passes
        tokens = tree_map_only(Tensor, lambda part: _with_spare(self._flat(part)), arguments)
        results = [forward(**tree_map_only(Tensor, partial(_rows_of, places), tokens)) for places in passes]

        def joined(*parts: Any) -> Tensor | None:
            if not (isinstance(parts[0], Tensor) and parts[0].shape[:2] == passes[0].shape):
                return None  # the last state, which training has no use for
            return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, way_back).unflatten(0, self.shape)

        return tree_map(joined, *results)

    def at_once(self, forward: Callable[..., Any], arguments: dict[str, Any]) -> Tensor:
        in_one_row = tree_map_only(Tensor, lambda part: self._flat(part)[None], arguments)
        return forward(**in_one_row, **self._bounds)[0].unflatten(0, self.shape)

    def _flat(self, part: Tensor) -> Tensor:
        return part.expand(*self.shape, *part.shape[2:]).flatten(0, 1)


def _with_spare(tokens: Tensor) -> Tensor:
    return torch.cat([tokens, tokens.new_zeros(1, *tokens.shape[1:])])


def _rows_of(places: Tensor, tokens: Tensor) -> Tensor:
    return tokens.index_select(0, places.flatten()).unflatten(0, places.shape)


class StateReset:
    """Changes a model's mixers in place. Set `separation` before each forward pass, unless no row is packed."""

    def __init__(self, model: Any, with_bounds: Collection[str] = ()) -> None:
        """`with_bounds` names the classes of mixers whose kernels take the documents' bounds."""
        self.separation: Separation | None = None
        found = mixers_in_blocks(model)
        blocks = [block for block in text_blocks(model) if not set(found).isdisjoint(block.modules())]
        # As an argument, it is kept for a recomputation, by which time another micro-batch may have begun.
        for module in (*blocks, *found):
            module.register_forward_pre_hook(self._hand_over, with_kwargs=True)
        for block in blocks:
            block.forward = partial(self._run_block, block.forward)
        for mixer in found:
            run = partial(_run_mixer, mixer.forward, type(mixer).__name__ in with_bounds)
            mixer.forward = torch.compiler.disable(run)
            mixer.stays_eager = True  # type: ignore[assignment]

    def _hand_over(self, _module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"separation": self.separation}

    def _run_block(self, forward: Callable[..., Any], *args: Any, separation: Separation, **kwargs: Any) -> Any:
        self.separation = separation
        return forward(*args, **kwargs)


def _run_mixer(
    forward: Callable[..., Any], at_once: bool, *args: Any, separation: Separation | None, **kwargs: Any
) -> Any:
    """A mixer needs no mask: its rows are padded on the right, which it does not see."""
    if separation is None:
        return forward(*args, **kwargs)
    names = inspect.signature(forward).parameters
    given = dict(zip(names, args, strict=False)) | {name: value for name, value in kwargs.items() if name in names}
    arguments = {name: None if name.endswith("mask") else value for name, value in given.items()}
    return (separation.at_once if at_once else separation.by_document)(forward, arguments)


def classes_with_bounds(model: Any, source: TensorSource, device: torch.device, dtype: torch.dtype) -> dict[str, bool]:
    """Says of each class of mixer in a skeleton whether its kernels keep documents apart here."""
    names = {module: name for name, module in model.named_modules()}
    width, found = model.config.get_text_config().hidden_size, {}
    for kind, mixer in {type(mixer).__name__: mixer for mixer in mixers_in_blocks(model)}.items():
        weights = {
            id(old): nn.Parameter(source.read(name, Box.whole(old.shape)).to(device, dtype, copy=True))
            for name, old in mixer.named_parameters(prefix=names[mixer])
        }
        try:
            found[kind] = _heeds_bounds(copy.deepcopy(mixer, weights).to(device).eval(), width, device, dtype)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # transformers refuses the bounds if a kernel is missing, and a kernel may fail in any way
            found[kind] = False
    return found


def _heeds_bounds(mixer: nn.Module, width: int, device: torch.device, dtype: torch.dtype) -> bool:
    positions = torch.cat([torch.arange(length) for length in TRIAL_LENGTHS])[None]
    separation = Separation(Documents.of(DeviceBatch({"position_ids": positions}, device)), positions.shape)
    draws = torch.randn(2, *positions.shape, width, generator=torch.Generator().manual_seed(0))
    x, outer = draws.to(device, dtype)
    first, eps = TRIAL_LENGTHS[0], torch.finfo(dtype).eps
    outer[:, :first] = 0

    def run(at_once: bool) -> tuple[Tensor, Tensor]:
        result = _run_mixer(mixer.forward, at_once, leaf := x.clone().requires_grad_(), separation=separation)
        return result.float(), torch.autograd.grad(result, leaf, outer)[0].float()

    (result, gradient), expected = run(True), run(False)
    # A state that leaks shows as a gradient in the first document, where none may arrive.
    is_apart = gradient[:, :first].norm() <= eps / TRIAL_ROUNDINGS * gradient.norm()
    tolerance = max(TRIAL_ROUNDINGS * eps, 1e-4)
    pairs = zip((result, gradient), expected, strict=True)
    return bool(is_apart) and all((ours - own).norm() <= tolerance * own.norm() for ours, own in pairs)

"""What is done to each block: recomputation, whole or selective, and compilation."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from trainyard.config.sections.training import Train
from trainyard.errors import Refused

Forward = Callable[..., Any]
Context = Callable[[], AbstractContextManager[Any]]

# Selective recomputation keeps the results of these, which are nearly all of a block's arithmetic.
COSTLY_OPS = (
    *("aten::mm", "aten::addmm", "aten::_grouped_mm", "flex_attention"),
    *("trainyard::products", "trainyard::grouped_mm", "trainyard::attention"),
)


def wrap_blocks(
    blocks: Sequence[nn.Module], train: Train, formats: Context, replayed: Callable[[Forward], Forward] | None
) -> None:
    """Changes the blocks' forward in place. `replayed` is what the engine needs around one that is recomputed."""
    if (train.recompute or train.compile) and not blocks:
        raise Refused("This model has no blocks to recompute or compile. Turn train.recompute and train.compile off.")
    if train.compile:
        _prepare_for_the_compiler(blocks)
    for block in blocks:
        if train.compile and train.recompute == "selective" and _has_eager_part(block):
            # The compiler leaves out all of a checkpoint that it cannot follow to the end.
            for part in (child for child in block.children() if list(child.parameters())):
                wrap = recomputed if _has_eager_part(part) else compiled
                part.forward = wrap(part.forward, train.recompute, formats)
        elif train.compile:
            block.forward = compiled(block.forward, train.recompute, formats)
        elif train.recompute:
            block.forward = recomputed(replayed(block.forward) if replayed else block.forward, train.recompute, formats)


def _prepare_for_the_compiler(blocks: Sequence[nn.Module]) -> None:
    from torch._dynamo import config

    config.capture_scalar_outputs = True  # the sizes of the experts' exchange then stay in the graph
    # transformers' layers set context variables, and a checkpoint around those would not be compiled at all.
    config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    for module in (module for block in blocks for module in block.modules()):
        if isinstance(vars(module).get("forward"), partial):
            module.forward = _as_function(module.forward)


def _as_function(forward: Forward) -> Forward:
    """The compiler knows a partial by its identity. Each block would be compiled anew, and from the ninth on, none."""

    def function(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    return function


def _has_eager_part(block: nn.Module) -> bool:
    return any(getattr(module, "stays_eager", False) for module in block.modules())


def compiled(forward: Forward, recompute: bool | str, formats: Context) -> Forward:
    if recompute != "selective":
        forward = torch.compile(forward)
        return recomputed(forward, recompute, formats) if recompute else forward

    # The compiler has to see the checkpoint, to choose what its graph keeps.
    def selective(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, context_fn=_compilers_contexts, **kwargs)

    return torch.compile(selective)


def _compilers_contexts() -> tuple[Any, Any]:
    return create_selective_checkpoint_contexts(lambda _context, op, *_, **__: op.name() in COSTLY_OPS)


def recomputed(forward: Forward, recompute: bool | str, formats: Context) -> Forward:
    """torch replays the random state. `formats` applies the op lists again, which it does not know of."""

    def contexts() -> tuple[Any, Any]:
        if recompute != "selective":
            return nullcontext(), formats()
        kept: deque[_Kept] = deque()
        return _Keeping(kept), _both(formats(), _Reusing(kept))

    def run(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, context_fn=contexts)

    return run


@contextmanager
def _both(outer: AbstractContextManager[Any], inner: AbstractContextManager[Any]) -> Iterator[None]:
    with outer, inner:
        yield


class _Kept:
    """The result of one op. torch's own selective checkpoint fails if the model then changes it in place."""

    def __init__(self, result: Any) -> None:
        # Below autograd, an alias shares the tensor's count of changes only with this key enabled.
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
            self.result = tree_map_only(Tensor, Tensor.detach, result)
        self.versions = self._versions()

    def _versions(self) -> list[int]:
        return [tensor._version for tensor in tree_leaves(self.result)]

    @property
    def is_unchanged(self) -> bool:
        return self._versions() == self.versions


class _Keeping(TorchDispatchMode):
    def __init__(self, kept: deque[_Kept]) -> None:
        super().__init__()
        self.kept = kept

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch would run the compiled formulas as their separate ops."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.name() in COSTLY_OPS:
            self.kept.append(_Kept(result))
        return result


class _Reusing(_Keeping):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.name() in COSTLY_OPS:
            kept = self.kept.popleft()
            if kept.is_unchanged:
                return kept.result
        return op(*args, **(kwargs or {}))

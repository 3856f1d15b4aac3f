"""Before step 1, finds the fastest kernel that the installed torch has for this GPU, and that is right on it."""

import importlib
from collections.abc import Iterator
from importlib.util import find_spec

import torch
from torch import Tensor

from trainyard.errors import first_line
from trainyard.plan.attention import CUDNN, FLASH, FLASH_3, FLASH_4, FLEX, choose_kernel
from trainyard.plan.shape import Shape
from trainyard_plugins.base.batch import DeviceBatch
from trainyard_plugins.base.devices import capability
from trainyard_plugins.models.attention.documents import Documents
from trainyard_plugins.models.attention.operator import approved, attend, kernels_used

ROWS = ((300, 1, 40, 171), (512,))  # the lengths of their documents
WINDOW = 100
ROUNDINGS = 4  # of a tensor's length


def approve_fastest(shape: Shape, cap: float | None, device: torch.device, dtype: torch.dtype) -> list[str]:
    """Returns a word on each kernel that is installed and fails."""
    approved.clear()
    used, words, key = set(kernels_used), [], (dtype, shape.head_dim)
    for name in _candidates(shape.head_dim, cap, device, dtype):
        try:
            expected = _results(shape, cap, device, dtype)
            approved[key] = name
            pairs = zip(_results(shape, cap, device, dtype), expected, strict=True)
            if all((new - old).norm() <= ROUNDINGS * torch.finfo(dtype).eps * old.norm() for new, old in pairs):
                break
            cause = "its results differ from those of the plain kernel"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a kernel of another package may fail in any way
            cause = first_line(error)
        approved.clear()
        words.append(f"Attention does without the {name} kernel, and is slower: {cause}.")
    kernels_used.intersection_update(used)
    if FLEX in approved.values():  # a compiled block cannot note it
        kernels_used.add(FLEX)
    return words


def _candidates(head_dim: int, cap: float | None, device: torch.device, dtype: torch.dtype) -> Iterator[str]:
    if device.type != "cuda":
        return
    gpu, is_half = capability(device), dtype != torch.float32
    plain = choose_kernel(capability=gpu, is_half=is_half, head_dim=head_dim, has_softcap=bool(cap), has_dropout=False)
    if plain == FLEX:
        yield FLEX
    if plain != FLASH or torch.version.hip:
        return
    if int(gpu) == 9 and find_spec("flash_attn_interface"):
        yield FLASH_3
    if int(gpu) in (9, 10) and find_spec("flash_attn") and find_spec("flash_attn.cute"):
        yield FLASH_4
    # Until torch itself takes it for documents of any length, that op may end the process.
    if getattr(importlib.import_module("torch.nn.attention.varlen"), "_should_use_cudnn", lambda _: False)(
        device.index
    ):
        yield CUDNN


def _results(shape: Shape, cap: float | None, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Returns the output and the gradients, with a window and without."""
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in ROWS])
    documents, generator = (
        Documents.of(DeviceBatch({"position_ids": positions}, device)),
        torch.Generator().manual_seed(0),
    )
    q, k, v, outer = (
        torch.randn(*positions.shape, heads, shape.head_dim, generator=generator).to(device, dtype).requires_grad_()
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
    )
    found = []
    for window in (None, WINDOW):
        out = attend(q, k, v, documents, window=window, softcap=cap)
        found += [out.detach(), *torch.autograd.grad(out, (q, k, v), outer)]
    return [part.float() for part in found]

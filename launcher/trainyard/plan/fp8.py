"""Which linear layers multiply in fp8. The check and the ranks must agree on it."""

from collections.abc import Iterable, Mapping, Sequence

ALIGNMENT = 16  # the GPU's fp8 products take only sizes that are multiples of this


def is_aligned(widths: Iterable[int]) -> bool:
    return all(width > 0 and width % ALIGNMENT == 0 for width in widths)


def sort_layers(layers: Mapping[str, Sequence[int]]) -> tuple[list[str], list[str]]:
    """Takes the linear layers before the output, by name. Returns those that are converted, and those that do not fit.

    Adapters and routers are in neither. A router is small, and its rounding would send tokens to other experts.
    """
    meant = [name for name in layers if ".lora_" not in name and not _is_router(name)]
    unfit = [name for name in meant if not is_aligned(layers[name])]
    return [name for name in meant if is_aligned(layers[name])], unfit


def _is_router(layer: str) -> bool:
    return any(part in ("gate", "wg") or "router" in part for part in layer.split("."))

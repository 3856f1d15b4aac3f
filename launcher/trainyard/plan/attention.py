"""Which kernel computes attention. The report and the workers both ask here."""

FLASH, EFFICIENT, CPU_FLASH, TILED = "flash", "efficient", "cpu-flash", "tiled"
FLEX, FLASH_3, FLASH_4, CUDNN = "flex", "flash-3", "flash-4", "cudnn"  # each runs only once it has passed a trial
FLASH_CAPABILITY = 8.0
TILE_SCORES = 1 << 25
NARROWEST_FLEX_HEAD, WIDEST_FLASH_HEAD = 16, 256
WIDEST_FLASH_HEAD_WITH_DROPOUT = 192  # beyond it, only some GPUs have a backward pass


def choose_kernel(
    *, capability: float | None, is_half: bool, head_dim: int, has_softcap: bool, has_dropout: bool
) -> str:
    """`capability` is the GPU's compute capability, or None on the CPU."""
    if capability is None:
        return TILED if has_dropout or has_softcap else CPU_FLASH
    if head_dim % 8:
        return TILED
    widest = WIDEST_FLASH_HEAD_WITH_DROPOUT if has_dropout else WIDEST_FLASH_HEAD
    has_flash = is_half and capability >= FLASH_CAPABILITY and head_dim <= widest
    if has_softcap:
        return FLEX if has_flash and head_dim >= NARROWEST_FLEX_HEAD and not has_dropout else TILED
    if has_flash:
        return FLASH
    return TILED if has_dropout else EFFICIENT


def tile_queries(scores_per_query: int) -> int:
    """Returns how many queries of each document the tiled kernel takes at once."""
    return min(max(TILE_SCORES // scores_per_query, 16), 128)

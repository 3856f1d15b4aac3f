import hashlib
import random

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    """Unrelated seeds for unequal parts, the same on every machine."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little")


def seed_generators(*parts: object) -> None:
    """The three global ones that users' code draws from. Ranks and launches then agree on whatever is drawn."""
    random.seed(seed := derive_seed(*parts))
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)

import hashlib


def derive_seed(*parts: object) -> int:
    """Unrelated seeds for unequal parts, the same on every machine."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little")

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """How `trainyard sweep` runs its points."""

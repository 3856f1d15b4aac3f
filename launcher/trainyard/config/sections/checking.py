from dataclasses import dataclass

from trainyard.config.keys import OPERATIONAL, key


@dataclass(frozen=True, kw_only=True)
class Check:
    """How the check judges its estimates."""

    waive: tuple[str, ...] = key((), "Rules that rest on an estimate, and that may not refuse this run.", OPERATIONAL)

from dataclasses import dataclass

from trainyard.config.keys import OPERATIONAL, key


@dataclass(frozen=True, kw_only=True)
class Check:
    """Which rules the check applies, and how it judges its estimates."""

    rules: tuple[str, ...] = key((), "Installed rule plugins to apply, by entry-point name.", OPERATIONAL)
    waive: tuple[str, ...] = key((), "Rules that rest on an estimate, and that may not refuse this run.", OPERATIONAL)
    device_memory_gib: float | None = key(
        None, "Memory of one GPU. Unset: that of cluster.gpu, or of the GPUs here.", OPERATIONAL, above=0, at_most=1e6
    )
    host_memory_gib: float | None = key(
        None, "Memory of one node. Unset: this machine's, if the run is for it.", OPERATIONAL, above=0, at_most=1e6
    )

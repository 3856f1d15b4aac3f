from dataclasses import dataclass
from typing import Literal

from trainyard.config.keys import LAYOUT, OPERATIONAL, key


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Where the ranks run."""

    kind: str = key("local", "The cluster plugin: local, or an installed one.", OPERATIONAL)
    nodes: int = key(1, "Machines.", LAYOUT, at_least=1, at_most=100_000)
    procs_per_node: int | None = key(
        None,
        "Ranks on each machine. Unset: one for each visible GPU, or as few as the parallel degrees allow.",
        LAYOUT,
        at_least=1,
        at_most=1024,
    )
    device: Literal["auto", "cpu", "cuda"] = key("auto", "auto is cuda where there is a GPU.", LAYOUT)
    gpu: str | None = key(None, "The kind of GPU, such as h100_80gb, for checks away from the cluster.", OPERATIONAL)

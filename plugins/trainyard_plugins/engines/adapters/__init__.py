"""An adapter shows our step the memory of one ZeRO stage."""

from typing import Any

from trainyard_plugins.engines.adapters.base import Adapter, Piece, Slab
from trainyard_plugins.engines.adapters.partitioned import PartitionedAdapter
from trainyard_plugins.engines.adapters.replicated import ReplicatedAdapter
from trainyard_plugins.engines.adapters.stage3 import Stage3Adapter

__all__ = ["ADAPTERS", "Adapter", "Piece", "Slab"]

ADAPTERS: dict[int, Any] = {0: ReplicatedAdapter, 1: PartitionedAdapter, 2: PartitionedAdapter, 3: Stage3Adapter}

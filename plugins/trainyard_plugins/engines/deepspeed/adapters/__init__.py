"""An adapter shows our step the memory of one ZeRO stage."""

from typing import Any

from trainyard_plugins.engines.deepspeed.adapters.base import ZeroAdapter
from trainyard_plugins.engines.deepspeed.adapters.stage0 import Stage0Adapter
from trainyard_plugins.engines.deepspeed.adapters.stage3 import Stage3Adapter
from trainyard_plugins.engines.deepspeed.adapters.stage12 import Stage12Adapter

__all__ = ["ADAPTERS", "ZeroAdapter"]

ADAPTERS: dict[int, Any] = {0: Stage0Adapter, 1: Stage12Adapter, 2: Stage12Adapter, 3: Stage3Adapter}

import platform
from typing import Any

import torch
import torch.distributed as dist

from trainyard.runs.folder import RunFolder
from trainyard.runs.submitted import software
from trainyard.storage import write_json
from trainyard.versions import recorded_versions
from trainyard_plugins.base.callback import Callback
from trainyard_plugins.training.trainer import Trainer


class EnvironmentFile(Callback):
    """Records what really runs, beside the Plan that says what should."""

    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        self.trainer, self.path = trainer, folder.environment
        self.code = software(trainer.plan)["code"]
        self._write()

    def after_step(self, record: dict[str, Any]) -> None:
        if sorted(self.trainer.blueprint.attention_kernels) != self.attention:
            self._write()

    def _write(self) -> None:
        device = self.trainer.mesh.device
        self.attention = sorted(self.trainer.blueprint.attention_kernels)
        environment = {
            "python": platform.python_version(),
            "packages": recorded_versions(),
            "code": self.code,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
            "backend": dist.get_backend(),
            "threads": torch.get_num_threads(),
            "kernel": self.trainer.optimizer.kernel_name,
            "attention": " and ".join(self.attention) or None,
        }
        write_json(self.path, environment)

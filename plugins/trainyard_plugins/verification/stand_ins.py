"""What `trainyard verify` puts in place of a reward, and of a teacher that is too large."""

import zlib
from typing import Any

from trainyard.host.hub import pretrained_arguments


def arbitrary_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It differs within every group, even where the completions do not."""
    return [zlib.crc32(repr(entry).encode()) / 2**32 for entry in enumerate(completion_ids)]


def write_random_teacher(config: dict[str, Any], tokenizer: str, folder: str) -> None:
    """Answers the launcher."""
    import torch
    from transformers import AutoConfig, AutoTokenizer

    from trainyard_plugins.models.hf.architecture import from_config

    torch.manual_seed(0)
    from_config(AutoConfig.for_model(**config)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(**pretrained_arguments(tokenizer)).save_pretrained(folder)

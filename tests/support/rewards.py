"""Reward functions, as users write them for TRL."""

import asyncio
import os
import time
import zlib

_THREE = asyncio.Barrier(3)


def varied(completion_ids, **_):
    return [zlib.crc32(bytes(token % 256 for token in ids)) % 5 / 4 for ids in completion_ids]


def for_most(completion_ids, number, **_):
    """Each third record gets no signal from it, and a completion of one token no reward at all."""
    return [float(sum(ids) % 3 * (n % 3)) if ids[1:] else None for ids, n in zip(completion_ids, number, strict=True)]


def low_bytes(completion_ids):
    return [sum(token < 64 for token in ids) / len(ids) for ids in completion_ids]


async def patient(completions, log_metric, log_extra, trainer_state, **_):
    await _THREE.wait()
    log_metric("step", trainer_state.global_step)
    log_extra("kind", [type(one).__name__ for one in completions])
    return [1] * len(completions)


def misbehaves(completions, does, **_):
    print("a reward may print")
    if does[0] == "hang":
        time.sleep(60)
    if does[0] == "exit":
        os._exit(7)
    ways = {"nan": [0.0, float("nan")], "short": [1.0], "scalar": 1.0, "text": ["1", "0"], "well": [0.0, 1.0]}
    return ways[does[0]]

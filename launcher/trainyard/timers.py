"""Waits that the tests shorten, through variables such as TRAINYARD_TIMER_LOCK_SILENCE."""

import os


def timer(name: str, seconds: int) -> int:
    return int(os.environ.get(f"TRAINYARD_TIMER_{name}", seconds))

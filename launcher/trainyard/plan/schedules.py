"""The learning rate of each update."""

import math

from trainyard.config.schema import Config
from trainyard.plan import Plan


def learning_rate(plan: Plan, updates_done: int) -> float:
    return scheduled_rate(plan.config, plan.steps, plan.warmup_steps, updates_done)


def scheduled_rate(config: Config, steps: int, warmup_steps: int, updates_done: int) -> float:
    schedule, peak = config.schedule, config.optimizer.lr
    if updates_done < warmup_steps:
        return peak * (updates_done + (0 if schedule.warmup_from_zero else 1)) / warmup_steps
    if schedule.kind == "constant":
        return peak
    start = warmup_steps
    if schedule.kind == "wsd":
        start = max(start, round(steps * (1 - schedule.decay_fraction)))
    progress = max(0, updates_done - start) / max(1, steps - start)
    height = (1 + math.cos(math.pi * progress)) / 2 if schedule.kind == "cosine" else 1 - progress
    return peak * (schedule.final_fraction + (1 - schedule.final_fraction) * height)

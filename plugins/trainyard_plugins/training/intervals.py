"""When a run evaluates and saves."""


def is_due(step: int, every: int, per_epoch: int, global_size: int, samples: int) -> bool:
    """A part of an epoch is due at the step that completes it."""
    parts_before, parts = (steps * global_size * per_epoch // samples for steps in (step - 1, step))
    return parts > parts_before or bool(every and step % every == 0)

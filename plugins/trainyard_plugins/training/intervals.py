"""When a run evaluates and saves."""


def is_due(step: int, every: int, per_epoch: int, learned: range, epoch: int) -> bool:
    """A part of an epoch is due at the step that completes it. `learned` counts the samples of this step."""
    parts_before, parts = (samples * per_epoch // epoch for samples in (learned.start, learned.stop))
    return parts > parts_before or bool(every and step % every == 0)

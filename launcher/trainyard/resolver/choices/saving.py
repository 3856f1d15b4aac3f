"""When a run evaluates and saves, and how many checkpoints it keeps."""

from contextlib import suppress

from trainyard.resolver.draft import Draft, Underivable, with_choices
from trainyard.resolver.estimates.disk import checkpoint_size, checkpoints_to_come, room_for_checkpoints, surely_fits
from trainyard.resolver.job_needs import training_seconds

EVALS_FOR_PATIENCE = 4
NO_ROOM = "the disk has room for one checkpoint only"


def with_saves(draft: Draft) -> Draft:
    train, checkpoint = draft.config.train, draft.config.checkpoint
    if train.patience and not train.eval_every:
        draft = with_choices(draft, {"train.evals_per_epoch": EVALS_FOR_PATIENCE}, "train.patience needs evaluations")
    if not checkpoint.every:
        draft = with_choices(draft, {"checkpoint.minutes": 0.0}, "checkpoint.every=0 asks for no saves in between")
    with suppress(Underivable):
        seconds = training_seconds(draft)
        if seconds and 0 < seconds / 120 < checkpoint.minutes:
            draft = with_choices(draft, {"checkpoint.minutes": round(seconds / 120, 2)}, "half of a job's time")
    with suppress(Underivable):
        draft = _within_disk(draft)
    usual = {name: draft.config[name] for name in ("checkpoint.every", "checkpoint.minutes", "checkpoint.keep")}
    return with_choices(draft, usual, "so that a failure loses little")


def _within_disk(draft: Draft) -> Draft:
    run = draft.facts.run
    if run.problem or not (draft.runs_here or draft.facts.launching) or "disk-space" in draft.config.check.waive:
        return draft
    room = room_for_checkpoints(draft)
    if surely_fits(draft, room):
        return draft
    fewer = with_choices(draft, {"checkpoint.keep": 1}, "the disk has no room for more")
    last_only = with_choices(fewer, {"checkpoint.every": 0, "checkpoint.minutes": 0.0}, NO_ROOM)
    size = checkpoint_size(draft)
    return next((each for each in (draft, fewer, last_only) if checkpoints_to_come(each) * size <= room), draft)

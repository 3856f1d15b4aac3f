"""The training loop, which knows nothing of layout or precision."""

from collections.abc import Callable, Sequence
from typing import Any

from trainyard_plugins.trainer import Trainer


class Callback:
    def before_step(self, step: int) -> None:
        """`step` counts from 1."""

    def after_step(self, record: dict[str, Any]) -> None:
        """May add to the record."""

    def finish(self) -> None:
        """After the last step, or the one at which the run was asked to stop."""

    def abort(self) -> None:
        """After an error on this rank. It may not wait for other ranks."""


def fit(trainer: Trainer, callbacks: Sequence[Callback], wants_to_stop: Callable[[], bool]) -> None:
    try:
        _run(trainer, callbacks, wants_to_stop)
    except BaseException:
        for callback in callbacks:
            callback.abort()
        raise


def _run(trainer: Trainer, callbacks: Sequence[Callback], wants_to_stop: Callable[[], bool]) -> None:
    while trainer.steps_done < trainer.plan.steps and not trainer.stop_agreed:
        for callback in callbacks:
            callback.before_step(trainer.steps_done + 1)
        record = trainer.step(wants_to_stop())
        for callback in callbacks:
            callback.after_step(record)
    for callback in callbacks:
        callback.finish()

from typing import Any

from trainyard.errors import Refused
from trainyard_plugins.base.callback import Callback
from trainyard_plugins.training.sampling import SampleAnswers
from trainyard_plugins.training.trainer import Trainer


class Evaluation(Callback):
    """Adds the metrics of the held-out data, and the answers to train.sample_prompts, to the record."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.settings = trainer, trainer.plan.config.train
        self.samples = SampleAnswers(trainer) if self.settings.sample_prompts else None
        if self.settings.patience and not trainer.samples.held_out:
            raise Refused("train.patience needs held-out data. Give your dataset the attribute held_out, or unset it.")

    def after_step(self, record: dict[str, Any]) -> None:
        trainer, settings = self.trainer, self.settings
        is_due = trainer.is_due(settings.eval_every, settings.evals_per_epoch)
        if not is_due and record["step"] not in (trainer.plan.steps, trainer.plan.pause_step):
            return
        if trainer.samples.held_out:
            record |= trainer.held_out_metrics()
            if is_due:  # or an extended run would count the evaluation at its former end, or a pause
                trainer.early_stopping.add(record["eval_loss"])
            if trainer.is_out_of_patience:
                record["stopped_early"] = True
        if self.samples:
            record["samples"] = self.samples.answers()

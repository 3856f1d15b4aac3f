from typing import Any

from trainyard.runs import journal
from trainyard.runs.folder import RunFolder
from trainyard_plugins.base.callback import Callback


class MetricsFile(Callback):
    """A line a step in metrics.jsonl, each step once."""

    def __init__(self, folder: RunFolder, first_step: int) -> None:
        self.path, self.events = folder.metrics, folder.events
        self._start_after(first_step, f"Resuming after step {first_step}." if first_step else None)

    def rewind(self, steps_done: int) -> None:
        self._start_after(steps_done, None)

    def _start_after(self, step: int, message: str | None) -> None:
        journal.drop_after(self.path, step)
        journal.append(self.events, {"step": step, "metrics_offset": journal.size_of(self.path), "message": message})

    def after_step(self, record: dict[str, Any]) -> None:
        journal.append(self.path, {**record, "version": 1})
        if "eval_loss" in record:
            others = [name for name in record if name.startswith("eval_") and name != "eval_loss"]
            held_out = [
                f"{name.removeprefix('eval_')} {record[name]:.5g}" for name in others if isinstance(record[name], float)
            ]
            message = ", ".join([f"step {record['step']}: held-out loss {record['eval_loss']:.4f}", *held_out])
            journal.append(self.events, {"step": record["step"], "message": message})
        messages = [f"{sample['prompt']!r} -> {sample['answer']!r}" for sample in record.get("samples", ())]
        if record.get("stopped_early"):
            messages.append("the held-out loss has stopped falling, so train.patience ends the run")
        for message in messages:
            journal.append(self.events, {"step": record["step"], "message": f"step {record['step']}: {message}"})

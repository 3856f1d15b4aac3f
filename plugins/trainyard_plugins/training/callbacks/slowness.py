from typing import Any

from trainyard.plan import Plan
from trainyard.runs import journal
from trainyard.runs.folder import RunFolder
from trainyard.runs.step_parts import parts_of, slow_part
from trainyard_plugins.base.callback import Callback

WINDOW, FEWEST = 20, 5  # steps


class Slowness(Callback):
    """Names the part of a step that makes the run slow, once for each part, also if it only becomes so later."""

    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self.plan, self.events = plan, folder.events
        self.records: list[dict[str, Any]] = []
        self.named: set[str] = set()

    def after_step(self, record: dict[str, Any]) -> None:
        self.records.append(record)
        if len(self.records) == WINDOW:
            self._judge()

    def finish(self) -> None:
        if len(self.records) >= FEWEST:
            self._judge()

    def _judge(self) -> None:
        records, self.records = self.records, []
        found = slow_part(parts_of(records), self.plan.estimated_parts)
        if found and found[0] not in self.named:
            self.named.add(found[0])
            journal.append(self.events, {"step": records[-1]["step"], "message": found[1]})

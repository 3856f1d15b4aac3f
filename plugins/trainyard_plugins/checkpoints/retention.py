"""Which of a folder's checkpoints stay. The thread that saves them shares it with the one that sends them."""

import threading
from pathlib import Path

from trainyard.runs.checkpoints import link_best, prune


class Retention:
    def __init__(self, root: Path, keep: int) -> None:
        self.root, self.keep = root, keep
        self.turn = threading.RLock()
        self.in_use: int | None = None  # the step that is being sent; set it under `turn`
        self.has_news = threading.Event()

    def after_save(self, is_best: bool) -> None:
        if is_best:
            link_best(self.root)
        self.prune()
        self.has_news.set()

    def prune(self) -> None:
        with self.turn:
            prune(self.root, self.keep, self.in_use)

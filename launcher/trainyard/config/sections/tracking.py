from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tracker:
    """Where metrics go besides metrics.jsonl."""

"""What each node of a remote job runs."""

import sys

from trainyard.runs.signals import on_stop_signals


def main() -> int:
    signals: list[int] = []
    # Before the imports, as the first process of a container drops a signal that it has no handler for.
    with on_stop_signals(signals.append):
        from trainyard.jobs.handle import remote_scheduler
        from trainyard.launch.output import best_effort_output

        with best_effort_output():
            return remote_scheduler().work(signals)


if __name__ == "__main__":
    sys.exit(main())

import sys
from argparse import Namespace
from contextlib import suppress

from trainyard.cli.options import add_job_options, print_json
from trainyard.jobs.handle import JobHandle
from trainyard.jobs.in_folder import open_job
from trainyard.launch.status import RunStatus
from trainyard.sweeps.folder import SweepFolder
from trainyard.sweeps.results import SweepResult
from trainyard.sweeps.tables import print_results, write_results
from trainyard.units import format_seconds

configure = add_job_options


def run(arguments: Namespace) -> int:
    return show(open_job(arguments.run, arguments.context, arguments.namespace), arguments)


def show(job: JobHandle, arguments: Namespace) -> int:
    status = job.status
    if isinstance(status, SweepResult) and job.sees_folder and not status.under_way:
        with suppress(OSError):  # a sweep that was killed left none; another user's folder cannot take them
            write_results(status, SweepFolder(job.directory))
    if arguments.json:
        print_json(status.to_json())
    elif isinstance(status, SweepResult):
        print_results(status, sys.stdout)
    else:
        print("\n".join(f"{name:10} {text}" for name, text in _rows(status) if text))
    return 0


def _rows(status: RunStatus) -> list[tuple[str, object]]:
    return [
        ("run", status.dir),
        ("state", ", ".join(filter(None, (status.state, status.detail)))),
        ("step", status.steps and f"{status.step} of {status.steps}"),
        ("loss", status.loss is not None and f"{status.loss:.4f}"),
        ("held out", status.eval_loss is not None and f"{status.eval_loss:.4f} at step {status.eval_step}"),
        ("speed", status.tokens_per_second and f"{status.tokens_per_second:,.0f} tokens/s"),
        ("time left", status.seconds_left and f"about {format_seconds(status.seconds_left)}"),
        ("job", status.job),
        ("restarts", status.restarts),
        ("error", status.error),
    ]

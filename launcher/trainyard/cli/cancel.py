import sys
from argparse import ArgumentParser, Namespace

from trainyard.cli import status
from trainyard.jobs.in_folder import open_job


def configure(parser: ArgumentParser) -> None:
    status.configure(parser)
    parser.add_argument("--now", action="store_true", help="do not wait for a checkpoint")


def run(arguments: Namespace) -> int:
    def say_so() -> None:
        if not arguments.now:
            print("Waiting for the checkpoint. With --now it would not wait.", file=sys.stderr, flush=True)

    job = open_job(arguments.run, arguments.context, arguments.namespace)
    job.cancel(arguments.now, say_so)
    return status.show(job, arguments)

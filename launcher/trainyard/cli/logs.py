import time
from argparse import ArgumentParser, Namespace

from trainyard.cli.options import add_job_options, print_json
from trainyard.errors import Refused
from trainyard.jobs.handle import JobHandle, Logs
from trainyard.jobs.in_folder import open_job

LOOK_SECONDS = 4  # how a job stands is asked less often than its logs are read, as that may ask a scheduler


def configure(parser: ArgumentParser) -> None:
    add_job_options(parser)
    parser.add_argument("--rank", type=int, help="only this rank's log")
    parser.add_argument("--lines", "-n", type=int, default=20, help="from the end of each log (default 20)")
    parser.add_argument("--follow", "-f", action="store_true", help="go on printing until the run ends")


def run(arguments: Namespace) -> int:
    if arguments.lines < 1:
        raise Refused("--lines must be at least 1.")
    if arguments.json and arguments.follow:
        raise Refused("--json prints one document, so it cannot --follow. Leave one of them out.")
    job = open_job(arguments.run, arguments.context, arguments.namespace)
    logs = job.logs(arguments.rank)
    tails = logs.tails(arguments.lines)
    if arguments.json:
        print_json({"logs": tails})
        return 0
    for name, lines in tails.items():
        print(f"==> {name} <==", *lines, "", sep="\n", flush=True)
    if remark := logs.remark(bool(tails)):
        print(remark)
    elif not (tails or arguments.follow):
        print("Nothing has been logged.")
    if arguments.follow:
        _follow(job, logs)
    return 0


def _follow(job: JobHandle, logs: Logs) -> None:
    current, looked_at = None, time.monotonic()
    while True:
        has_ended = not job.status.under_way  # asked first, so that no last line is missed
        for name, text in logs.news().items():
            if name != current:
                print(f"\n==> {name} <==")
            print(text, end="", flush=True)
            current = name
        if has_ended:
            return
        time.sleep(logs.poll_seconds)
        if job.seems_ended() or time.monotonic() - looked_at > LOOK_SECONDS:
            job.refresh()
            looked_at = time.monotonic()

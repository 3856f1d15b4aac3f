import sys
from argparse import ArgumentParser, Namespace

from trainyard.cli.options import add_config_options, make_checker, print_json
from trainyard.errors import Refused
from trainyard.jobs.handle import remote_scheduler
from trainyard.jobs.sweep import goes_remote, launch_sweep
from trainyard.launch.output import best_effort_output
from trainyard.sweeps.grammar import MAX_POINTS
from trainyard.sweeps.points import check_sweep
from trainyard.sweeps.tables import check_text

EXAMPLES = f"""A sweep holds at most {MAX_POINTS:,} points. With the same run.dir again, it runs what is unfinished.

examples:
  trainyard sweep optimizer.lr=1e-4,3e-4 sharding.stage=1,2,3 cluster.procs_per_node=2
  trainyard sweep 'optimizer=glob(*)' 'train.seed=range(3)' sweep.concurrency=4
  trainyard sweep 'optimizer.lr=tag(log,interval(1e-5,1e-2))' sweep.trials=20
  trainyard sweep optimizer.lr=1e-5,1e-4,1e-3,1e-2 sweep.prune=halving"""


def configure(parser: ArgumentParser) -> None:
    add_config_options(parser)
    parser.add_argument("--dry-run", action="store_true", help="check every point, and start none")
    parser.add_argument("--wait", action="store_true", help="follow a queued sweep to its end")
    parser.epilog = EXAMPLES


def run(arguments: Namespace) -> int:
    if arguments.cfg:
        raise Refused("--cfg prints one config. Give one point's overrides to `trainyard check --cfg job`.")
    stream = sys.stderr if arguments.json else sys.stdout
    checker = make_checker(arguments, launching=not arguments.dry_run)
    check = check_sweep(checker, arguments.overrides)
    is_described = arguments.dry_run and goes_remote(check, checker)
    manifest = remote_scheduler().describe_sweep(check, checker) if is_described else None
    if arguments.dry_run or not check.ok:
        if arguments.json:
            print_json(check.to_json())
        else:
            if manifest:
                print(manifest, end="\n\n")
            print(check_text(check, checker), "Nothing was started.", sep="\n")
        return 0 if check.ok else Refused.exit_code
    print(check_text(check, checker), file=stream, flush=True)
    result = launch_sweep(check, checker, stream, arguments.wait)
    if arguments.json:
        skipped = [point.to_json() for point in check.points if point.errors or point.same_as]
        with best_effort_output():
            print_json(result.to_json() | {"skipped": skipped})
    return result.exit_code

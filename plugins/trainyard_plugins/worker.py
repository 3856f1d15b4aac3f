"""One rank's process: its log, its signals, and a note of why it failed.

An agent starts it, or torchrun does: `torchrun -m trainyard_plugins.worker RUN`.
"""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import NoReturn

from trainyard.errors import TrainyardError
from trainyard.registry import load_plugin
from trainyard.resolver.plan import Plan
from trainyard.runs.failures import Blame, record_failure
from trainyard.runs.folder import RunFolder
from trainyard.runs.supervisor import STOP_SIGNALS

TRAINING = "trainyard_plugins.session:train"
# Long enough for the agent to see the rank that really failed end first.
LINGER_SECONDS = 1.0
_PEER_ERRORS = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "NCCL communicator was aborted")


def choose_device(plan: Plan) -> None:
    """Before DeepSpeed is imported, which would otherwise take any GPU that it finds."""
    os.environ["DS_ACCELERATOR"] = plan.device


def main(directory: str, job: str = TRAINING) -> None:
    folder, rank = RunFolder(directory), int(os.environ["RANK"])
    signalled = threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: signalled.set())
    _write_output_to_log(folder, rank)
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    try:
        plan = Plan.load(folder.plan)
        choose_device(plan)
        with suppress(OSError):  # on a node without it, only relative paths will fail, and they say so
            os.chdir(plan.working_dir)

        import torch.distributed as dist

        from trainyard_plugins.mesh import join_process_group

        join_process_group(plan.device)
        load_plugin("jobs", job, job)(plan, folder, lambda: signalled.is_set() or folder.stop_request.exists())
        dist.barrier()
        dist.destroy_process_group()
    except BaseException as error:
        _exit(_report(error, folder, rank))


def _write_output_to_log(folder: RunFolder, rank: int) -> None:
    folder.logs.mkdir(exist_ok=True)
    with folder.rank_log(rank).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _report(error: BaseException, folder: RunFolder, rank: int) -> int:
    traceback.print_exc()
    lost_peer = isinstance(error, RuntimeError) and any(text in str(error) for text in _PEER_ERRORS)
    if isinstance(error, TrainyardError):
        message, exit_code = str(error), error.exit_code
    else:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message, exit_code = (
            f"Rank {rank} failed with {type(error).__name__}: {error}\n"
            f"  in {frame.name}, {frame.filename}:{frame.lineno}\n  Its log: {folder.rank_log(rank)}",
            1,
        )
    with suppress(OSError):
        record_failure(folder, f"rank-{rank}", Blame.LOST_PEER if lost_peer else Blame.RAISED, message, exit_code)
    if lost_peer:
        time.sleep(LINGER_SECONDS)
    return exit_code


def _exit(code: int) -> NoReturn:
    """Without the interpreter's shutdown, which waits for threads that may be stuck in a collective."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])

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
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from trainyard.errors import TrainyardError
from trainyard.plan import Plan
from trainyard.redaction import RedactedStream
from trainyard.registry import load_plugin
from trainyard.runs.failures import Blame, Cause, record_failure
from trainyard.runs.folder import RunFolder
from trainyard.runs.signals import STOP_SIGNALS
from trainyard_plugins.process.out_of_memory import describe_out_of_memory, is_out_of_memory
from trainyard_plugins.process.preflight import join_and_all_reduce
from trainyard_plugins.process.start_up import import_ahead

TRAINING = "trainyard_plugins.training.job:train"
# Long enough for the agent to see the rank that really failed end first.
LINGER_SECONDS = 1.0
_PEER_ERRORS = (
    "Connection closed by peer",
    "Connection reset by peer",
    "Broken pipe",
    "Timed out waiting",
    "NCCL communicator was aborted",
    "remote process exited",
)


def choose_device(plan: Plan) -> None:
    """Tells DeepSpeed the device. Call it before DeepSpeed is imported, which would take any GPU that it finds."""
    os.environ["DS_ACCELERATOR"] = plan.device


def main(directory: str, job: str, work_done: Path) -> None:
    folder, rank = RunFolder(directory), int(os.environ["RANK"])
    try:
        run_rank(folder, rank, job, work_done.touch)
    except BaseException as error:
        fail(error, folder, rank)


def run_rank(folder: RunFolder, rank: int, job: str, on_done: Callable[[], None] = lambda: None) -> None:
    """Runs one rank. `on_done` is called once all have finished their work, after which nothing can fail the run."""
    signalled = threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: signalled.set())
    write_output_to(folder.rank_log(rank))
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    plan = Plan.load(folder.plan)
    choose_device(plan)
    with suppress(OSError):  # on a node without it, only relative paths will fail, and they say so
        os.chdir(plan.working_dir)

    import torch.distributed as dist

    from trainyard_plugins.process.watchdog import Watchdog

    join_and_all_reduce(plan, lambda error: fail(error, folder, rank))
    watchdog = Watchdog(plan, folder, rank)
    import_ahead([])

    def wants_to_stop() -> bool:
        return signalled.is_set() or folder.stop_request.exists()

    load_plugin("jobs", job, job)(plan, folder, wants_to_stop)
    dist.barrier()
    on_done()
    dist.destroy_process_group()
    watchdog.close()


def write_output_to(log: Path) -> None:
    log.parent.mkdir(exist_ok=True)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()
    if not isinstance(sys.stdout, RedactedStream):  # a rank may be a fork of its agent
        sys.stdout, sys.stderr = RedactedStream(sys.stdout), RedactedStream(sys.stderr)


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def lost_a_peer(error: BaseException) -> bool:
    is_torchs = isinstance(error, RuntimeError) or isinstance(error.__cause__, RuntimeError)
    return type(error).__name__ == "DistNetworkError" or (is_torchs and any(t in str(error) for t in _PEER_ERRORS))


def cause_of(error: BaseException) -> Cause | None:
    if is_out_of_memory(error):
        return Cause.MEMORY
    is_compilers = type(error).__module__.startswith(("torch._dynamo", "torch._inductor", "triton"))
    return Cause.COMPILER if is_compilers else None


def describe(error: BaseException, folder: RunFolder, rank: int) -> tuple[str, int]:
    """Returns the message for the user, and the exit code."""
    if isinstance(error, TrainyardError):
        return str(error), error.exit_code
    if is_out_of_memory(error):
        return describe_out_of_memory(error, Plan.load(folder.plan), folder, rank), 1
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"Rank {rank} failed with {type(error).__name__}: {error}\n"
        f"  in {frame.name}, {frame.filename}:{frame.lineno}\n  Its log: {folder.rank_log(rank)}"
    ), 1


def fail(error: BaseException, folder: RunFolder, rank: int) -> NoReturn:
    message, exit_code = describe(error, folder, rank)
    blame = Blame.LOST_PEER if lost_a_peer(error) else Blame.RAISED
    with suppress(OSError):
        record_failure(folder, f"rank-{rank}", blame, message, exit_code, cause_of(error))
    with suppress(OSError):
        traceback.print_exception(error)
    if blame is Blame.LOST_PEER:
        time.sleep(LINGER_SECONDS)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(exit_code)  # the interpreter's shutdown would wait for threads that may be stuck in a collective

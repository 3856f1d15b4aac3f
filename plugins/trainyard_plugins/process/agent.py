"""Starts one node's ranks through torch's elastic agent, and ends them when one ends or its input closes."""

import argparse
import logging
import os
import select
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from trainyard.errors import Refused, TrainyardError
from trainyard.host.cores import usable_cores
from trainyard.plan import Plan
from trainyard.runs.arrivals import current_start
from trainyard.runs.failures import REPORTED, Blame, describe_death, record_failure
from trainyard.runs.folder import RunFolder
from trainyard.runs.signals import STOP_SIGNALS
from trainyard.timers import timer
from trainyard_plugins.base.host_memory import reuse_pages
from trainyard_plugins.process import rank as worker
from trainyard_plugins.process.preflight import check_node
from trainyard_plugins.process.rendezvous import Rendezvous, wait_for
from trainyard_plugins.process.start_up import import_ahead, modules_of_a_rank

# Ranks end together. One that outlives another by this long is waiting for it in a collective.
GRACE_SECONDS = 3.0
EXIT_SECONDS = 60.0  # once the work is done, for freeing devices and pinned memory
WORK_DONE = "work-done"
FOLDER_SECONDS = timer("FOLDER", 10)  # for a network file system to show what the launcher has just written


def share_threads(ranks: int) -> None:
    """Sets the thread count, unless the user has. Call it before torch is imported."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // ranks)))
    # OpenMP's long spin makes a step many times slower as soon as anything else wants a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def _start_method(plan: Plan) -> str:
    """Chooses how ranks start. On CPU they are forked, to share one import; CUDA does not survive a fork."""
    if plan.device == "cuda" or sys.platform != "linux":
        return "spawn"
    import_ahead(modules_of_a_rank(plan))
    return "fork"


def _build_agent(
    plan: Plan, folder: RunFolder, job: str, rendezvous: Rendezvous, start_method: str, scratch: str
) -> Any:
    from torch.distributed.elastic.agent.server import WorkerSpec
    from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs

    # For a rank's death it would log a traceback of its own, and import torch._dynamo to format it: seconds.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").disabled = True
    spec = WorkerSpec(
        role="trainyard",
        local_world_size=plan.procs_per_node,
        rdzv_handler=rendezvous.handler(),
        entrypoint=worker.main,
        args=(str(folder.path), job, Path(scratch, WORK_DONE)),
        max_restarts=0,  # they belong to the launcher, or to Slurm
        monitor_interval=0.05,
        master_addr=rendezvous.address,
        master_port=rendezvous.port,
    )
    return LocalElasticAgent(spec, DefaultLogsSpecs(scratch), start_method=start_method)


def _ranks(agent: Any) -> list[int]:
    return [member.id for member in agent.get_worker_group().workers if member.id]


def _kill(pids: list[int]) -> None:
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.ppid() == os.getpid():
                process.kill()


def _is_running(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _end_stragglers(agent: Any, work_done: Path) -> None:
    """Kills the ranks that linger once one has ended. SIGTERM would only ask them for a checkpoint."""
    while all(map(_is_running, _ranks(agent))):
        time.sleep(0.1)
    time.sleep(EXIT_SECONDS if work_done.exists() else GRACE_SECONDS)
    _kill(_ranks(agent))


def _end_with_launcher(silence_seconds: float | None) -> None:
    while select.select([sys.stdin], [], [], silence_seconds)[0] and os.read(sys.stdin.fileno(), 4096):
        pass
    _end_everything()


def _end_when_replaced(folder: RunFolder, start: str) -> None:
    """Ends this node once a newer start exists. Cut off from its launcher, it must not write beside its successor."""
    while current_start(folder) in (start, None):
        time.sleep(1)
    _end_everything()


def _end_everything() -> NoReturn:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(1)


def _run_ranks(folder: RunFolder, start: str, node: int, job: str) -> bool:
    """Runs this node's ranks, and says whether all of them succeeded."""
    plan = Plan.load(folder.plan)
    check_node(plan, folder)
    worker.choose_device(plan)
    share_threads(plan.procs_per_node)
    reuse_pages()
    start_method = _start_method(plan)
    rendezvous = Rendezvous(plan.config.cluster, folder, start, node)
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=folder.logs, ignore_cleanup_errors=True) as scratch:
        agent = _build_agent(plan, folder, job, rendezvous, start_method, scratch)
        work_done = Path(scratch, WORK_DONE)
        threading.Thread(target=_end_stragglers, args=(agent, work_done), daemon=True).start()
        result = agent.run()
        if work_done.exists():
            return True
    for rank, failure in result.failures.items():
        if not (folder.logs / f"failure-rank-{rank}.json").exists():
            record_failure(folder, f"rank-{rank}", Blame.DIED, describe_death(folder, rank, failure.exitcode))
    return not result.is_failed()


def main(directory: str, start: str, job: str, silence: float | None) -> int:
    folder, node = RunFolder(directory), int(os.environ.get("TRAINYARD_NODE") or os.environ["SLURM_PROCID"])
    threading.Thread(target=_end_with_launcher, args=(silence,), daemon=True).start()
    # A signal asks for a checkpoint. torch's agent would end the ranks on any that it is left to handle.
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGQUIT"
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: folder.stop_request.touch())
    if not wait_for(lambda: current_start(folder) == start, FOLDER_SECONDS):
        unseen = f"Node {socket.gethostname()} does not see the run folder {directory!r}"
        print(f"error: {unseen}. Set run.dir to a folder that all nodes share.", flush=True)
        return Refused.exit_code
    threading.Thread(target=_end_when_replaced, args=(folder, start), daemon=True).start()
    worker.write_output_to(folder.agent_log(node))
    try:
        return 0 if _run_ranks(folder, start, node, job) else REPORTED
    except TrainyardError as error:
        record_failure(folder, f"node-{node}", Blame.RAISED, str(error), error.exit_code)
    except Exception as error:
        traceback.print_exc()
        said = f"The agent on {socket.gethostname()} failed with {type(error).__name__}: {error}"
        blame = Blame.LOST_PEER if worker.lost_a_peer(error) else Blame.RAISED
        record_failure(folder, f"node-{node}", blame, f"{said}\n  Its log: {folder.agent_log(node)}")
    return REPORTED


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("start", help="the name that the launcher gave this start")
    parser.add_argument("--job", default=worker.TRAINING)
    parser.add_argument("--silence", type=float, help="end after this many seconds without input")
    os._exit(main(**vars(parser.parse_args())))  # torch takes most of a second to unload

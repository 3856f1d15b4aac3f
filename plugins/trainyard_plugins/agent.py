"""Starts one node's ranks through torch's elastic agent, and ends them when one ends or its input closes."""

import gc
import importlib
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from typing import Any

import psutil

from trainyard.resolver.plan import Plan
from trainyard.runs.failures import Blame, describe_death, record_failure
from trainyard.runs.folder import RunFolder
from trainyard.runs.supervisor import STOP_SIGNALS
from trainyard_plugins import worker

# Ranks end together. One that outlives another by this long is waiting for it in a collective.
GRACE_SECONDS = 3.0


def share_threads(ranks: int) -> None:
    """Before torch is imported. A count that the user has set is kept."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, min(cores, psutil.cpu_count(logical=False) or cores) // ranks)))
    # OpenMP's long spin makes a step many times slower as soon as anything else wants a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def _start_method(plan: Plan) -> str:
    """On CPU the ranks are forked, so that they share one import of everything. CUDA does not survive a fork."""
    if plan.device == "cuda" or sys.platform != "linux":
        return "spawn"
    modules = ["engines.engine", "session", *["models.hugging_face"] * (plan.config.model.kind == "hf")]
    for module in modules:
        with suppress(Exception):  # a worker meets the same error, and reports it
            importlib.import_module(f"trainyard_plugins.{module}")
    gc.freeze()
    return "fork"


def _build_agent(plan: Plan, folder: RunFolder, job: str, scratch: str) -> tuple[Any, Any]:
    from torch.distributed import TCPStore
    from torch.distributed.elastic.agent.server import WorkerSpec
    from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

    start_method = _start_method(plan)
    # The system picks the port, and the rendezvous shares this server: there is no race for it.
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, multi_tenant=True)
    spec = WorkerSpec(
        role="trainyard",
        local_world_size=plan.procs_per_node,
        rdzv_handler=StaticTCPRendezvous("127.0.0.1", store.port, 0, 1, "trainyard", timeout=600),
        entrypoint=worker.main,
        args=(str(folder.path), job),
        max_restarts=0,
        monitor_interval=0.05,
        master_addr="127.0.0.1",
        master_port=store.port,
    )
    return LocalElasticAgent(spec, DefaultLogsSpecs(scratch), start_method=start_method), store


def _ranks(agent: Any) -> list[int]:
    return [member.id for member in agent.get_worker_group().workers if member.id]


def _kill(pids: list[int]) -> None:
    for pid in pids:
        with suppress(psutil.Error):
            if (process := psutil.Process(pid)).ppid() == os.getpid():
                process.kill()


def _is_running(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _end_stragglers(agent: Any) -> None:
    """The agent's own SIGTERM would only ask them for a checkpoint."""
    while all(map(_is_running, _ranks(agent))):
        time.sleep(0.1)
    time.sleep(GRACE_SECONDS)
    _kill(_ranks(agent))


def _end_with_launcher() -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(1)


def main(directory: str, job: str = worker.TRAINING) -> int:
    folder = RunFolder(directory)
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    # A signal asks for a checkpoint. torch's agent would end the ranks on any that it is left to handle.
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGQUIT"
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: folder.stop_request.touch())
    plan = Plan.load(folder.plan)
    worker.choose_device(plan)
    share_threads(plan.procs_per_node)
    if sys.platform == "linux":  # the host name may resolve to an address that cannot be reached
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory(prefix="agent-", dir=folder.logs) as scratch:
        agent, _store = _build_agent(plan, folder, job, scratch)
        threading.Thread(target=_end_stragglers, args=(agent,), daemon=True).start()
        result = agent.run()
    for rank, failure in result.failures.items():
        if not (folder.logs / f"failure-rank-{rank}.json").exists():
            record_failure(folder, f"rank-{rank}", Blame.DIED, describe_death(folder, rank, failure.exitcode))
    return int(result.is_failed())


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # torch takes most of a second to unload

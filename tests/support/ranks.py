"""Runs a function on real gloo ranks. The processes are kept, so that a case takes about a second."""

import atexit
import gc
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

HANG_SECONDS = 240
CALLS_PER_POOL = 100  # hooks keep part of every engine alive
PRELOADED = ["tests.support.preload"]

_pools = {}


class RankFailed(AssertionError):
    pass


def _serve(rank, world, folder, connection, environment):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    with Path(folder, f"{rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world)
    while True:
        try:
            directory, function, arguments = connection.recv()
        except EOFError:
            os._exit(0)
        try:
            os.chdir(directory)
            answer = (True, function(*arguments))
            dist.barrier()
        except BaseException:
            answer = (False, traceback.format_exc())
        connection.send_bytes(pickle.dumps(answer))  # by value: torch's own pickling shares memory
        del answer, arguments
        gc.collect()
        gc.freeze()  # stage 3 runs several full collections as it starts


class _Pool:
    def __init__(self, world):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.folder, self.calls = tempfile.TemporaryDirectory(), 0
        self.connections, self.processes = [], []
        for rank in range(world):
            ours, theirs = context.Pipe()
            arguments = (rank, world, self.folder.name, theirs, {**os.environ, "DS_ACCELERATOR": "cpu"})
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.connections.append(ours)

    def call(self, function, arguments):
        self.calls += 1
        for connection in self.connections:
            connection.send_bytes(pickle.dumps((Path.cwd(), function, arguments)))
        results, deadline = {}, time.monotonic() + HANG_SECONDS
        while waiting := [c for rank, c in enumerate(self.connections) if rank not in results]:
            if not (ready := wait(waiting, deadline - time.monotonic())):
                raise RankFailed(f"The ranks hang; only {sorted(results)} answered.")
            rank = self.connections.index(ready[0])
            try:
                succeeded, results[rank] = ready[0].recv()
            except (EOFError, ConnectionError):
                log = Path(self.folder.name, f"{rank}.log").read_text()
                raise RankFailed(f"Rank {rank} died:\n{log[-2000:]}") from None
            if not succeeded:
                raise RankFailed(f"Rank {rank}:\n{results[rank]}")
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def on_ranks(world, function, *arguments):
    """Each rank's result of the module-level `function`. Raises RankFailed for an error, a crash or a hang."""
    if world in _pools and _pools[world].calls >= CALLS_PER_POOL:
        _pools.pop(world).close()
    if world not in _pools:
        _pools[world] = _Pool(world)
    try:
        return _pools[world].call(function, arguments)
    except BaseException:
        _pools.pop(world).close()
        raise


@atexit.register
def close_pools():
    while _pools:
        _pools.popitem()[1].close()

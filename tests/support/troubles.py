"""A user's own code that is slow, loses a weight, or limits the memory."""

import os
import resource
import time

import psutil
import torch

from trainyard_plugins.base.callback import Callback


class SlowLastRank(Callback):
    def after_step(self, record):
        if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            time.sleep(0.25)


class SlowEvaluationAndSaving(Callback):
    """Each takes longer than a hang timeout of 4 s."""

    def start(self, run):
        from trainyard_plugins.checkpoints import writer

        save_file = writer.save_file
        writer.save_file = lambda *arguments: (time.sleep(6), save_file(*arguments))
        run.network.register_forward_hook(lambda network, *_: time.sleep(0 if network.training else 1))


class Careless(Callback):
    def start(self, run):
        print("logging in with", os.environ["MY_TOKEN"])
        raise ConnectionError(f"the server refused {os.environ['MY_TOKEN']}")


class LoseAWeight(Callback):
    """In a row that no sample reads, so that neither the loss nor the gradient shows it."""

    def start(self, run):
        self.network = run.network

    def before_step(self, step):
        if step == 2:
            next(self.network.parameters()).detach()[0, 0] = torch.inf


class LittleMemory(Callback):
    """Once the process has what it needs besides tensors, it may take only 600 MB more."""

    def start(self, run):
        torch.ones(64, 64).sum().item()
        limit = psutil.Process().memory_info().vms + 600_000_000
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


class NoRoomFromStep4(Callback):
    """From then on, the last rank has room for three sequences at once."""

    def start(self, run):
        self.is_short = run.plan.batch.micro_size > 3 and run.rank == run.plan.world_size - 1

    def before_step(self, step):
        if step >= 4 and self.is_short:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 is full.")

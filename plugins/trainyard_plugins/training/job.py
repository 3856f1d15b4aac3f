"""What a rank does once it has joined the others: resume or start, train, save."""

import gc
import sys
from collections.abc import Callable
from contextlib import nullcontext

from trainyard.plan import Plan
from trainyard.runs import journal
from trainyard.runs.folder import RunFolder
from trainyard.runs.skips import read_skips
from trainyard_plugins.base.callback import RunContext
from trainyard_plugins.base.mesh import build_mesh
from trainyard_plugins.checkpoints.resume import newest_intact
from trainyard_plugins.training.callbacks import run_callbacks
from trainyard_plugins.training.callbacks.sending import owning_the_store
from trainyard_plugins.training.loop import fit
from trainyard_plugins.training.trainer import Trainer


def train(plan: Plan, folder: RunFolder, wants_to_stop: Callable[[], bool]) -> None:
    mesh = build_mesh(plan.parallel, plan.device)

    def say(message: str, prefix: str = "") -> None:
        print(message, file=sys.stderr)
        if mesh.world.rank == 0:
            journal.append(folder.events, {"message": prefix + message})

    def notify(message: str) -> None:
        say(message, "warning: ")

    holds_lease = plan.config.checkpoint.store and mesh.world.rank == 0
    with owning_the_store(plan, folder, say) if holds_lease else nullcontext() as store:
        trainer = Trainer(plan, newest_intact(folder.checkpoints, mesh.host, notify), notify)
        trainer.source.skip(mesh.host.gather(read_skips(folder, plan))[0])
        if not trainer.prepare(folder.path, say, wants_to_stop=wants_to_stop):
            return
        gc.collect()
        gc.freeze()  # later collections would walk all of torch again, on each rank at another step
        callbacks = run_callbacks(trainer, folder, store, notify)
        context = RunContext(plan, folder.path, mesh.world.rank, trainer.steps_done, trainer.blueprint.network)
        for callback in callbacks:
            callback.start(context)
        fit(trainer, callbacks, wants_to_stop)
        trainer.source.close()

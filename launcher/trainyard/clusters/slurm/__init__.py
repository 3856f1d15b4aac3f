"""One agent on each node of a Slurm allocation: the user's own, or that of a batch job of ours."""

import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from trainyard.clusters import Job
from trainyard.clusters.agents import GRACE_SECONDS, Carrier, agent_command, run_agents
from trainyard.clusters.scheduler import Scheduler
from trainyard.clusters.slurm import queue
from trainyard.host.cluster import allocated_nodes
from trainyard.plan import Plan
from trainyard.runs.arrivals import new_start
from trainyard.runs.folder import RunFolder

POINTS_VARIABLE = "TRAINYARD_POINTS"
# An allocation that was made for a task a rank would confine a node's one agent to one rank's share,
# or make srun refuse the step. These are the beginnings of the variables through which srun would inherit that.
_PER_TASK = (
    "SLURM_CPUS_PER_",
    "SRUN_CPUS_PER_",
    "SLURM_NTASKS_PER_",
    "SLURM_TRES_PER_TASK",
    "SLURM_GPUS_PER_",
    "SLURM_CPU_BIND",
    "SLURM_GPU_BIND",
    "SLURM_MEM_BIND",
    "SLURM_TRES_BIND",
    "SLURM_DISTRIBUTION",
    "SLURM_EXACT",
)
_FOR_THE_WHOLE_JOB = ("SLURM_GPUS", "SLURM_GRES")


def _gpu_options(plan: Plan) -> list[str]:
    """Returns srun's options for GPUs. A step without them inherits the job's request, such as one for each task."""
    if not any(name.startswith("SLURM_") and "GPU" in name for name in os.environ):
        return []  # Slurm may not manage this cluster's GPUs, and would then refuse the option
    return [f"--gres=gpu:{plan.procs_per_node}" if plan.device == "cuda" else "--gres=none"]


class SlurmCluster(Scheduler):
    name = "Slurm"
    describe = staticmethod(queue.script_of)
    submit = staticmethod(queue.submit)
    longest_array = staticmethod(queue.longest_array)
    look_up = staticmethod(queue.look_up)
    cancel = staticmethod(queue.cancel)

    def goes_to_queue(self, plan: Plan) -> bool:
        # The batch script names this class, so a user's subclass of it always starts its agents directly.
        return plan.config.cluster.kind == "slurm" and allocated_nodes() is None

    def submit_array(
        self, plan: Plan, folder: Path, log: Path, points: Sequence[str], concurrency: int, after: str | None
    ) -> tuple[str, list[str]]:
        options = [f"--array=0-{len(points) - 1}%{concurrency}"]
        if after:
            options.append(f"--dependency=afterany:{after}")
        array = queue.submit(plan, folder, log, options, **{POINTS_VARIABLE: ",".join(points)})
        return array, [f"{array}_{index}" for index in range(len(points))]

    def own_point(self) -> str | None:
        if POINTS_VARIABLE not in os.environ:
            return None
        points = os.environ.pop(POINTS_VARIABLE).split(",")
        return points[int(os.environ["SLURM_ARRAY_TASK_ID"])]

    def requeue(self) -> None:
        queue.requeue(queue.own_job())

    def start(self, plan: Plan, folder: RunFolder) -> AbstractContextManager[Job]:
        cluster, start = plan.config.cluster, new_start(folder)
        srun = [
            "srun",
            f"--nodes={cluster.nodes}",
            f"--ntasks={cluster.nodes}",
            "--ntasks-per-node=1",
            "--whole",
            "--overlap",  # the user's shell may be a step itself
            "--export=ALL",
            "--kill-on-bad-exit=0",
            f"--wait={GRACE_SECONDS}",
            *_gpu_options(plan),
        ]
        step = Carrier(
            name="A node of the Slurm step",
            nodes=range(cluster.nodes),
            command=[*srun, *agent_command(cluster.python or sys.executable, folder, start)],
            environment=cluster.env,
            without=(
                *(name for name in os.environ if name.startswith(_PER_TASK)),
                *_FOR_THE_WHOLE_JOB,
                "TRAINYARD_NODE",
            ),
        )
        return run_agents(folder, start, [step])

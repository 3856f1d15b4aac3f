"""One agent on each node of a Slurm allocation: the user's own, or that of a batch job of ours."""

import sys
from contextlib import AbstractContextManager

from trainyard.clusters import Job
from trainyard.clusters.agents import GRACE_SECONDS, Carrier, agent_command, run_agents
from trainyard.resolver.facts.cluster import allocated_nodes
from trainyard.resolver.plan import Plan
from trainyard.runs.arrivals import new_start
from trainyard.runs.folder import RunFolder

# An allocation that was made for a task a rank would confine a node's one agent to one rank's share.
_PER_TASK = (
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_CPU_BIND",
)


def goes_to_queue(plan: Plan) -> bool:
    return plan.config.cluster.kind == "slurm" and allocated_nodes() is None


class SlurmCluster:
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
        ]
        step = Carrier(
            name="A node of the Slurm step",
            nodes=range(cluster.nodes),
            command=[*srun, *agent_command(cluster.python or sys.executable, folder, start)],
            environment=cluster.env,
            without=(*_PER_TASK, "TRAINYARD_NODE"),
        )
        return run_agents(folder, start, [step])

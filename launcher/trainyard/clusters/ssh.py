"""One agent on each host, through the ssh program, so that the user's keys and ~/.ssh/config apply."""

import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager

from trainyard.clusters import Job
from trainyard.clusters.agents import Carrier, agent_command, run_agents
from trainyard.config.interpolation import Interpolator
from trainyard.host.cluster import host_names
from trainyard.host.objects import VARIABLES as STORE_VARIABLES
from trainyard.host.objects import store_urls
from trainyard.plan import Plan
from trainyard.runs.arrivals import new_start
from trainyard.runs.folder import RunFolder
from trainyard.timers import timer

SILENCE_SECONDS = timer("SSH_SILENCE", 30)  # after which an agent takes its launcher for gone
FORWARDED = ("NCCL_", "TORCH_NCCL_", "GLOO_", "OMP_", "HF_", "HUGGINGFACE_", "WANDB_", "MLFLOW_", "PYTHONPATH")
FORWARDED_OWN = ("TRAINYARD_CACHE", "TRAINYARD_TIMER_")
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=20",
    f"ServerAliveInterval={SILENCE_SECONDS // 6}",
    "ServerAliveCountMax=4",
)
# The script comes through standard input, so no path or secret is on a command line or meets the login shell.
_READ_SCRIPT = """exec bash -c 'IFS= read -r -d "" script && eval "$script"'"""


class SshCluster:
    def __init__(self, hosts: Sequence[str] = ()) -> None:
        """`hosts` narrows the config's hosts, for a sweep that shares them out."""
        self.hosts = hosts

    def start(self, plan: Plan, folder: RunFolder) -> AbstractContextManager[Job]:
        cluster, start = plan.config.cluster, new_start(folder)
        # The user's options come first, as ssh keeps the first value that it gets.
        ssh = ["ssh", *cluster.ssh_options, "-T", *(f"-o{option}" for option in _OPTIONS), "--"]
        agent = agent_command(cluster.python or sys.executable, folder, start, f"--silence={SILENCE_SECONDS}")
        environment = _environment(plan)
        carriers = [
            Carrier(
                name=f"Host {host}",
                nodes=[node],
                command=[*ssh, host, _READ_SCRIPT],
                first_input=_script(plan, {**environment, "TRAINYARD_NODE": str(node)}, agent),
            )
            for node, host in enumerate((self.hosts or host_names(cluster))[: cluster.nodes])
        ]
        return run_agents(folder, start, carriers)


def _environment(plan: Plan) -> dict[str, str]:
    interpolator = Interpolator(plan.stored_config(), literal=lambda name: name not in plan.references)
    for name in plan.references:
        interpolator.resolve(name)
    referenced = set().union(*interpolator.from_environment.values())
    forwarded = FORWARDED + FORWARDED_OWN + (STORE_VARIABLES if store_urls(plan.config) else ())
    wanted = (name for name in os.environ if name in referenced or name.startswith(forwarded))
    return {**{name: os.environ[name] for name in wanted if name.isidentifier()}, **plan.config.cluster.env}


def _script(plan: Plan, environment: dict[str, str], agent: list[str]) -> bytes:
    lines = [
        *(f"export {name}={shlex.quote(value)}" for name, value in environment.items()),
        f"cd {shlex.quote(plan.working_dir)}",
        "set -e",
        "{ :",
        *plan.config.cluster.setup,
        "} </dev/null",
        f"exec {shlex.join(agent)}",
    ]
    return os.fsencode("\n".join(lines)) + b"\0"

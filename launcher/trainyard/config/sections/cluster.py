from dataclasses import dataclass
from typing import Literal

from trainyard.config.keys import LAYOUT, OPERATIONAL, Needs, key

LEAST_SAVE_AHEAD_SECONDS = 120  # of a derived time
REMOTE_KIND = "kubernetes"  # the cluster whose jobs are found by their folder's name, without seeing it

SLURM = Needs("cluster=slurm", lambda c: c.cluster.kind == "slurm")
SLURM_GPUS = Needs("cluster=slurm with GPUs", lambda c: c.cluster.kind == "slurm" and c.cluster.device != "cpu")
KUBERNETES = Needs("cluster=kubernetes", lambda c: c.cluster.kind == "kubernetes")
QUEUED = Needs("cluster=slurm or cluster=kubernetes", lambda c: c.cluster.kind in ("slurm", "kubernetes"))
SSH = Needs("cluster=ssh", lambda c: c.cluster.kind == "ssh")
REMOTE = Needs("cluster=slurm, kubernetes or ssh", lambda c: c.cluster.kind not in ("local", "torchrun"))
SUPERVISED = Needs("a cluster other than torchrun, which has --max-restarts", lambda c: c.cluster.kind != "torchrun")
OWN = Needs("cluster=own", lambda c: c.cluster.kind == "own")
NETWORK = Needs("more than one node", lambda c: c.cluster.nodes > 1)
OWN_RENDEZVOUS = Needs("several nodes on Slurm, Kubernetes or ssh", lambda c: NETWORK.holds(c) and REMOTE.holds(c))


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    """Where the ranks run."""

    kind: str = key("local", "local, slurm, kubernetes, ssh, torchrun, own, or an installed plugin.", OPERATIONAL)
    _target_: str | None = key(None, "The import path of your own cluster class, for cluster=own.", OPERATIONAL, OWN)
    nodes: int = key(1, "Machines. Over ssh the default is all hosts.", LAYOUT, at_least=1, at_most=100_000)
    procs_per_node: int | None = key(
        None,
        "Ranks on each machine. Unset: one for each slot or visible GPU, or as few as the parallel degrees allow.",
        LAYOUT,
        at_least=1,
        at_most=1024,
    )
    device: Literal["auto", "cpu", "cuda"] = key("auto", "auto is cuda where there is a GPU.", LAYOUT)
    gpu: str | None = key(None, "The kind of GPU, such as h100_80gb, for checks away from the cluster.", OPERATIONAL)
    network_gbit: float | None = key(
        None,
        "The network's speed for each GPU, for the estimates. Unset: that of the GPU's usual server.",
        OPERATIONAL,
        at_least=0.01,
        at_most=1e6,
    )
    gpu_hour_price: float | None = key(
        None,
        "What one GPU costs for an hour, in any currency, for the estimates.",
        OPERATIONAL,
        at_least=0,
        at_most=1e9,
    )
    env: dict[str, str] = key({}, "Environment variables for every rank.", LAYOUT)

    max_restarts: int = key(
        0, "How often a lost rank or node restarts the run from its checkpoint.", OPERATIONAL, SUPERVISED, at_least=0
    )
    hang_timeout_seconds: int = key(
        1800, "A rank that ends no step for this long logs its stack and exits.", OPERATIONAL, at_least=1, at_most=1e6
    )
    start_timeout_seconds: int = key(
        600, "How long the ranks may take to meet and complete an all-reduce.", OPERATIONAL, at_least=1, at_most=1e6
    )

    setup: tuple[str, ...] = key((), "Lines of bash that run before Python, such as module load.", LAYOUT, REMOTE)
    python: str | None = key(None, "The interpreter on the nodes. Unset: this one, or the image's.", LAYOUT, REMOTE)
    address: str | None = key(
        None, "Where the others reach the first node. Unset: the address of its name.", OPERATIONAL, OWN_RENDEZVOUS
    )
    port: int | None = key(
        None, "The port there. Unset: a free one.", OPERATIONAL, OWN_RENDEZVOUS, at_least=1, at_most=65535
    )
    interface: str | None = key(
        None, "The network interface for collectives. Unset: the one towards the first node.", LAYOUT, NETWORK
    )

    partition: str | None = key(None, "Slurm's --partition.", LAYOUT, SLURM)
    account: str | None = key(None, "Slurm's --account.", OPERATIONAL, SLURM)
    qos: str | None = key(None, "Slurm's --qos.", OPERATIONAL, SLURM)
    constraint: str | None = key(None, "Slurm's --constraint.", LAYOUT, SLURM)
    time: str | None = key(None, "Slurm's --time: minutes, H:MM:SS or D-H:MM:SS.", OPERATIONAL, SLURM)
    save_ahead_seconds: int | None = key(
        None,
        "The time to save before Slurm's time limit, or a pod's grace period. Unset: enough for two steps and a save.",
        OPERATIONAL,
        QUEUED,
        at_least=1,
        at_most=65535,
    )
    gpu_type: str | None = key(None, "Slurm's name for the GPUs, as in --gres=gpu:TYPE:8.", LAYOUT, SLURM_GPUS)
    cpus_per_rank: int | None = key(
        None, "CPUs to ask for with each rank. Unset: 4 with a GPU, else 1.", LAYOUT, QUEUED, at_least=1
    )
    sbatch: tuple[str, ...] = key((), "More sbatch options, each as --name or --name=value.", LAYOUT, SLURM)

    image: str | None = key(None, "The pods' image, which holds Trainyard.", LAYOUT, KUBERNETES)
    volume: str | None = key(None, "The PersistentVolumeClaim that every pod mounts.", OPERATIONAL, KUBERNETES)
    mount_path: str = key("/shared", "Where the pods mount it.", OPERATIONAL, KUBERNETES)
    context: str | None = key(None, "A context of your kubeconfig. Unset: the current one.", OPERATIONAL, KUBERNETES)
    namespace: str | None = key(None, "Unset: that of the context.", OPERATIONAL, KUBERNETES)
    memory_gib: int | None = key(None, "Of each pod. Unset: from the estimate.", OPERATIONAL, KUBERNETES, at_least=1)
    node_selector: tuple[str, ...] = key((), "Labels that the nodes must have, as NAME=VALUE.", LAYOUT, KUBERNETES)
    tolerations: tuple[str, ...] = key((), "Taints to tolerate, as KEY[=VALUE][:EFFECT].", OPERATIONAL, KUBERNETES)
    labels: tuple[str, ...] = key((), "For the Job and its pods, as NAME=VALUE.", OPERATIONAL, KUBERNETES)
    secrets: tuple[str, ...] = key(
        (), "Variables from Secrets, as VARIABLE=SECRET/KEY, or SECRET for all its keys.", OPERATIONAL, KUBERNETES
    )
    user: str | None = key(
        None, "Who the pods run as: UID or UID:GID. Unset: the image's user.", OPERATIONAL, KUBERNETES
    )
    network_policy: bool = key(True, "Lets only the job's own pods reach its ports.", OPERATIONAL, KUBERNETES)
    pod_wait_seconds: int = key(
        1800,
        "How long pods keep their GPUs while another is missing. Then the job ends.",
        OPERATIONAL,
        KUBERNETES,
        at_least=1,
        at_most=1e7,
    )
    pod_patch: str | None = key(None, "A YAML file with a part of a pod, to lay over ours.", LAYOUT, KUBERNETES)

    hosts: tuple[str, ...] = key((), "The machines, as ssh names them.", LAYOUT, SSH)
    hostfile: str | None = key(None, "A DeepSpeed hostfile, with lines of `HOST slots=N`.", LAYOUT, SSH)
    ssh_options: tuple[str, ...] = key((), "More arguments for ssh, such as [-p,2222].", OPERATIONAL, SSH)

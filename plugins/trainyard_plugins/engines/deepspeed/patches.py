"""Every change that is made to DeepSpeed as a whole."""

import importlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import deepspeed
from deepspeed.moe.layer import MoE
from deepspeed.runtime import compiler
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.pipe import schedule
from deepspeed.runtime.zero import stage3
from deepspeed.runtime.zero.config import ZERO_OPTIMIZATION
from deepspeed.utils import groups, set_z3_leaf_module, z3_leaf_parameter
from deepspeed.utils.timer import NoopTimer
from torch import nn

from trainyard.errors import Refused
from trainyard.versions import deepspeed_problem
from trainyard_plugins.base import direct_exchange
from trainyard_plugins.base.clock import communicating
from trainyard_plugins.base.mesh import Mesh, group_of
from trainyard_plugins.base.patching import patch, patched


class ModelParallelUnit:
    """Our mesh, in the Megatron interface that DeepSpeed asks for."""

    def __init__(self, mesh: Mesh) -> None:
        for kind, axis in (("model", mesh.tensor), ("tensor_model", mesh.tensor), ("data", mesh.shards)):
            for question, answer in (("group", axis.group), ("rank", axis.rank), ("world_size", axis.size)):
                setattr(self, f"get_{kind}_parallel_{question}", lambda answer=answer: answer)


class ExpertMarker(MoE):
    """ZeRO shards experts over their own group only if the model holds an MoE. This one computes nothing."""

    def __init__(self, experts: int) -> None:
        nn.Module.__init__(self)
        self.num_experts = experts

    def set_deepspeed_parallelism(self, *_: Any) -> None:
        """The groups are the mesh's."""


def expert_group_name(mesh: Mesh) -> str:
    return f"ep_size_{mesh.expert.size}"


def shard_among_its_holders(experts: Any, mesh: Mesh) -> None:
    """Marks a parameter as stage 3 marks the experts of DeepSpeed's AutoEP, whose mean is still over all ranks."""
    experts.ds_zero_partition_process_group = mesh.expert_shards.group
    experts.ds_zero_placement_family, experts.ds_zero_partition_group_name = "autoep_expert", expert_group_name(mesh)


def _import_muon_uncompiled() -> None:
    """ZeRO imports Muon in its first backward. Its decorators would load torch's compiler, which takes seconds."""
    with patched(compiler, "compile", lambda: lambda function: function, takes=""):
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")


def start_deepspeed(mesh: Mesh) -> None:
    """Joins DeepSpeed to the process group, and makes it forget any earlier engine's layout."""
    if problem := deepspeed_problem(deepspeed.__version__):
        raise Refused(problem)
    if mesh.device.type == "cpu":
        # An op for inference that takes over a minute to compile. The attribute `comm.torch` is torch itself.
        patch(importlib.import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None, takes="")
        patch(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True, takes="")  # torch runs fp16 on any CPU
    # DeepSpeed calls two collectives by their old names, which torch would note in the log at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
    _import_muon_uncompiled()
    deepspeed.init_distributed("nccl" if mesh.device.type == "cuda" else "gloo", auto_mpi_discovery=False)
    if mesh.device.type == "cpu":
        patch(deepspeed.comm.comm.cdb, "all_gather_function", direct_exchange.all_gather)
        patch(deepspeed.comm.comm.cdb, "reduce_scatter_function", direct_exchange.reduce_scatter)
    _time_collectives(deepspeed.comm.comm.cdb)
    patch(groups, "mpu", None)
    patch(groups, "mesh_device", None)
    for table, axis in (
        (groups._EXPERT_PARALLEL_GROUP, mesh.expert),
        (groups._EXPERT_DATA_PARALLEL_GROUP, mesh.expert_data),
    ):
        table.clear()
        if mesh.expert.size > 1:
            table[expert_group_name(mesh)] = axis.group


def _time_collectives(backend: Any) -> None:
    def timed(method: Any, *arguments: Any, **options: Any) -> Any:
        with communicating():
            return method(backend, *arguments, **options)

    for name in (
        "all_reduce",
        "reduce",
        "all_gather",
        "all_gather_into_tensor",
        "reduce_scatter_tensor",
        "send",
        "recv",
    ):
        patch(backend, name, partial(timed, getattr(type(backend), name)))


@contextmanager
def building_our_engine(gathered_whole: Sequence[nn.Module]) -> Iterator[None]:
    """Leaves DeepSpeed's ZeRO wrappers or none, in place of its five, and no broadcast of the weights.

    The other three wrappers exist for their steps, which we replace. Each rank reads its own weights,
    and a pipeline reuses the process groups that the mesh has made.

    Stage 3 puts no hook inside the modules in `gathered_whole`. Their gradients are still reduced one by
    one: DeepSpeed's hook for a whole module comes too early where no input needs a gradient, as under LoRA.
    """
    for module in gathered_whole:
        set_z3_leaf_module(module, True)

    def choose_wrapper(engine: Any, basic_optimizer: Any) -> str | None:
        return ZERO_OPTIMIZATION if engine.zero_optimization() else None

    def is_reduced_with_its_module(parameter: Any) -> bool:
        return z3_leaf_parameter(parameter) and parameter.ds_z3_leaf_module not in gathered_whole

    with (
        patched(DeepSpeedEngine, "_do_optimizer_sanity_check", choose_wrapper, takes="basic_optimizer"),
        patched(DeepSpeedEngine, "_broadcast_model", lambda engine: None, takes=""),
        patched(stage3, "z3_leaf_parameter", is_reduced_with_its_module, takes="model"),
        patched(deepspeed.comm, "new_group", lambda ranks: group_of(tuple(ranks), None), takes="ranks"),
    ):
        yield


def take_over_pipeline_step(engine: Any, reduce_tied: Callable[[], None]) -> None:
    """The pipeline engine keeps its schedule and its sends, and neither divides the loss nor steps."""
    backward_pass = engine._INSTRUCTION_MAP[schedule.BackwardPass]

    def backward(self: Any, buffer_id: int) -> None:
        if self.is_last_stage():
            DeepSpeedEngine.backward(self, self.loss, scale_wrt_gas=False)
            # Its graph would keep the micro-batch's input, and that input's gradient.
            self.loss = self.pipe_buffers["outputs"][buffer_id] = self.loss.detach()
        else:
            backward_pass(self, buffer_id)

    ours = {
        schedule.BackwardPass: backward,
        schedule.ReduceTiedGrads: lambda self: reduce_tied(),
        schedule.OptimizerStep: lambda self: None,
    }
    patch(engine, "_INSTRUCTION_MAP", engine._INSTRUCTION_MAP | ours)
    patch(engine, "timers", NoopTimer())  # reading one would make the host wait
    # The loss travels with the norm, in the step's one collective.
    patch(engine, "_aggregate_total_loss", lambda: None, takes="")


def before_last_reduction(engine: Any, callback: Callable[[], None]) -> None:
    """Calls back when a backward pass has ended, before DeepSpeed sends what is left in its buckets."""

    def call_then_reduce(**options: Any) -> None:
        callback()
        reduce(**options)

    reduce = patch(engine, "allreduce_gradients", call_then_reduce)


def never_divide_gradients(engine: Any) -> None:
    """With no wrapper, a hook on the model's output divides by the accumulation count whatever backward is told."""
    patch(engine, "_backward_prologue_per_tensor", lambda gradient: gradient, takes="grad")

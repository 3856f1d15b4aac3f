"""DeepSpeed moves the tensors, and our step updates them."""

import copy
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import Tensor, nn

from trainyard_plugins.base.batch import Batch
from trainyard_plugins.base.boxes import TensorSource
from trainyard_plugins.base.dtypes import DTYPES
from trainyard_plugins.engines.allocation import allocate
from trainyard_plugins.engines.blocks import wrap_blocks
from trainyard_plugins.engines.deepspeed import patches
from trainyard_plugins.engines.deepspeed.adapters.base import ZeroAdapter
from trainyard_plugins.engines.deepspeed.adapters.block_reduction import Stage3Buckets, Stage12Buckets, reduce_by_block
from trainyard_plugins.engines.deepspeed.adapters.stage0 import Stage0Adapter
from trainyard_plugins.engines.deepspeed.adapters.stage3 import Stage3Adapter
from trainyard_plugins.engines.deepspeed.adapters.stage12 import Stage12Adapter
from trainyard_plugins.engines.deepspeed.module import EngineModule, gathered_whole
from trainyard_plugins.engines.deepspeed.order_guard import OrderGuard
from trainyard_plugins.engines.deepspeed.regather import replayed_first
from trainyard_plugins.engines.protocol import Engine

ADAPTERS: dict[int, Any] = {0: Stage0Adapter, 1: Stage12Adapter, 2: Stage12Adapter, 3: Stage3Adapter}


class _ParameterGroups(torch.optim.Optimizer):
    """Tells DeepSpeed what to shard. It is never stepped, and skips the base class's import of torch's compiler."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self.param_groups, self.defaults, self.state = groups, {}, {}  # type: ignore[assignment]


class DeepSpeedEngine(Engine):
    def __post_init__(self, frozen: TensorSource) -> None:
        plan, mesh, blueprint, autocast = self.plan, self.mesh, self.blueprint, self.autocast
        self.placements = blueprint.placements
        # DeepSpeed wants an input. The module has the real batch.
        self.no_input = torch.zeros(1, dtype=torch.long, device=mesh.device)
        patches.start_deepspeed(mesh)
        stage, whole_blocks = plan.config.sharding.stage, gathered_whole(blueprint, plan)
        allocate(blueprint, frozen, plan, mesh, self._shard if stage == 3 else None)
        is_gathered_by_layer = stage == 3 and not whole_blocks
        wrap_blocks(
            blueprint.blocks, plan.config.train, autocast.applied, replayed_first if is_gathered_by_layer else None
        )
        self.module = EngineModule(blueprint, plan, mesh, autocast)
        with patches.building_our_engine(whole_blocks):
            self.deepspeed = self._initialize()
        patches.never_divide_gradients(self.deepspeed)
        self.state: ZeroAdapter = ADAPTERS[stage](self.deepspeed, plan, mesh)
        if stage == 3:
            reduce_by_block(Stage3Buckets(self.deepspeed.optimizer), whole_blocks)
        elif stage and plan.wait_for_reduction:
            reduce_by_block(Stage12Buckets(self.deepspeed.optimizer), whole_blocks)
        if mesh.pipe.size > 1:
            patches.take_over_pipeline_step(self.deepspeed, self._reduce_tied)
        self.guard = None
        order_matters = stage > 1 or (stage == 1 and plan.wait_for_reduction)
        if order_matters and mesh.shards.size > 1 and not blueprint.same_path_on_all_ranks:
            self.guard = OrderGuard(blueprint.network, mesh.shards)
            if stage == 3:
                self.guard.watch_gathering(whole_blocks)
            patches.before_last_reduction(self.deepspeed, self.guard.end_pass)

    @staticmethod
    def describe() -> str:
        return f"DeepSpeed imports, for {deepspeed.get_accelerator().device_name()}"

    def _shard(self, parameter: nn.Parameter) -> None:
        """The first parameter that stage 3 takes gains a method that takes the others."""
        first: Any = next(iter(self.placements))
        if self.placements[parameter].split_by_ep:
            patches.shard_among_its_holders(parameter, self.mesh)
        if parameter is not first:
            first.convert_to_zero_parameters(param_list=[parameter])
            return
        deepspeed.zero.Init(
            module=nn.ParameterList([parameter]),
            data_parallel_group=self.mesh.shards.group,
            config_dict_or_path=self.plan.deepspeed,
            dtype=DTYPES[self.plan.config.precision.weights],
            mpu=patches.ModelParallelUnit(self.mesh),
        )

    def _initialize(self) -> Any:
        mesh, optimizer = self.mesh, _ParameterGroups(self._parameter_groups())
        model: nn.Module = self.module
        unit = None
        if mesh.pipe.size > 1:
            # One "layer" a stage, of which DeepSpeed keeps this rank's: the Plan has cut the model already.
            topology = PipeModelDataParallelTopology(mesh.pipe.size, mesh.tensor.size, mesh.data.size)
            model = PipelineModule([model] * mesh.pipe.size, topology=topology, partition_method="uniform")
        else:
            unit = patches.ModelParallelUnit(mesh)
        config = copy.deepcopy(self.plan.deepspeed)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=unit)[0]

    def _parameter_groups(self) -> list[dict[str, Any]]:
        trained: list[Any] = [parameter for parameter in self.placements if parameter.requires_grad]
        groups = [{"params": [parameter for parameter in trained if not self.placements[parameter].split_by_ep]}]
        experts = [parameter for parameter in trained if self.placements[parameter].split_by_ep]
        if self.plan.config.sharding.stage == 3:  # which sorts them by the ranks that they are sharded over
            return [{"params": trained}]
        if experts:
            name = patches.expert_group_name(self.mesh)
            self.module.add_module("expert_marker", patches.ExpertMarker(self.placements[experts[0]].full_shape[0]))
            for parameter in experts:
                parameter.allreduce, parameter.group_name = False, name
            return [*groups, {"params": experts, "moe": True, "name": name}]
        return groups

    def _reduce_tied(self) -> None:
        for parameter, placement in self.placements.items():
            if placement.tied_across_stages and parameter.requires_grad:
                self.mesh.ends.sum_(self.state.local_gradient(parameter))

    def backward(self, batches: Sequence[Batch], loss_weight: float) -> Tensor:
        self.module.begin(batches, loss_weight)
        if self.mesh.pipe.size > 1:
            self.deepspeed.train_batch(itertools.repeat((self.no_input, self.no_input)))
        else:
            self.deepspeed.train()
            for index in range(len(batches)):
                self.deepspeed.set_gradient_accumulation_boundary(index == len(batches) - 1)
                self.deepspeed.backward(self.deepspeed(self.no_input), scale_wrt_gas=False)
        self.state.end_backward()
        return self.module.loss_sum

    @torch.no_grad()
    def evaluate(self, batches: Sequence[Batch]) -> float:
        self.module.begin(batches, 1.0)
        if self.mesh.pipe.size > 1:
            self.deepspeed.reset_activation_shape()
            inputs = itertools.repeat((self.no_input, self.no_input))
            self.deepspeed.eval_batch(inputs, compute_loss=False, reduce_output=None, num_micro_batches=len(batches))
            self.deepspeed.reset_activation_shape()
        else:
            self.deepspeed.eval()
            for _ in batches:
                self.deepspeed(self.no_input)
        return self.module.loss_sum.item()

    @torch.no_grad()
    def run(self, work: Callable[[], None]) -> None:
        self.deepspeed.eval()
        self.deepspeed(self.no_input, work)

    def keeping_weights(self) -> AbstractContextManager[None]:
        return self.state.keeping_weights()

    def close(self) -> None:
        self.deepspeed.destroy()

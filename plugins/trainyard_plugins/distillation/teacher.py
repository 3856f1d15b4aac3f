"""A frozen model of transformers, which runs on the student's packed rows."""

from collections import Counter
from dataclasses import replace

import torch
from torch import nn

from trainyard.config.schema import Config
from trainyard.config.sections.data import Data
from trainyard.config.sections.model import Model
from trainyard.errors import Refused
from trainyard.host.hub import tokenizer_name
from trainyard.plan import Plan
from trainyard_plugins.base.batch import Batch, DeviceBatch, on_host
from trainyard_plugins.base.mesh import ALONE, Mesh
from trainyard_plugins.data.vocabularies import difference
from trainyard_plugins.distillation.sharding import ShardedBlock
from trainyard_plugins.engines.allocation import allocate
from trainyard_plugins.models.build import build_blueprint
from trainyard_plugins.models.fusion import with_fusion
from trainyard_plugins.objectives.criterion import Criterion
from trainyard_plugins.objectives.next_token import NextToken
from trainyard_plugins.objectives.objective import Prediction


def teachers_plan(plan: Plan) -> Plan:
    asked = plan.config
    config = Config(
        model=Model(kind="hf", path=asked.task.teacher),
        data=Data(seq_len=asked.row_tokens),
        precision=replace(asked.precision, fp8="none"),
        sharding=asked.sharding,
    )
    return replace(plan, config=config, route=None, shape=None, data=None)


class Teacher:
    """Its constructor is a collective. Only a pipeline's last stage holds it, and stage 3 shards its blocks."""

    def __init__(self, plan: Plan, mesh: Mesh) -> None:
        _refuse_another_tokenizer(plan, mesh)
        own, self.criterion = teachers_plan(plan), Criterion(NextToken())
        whole = replace(mesh, tensor=ALONE, pipe=ALONE, expert=ALONE, ends=ALONE)
        try:
            blueprint = with_fusion(build_blueprint(own, whole, self.criterion), own, mesh.device)
        except Refused as error:
            raise Refused(str(error).replace("model.path", "task.teacher")) from error
        self.network, self.attends_only = blueprint.network.requires_grad_(False).eval(), blueprint.attends_only
        self.vocab = self.network.model.get_input_embeddings().num_embeddings  # type: ignore[union-attr, operator]
        holders = dict[nn.Parameter, ShardedBlock]()
        if plan.config.sharding.stage == 3 and mesh.shards.size > 1:
            uses = Counter(parameter for _, parameter in self.network.named_parameters(remove_duplicate=False))
            for block in blueprint.blocks:
                sharded = ShardedBlock(block, mesh.shards)
                holders |= {parameter: sharded for parameter in block.parameters() if uses[parameter] == 1}

        def shard(parameter: nn.Parameter) -> None:
            if parameter in holders:
                holders[parameter].take(parameter)

        if mesh.is_last_stage:
            allocate(blueprint, blueprint.source, own, mesh, shard)

    @torch.no_grad()
    def predict(self, batch: Batch) -> Prediction:
        """A student may sample a row of its padding that the teacher lacks. The teacher then reads its own last."""
        host = on_host(batch)
        fields: Batch = {name: host[name] for name in ("position_ids", "labels", "branches") if name in host}
        fields["input_ids"] = host["input_ids"].clamp(max=self.vocab - 1)
        with self.criterion.reading(lambda prediction, _: prediction, self.criterion.objective) as predictions:
            self.network(DeviceBatch(fields, batch["input_ids"].device), None, 1.0)
        return predictions[0]


def _refuse_another_tokenizer(plan: Plan, mesh: Mesh) -> None:
    config, found = plan.config, None
    if mesh.world.rank == 0:
        found = difference(tokenizer_name(config), config.data.added_tokens, config.task.teacher or "")
    if found := mesh.host_world.gather(found)[0]:
        raise Refused(found)

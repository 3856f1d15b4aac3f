"""What the ranks really send in a step, and when."""

from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from unittest import mock

import deepspeed
import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.hf_models import save_model
from tests.support.plans import SMALL, plan_for
from tests.support.ranks import on_ranks
from trainyard_plugins.training.trainer import Trainer

LAYERS = 8


def note_collective(events, kind, function, *args, **kwargs):
    events.append((kind, max(tensor.numel() for tensor in (*args, *kwargs.values()) if hasattr(tensor, "numel"))))
    return function(*args, **kwargs)


def events_of_a_pass(plan):
    """The elements of each collective and, in forward and in backward, whether the next block is on its way."""
    trainer, events = Trainer(plan), []
    for _ in range(3):
        trainer.step()
    blocks, backend = trainer.blueprint.blocks, deepspeed.comm.comm.cdb
    for block, following in pairwise(blocks):

        def forward(*args, forward=block.forward, following=following, **kwargs):
            events.append(("prefetched", all(p.ds_status.name != "NOT_AVAILABLE" for p in following.parameters())))
            return forward(*args, **kwargs)

        block.forward = forward
    for earlier, block in pairwise(blocks):

        def in_backward(*_, earlier=earlier):
            events.append(("prefetched", all(p.ds_status.name != "NOT_AVAILABLE" for p in earlier.parameters())))

        block.mlp.down_proj.weight.register_hook(in_backward)
    with ExitStack() as stack:
        for kind in ("all_gather_function", "reduce_scatter_function"):
            stack.enter_context(
                mock.patch.object(backend, kind, partial(note_collective, events, kind, getattr(backend, kind)))
            )
        trainer.step()
    block_size = sum(parameter.ds_numel for parameter in blocks[0].parameters())
    trainer.close()
    return events, block_size


@pytest.mark.parametrize("more", ["", "model=hf", pytest.param("train.compile=true", marks=pytest.mark.slow)])
def test_stage_3_prefetches_and_moves_a_block_at_a_time(tmp_path, more):
    folder = save_model(tmp_path, num_hidden_layers=LAYERS)
    asked = ["model=llama", f"model.path={folder}", "data.tokenizer=bytes", "cluster.device=cpu", "data.seq_len=8"]
    asked += ["sharding.stage=3", "sharding.overlap=false"]  # under overlap, a CPU goes past DeepSpeed's backend
    plan = plan_for(*asked, "cluster.procs_per_node=2", "batch.global_size=2", *more.split())

    events, block_size = on_ranks(2, events_of_a_pass, plan)[0]

    def values(kind):
        return [value for name, value in events if name == kind]

    assert values("prefetched") == [True] * 2 * (LAYERS - 1)
    assert values("reduce_scatter_function")[1:-1] == [block_size] * LAYERS  # between the head and the embedding
    assert len(values("all_gather_function")) <= 2 * (LAYERS + 2) + 1  # the last is for the norms' gains


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.elements = {"allreduce_": 0, "reduce_": 0}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in self.elements:
            self.elements[op.overloadpacket.__name__] += args[0][0].numel()
        return op(*args, **(kwargs or {}))


def reduced_elements(plan):
    trainer = Trainer(plan)
    with Collectives() as seen:
        trainer.step()
    trainer.close()
    return seen.elements


@pytest.mark.parametrize(("stage", "passes"), [(1, 1), (2, 3)])
def test_each_gradient_goes_to_its_owner_alone(stage, passes):
    plan = plan_for(*SMALL, "cluster.procs_per_node=2", f"sharding.stage={stage}", "batch.accumulation=3")

    elements = on_ranks(2, reduced_elements, plan)[0]

    assert elements == {"reduce_": passes * plan.shape.parameters, "allreduce_": 2 + 3}  # the counts, and the totals


def order_of_a_pass(plan):
    """Lists each block's backward as it starts, and each bucket with the blocks that it has gradients of."""
    trainer, events = Trainer(plan), []
    zero, blocks = trainer.engine.deepspeed.optimizer, trainer.blueprint.blocks
    number = {zero.get_param_id(weight): index for index, block in enumerate(blocks) for weight in block.parameters()}

    def note_and_send(tensor, dtype, send=zero.average_tensor):
        events.append(({number.get(identity) for *_, identity in zero.ipg_buckets[dtype].params}, tensor.numel()))
        send(tensor, dtype)

    for index, block in enumerate(blocks):
        block.mlp.down_proj.weight.register_hook(lambda _, index=index: events.append(index))
    with mock.patch.object(zero, "average_tensor", note_and_send):
        trainer.step()
    trainer.close()
    return [event for event in events if isinstance(event, int) or event[0] - {None}]


@pytest.mark.parametrize("stage", [1, 2])
def test_a_block_leaves_as_one_bucket_before_the_next_block_computes(stage):
    wide = ["model.hidden=384", "model.ffn=1024", "model.layers=3", "batch.global_size=2"]
    plan = plan_for(*SMALL, *wide, "cluster.procs_per_node=2", f"sharding.stage={stage}", "sharding.overlap=true")

    events, size = on_ranks(2, order_of_a_pass, plan)[0], plan.shape.block_parameters

    assert events == [2, ({2}, size), 1, ({1}, size), 0, ({0}, size)]

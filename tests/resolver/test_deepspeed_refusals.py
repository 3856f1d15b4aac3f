"""Each finding that blames DeepSpeed, beside plain DeepSpeed failing or ignoring the setting."""

import pytest
import torch
from torch import nn

from tests.resolver.asking import check, rules
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow
TWO = "cluster.device=cpu cluster.procs_per_node=2"


def start(kind, settings):
    import deepspeed

    from trainyard.plan import Degrees
    from trainyard_plugins.base.mesh import build_mesh
    from trainyard_plugins.engines.deepspeed.patches import start_deepspeed

    start_deepspeed(build_mesh(Degrees(2, 1, 1, 1), "cpu"))  # only what it takes to start on a CPU
    torch.manual_seed(0)
    layers = [nn.Linear(8, 8), nn.Linear(8, 8)]
    model = nn.Sequential(*layers)
    if kind == "pipeline":
        model = deepspeed.PipelineModule(layers, num_stages=2)
    config = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True} | settings
    config["zero_force_ds_cpu_optimizer"] = False
    config["zero_optimization"] = {"reduce_bucket_size": 1000} | settings.get("zero_optimization", {})
    return deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1), config=config)[0]


def failure(kind, settings):
    try:
        start(kind, settings).destroy()
    except Exception as error:
        return str(error)
    return "it started"


def one_step(settings):
    """What a setting could change: the offloading, the bytes saved for backward, and the update."""
    engine, saved = start("dense", settings), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes) or tensor, lambda t: t):
        loss = engine(torch.ones(2, 8)).square().sum()
    engine.backward(loss)
    engine.step()
    offloads = [
        getattr(engine.optimizer, name, False) for name in ("cpu_offload", "offload_optimizer", "offload_param")
    ]
    result = {"offloads": any(offloads), "saved": sum(saved), "output": engine(torch.ones(2, 8)).sum().item()}
    engine.destroy()
    return result


def zero(stage, **more):
    return {"zero_optimization": {"stage": stage, **more}}


FAILURES = [
    ("parallel.pp=2 sharding.stage=2", "pipeline-zero-stage", "pipeline", zero(2), "incompatible with pipeline"),
    ("parallel.pp=2 sharding.stage=3", "pipeline-zero-stage", "pipeline", zero(3), "incompatible with pipeline"),
    (
        "parallel.dp=2 batch.global_size=6 batch.micro_size=2",
        "batch-divides",
        "dense",
        {"train_batch_size": 6},
        "6 != 2 * 1 * 2",
    ),
    ("deepspeed.amp.enabled=true", "deepspeed-unknown-key", "dense", {"amp": {"enabled": True}}, "has been removed"),
    (
        "deepspeed.zero_optimization.reduce_bucket_size=0",
        "deepspeed-value",
        "dense",
        zero(1, reduce_bucket_size=0),
        "greater than 0",
    ),
]


@pytest.mark.parametrize(("asked", "rule", "kind", "settings", "words"), FAILURES)
def test_deepspeed_fails(asked, rule, kind, settings, words):
    assert rules(check(f"{TWO} {asked}").errors) == [rule]
    assert all(words in message for message in on_ranks(2, failure, kind, settings))


ON_HOST = {"device": "cpu", "pin_memory": False}
# What is asked of us, the finding, DeepSpeed without and with the setting, and a config in which such a one counts.
IGNORED = [
    (
        "sharding.stage=0 sharding.offload_optimizer=true",
        "offload-needs-stage",
        (zero(0), zero(0, offload_optimizer=ON_HOST)),
        (zero(1), zero(1, offload_optimizer=ON_HOST)),
    ),
    (
        "sharding.stage=2 sharding.offload_param=true",
        "offload-needs-stage",
        (zero(2), zero(2, offload_param=ON_HOST)),
        (zero(3), zero(3, offload_param=ON_HOST)),
    ),
    (
        "deepspeed.gradient_clipp1ng=0.1",
        "deepspeed-unknown-key",
        ({}, {"gradient_clipp1ng": 0.1}),
        ({}, {"gradient_clipping": 0.1}),
    ),
]


@pytest.mark.parametrize(("asked", "rule", "ignored", "honoured"), IGNORED)
def test_deepspeed_ignores(asked, rule, ignored, honoured):
    def results(pair):
        return [on_ranks(2, one_step, settings) for settings in pair]

    assert rules(check(f"{TWO} {asked}").errors) == [rule]
    without, with_it = results(ignored)
    assert without == with_it
    without, with_it = results(honoured)
    assert without != with_it


def test_the_activation_checkpointing_block_alone_saves_nothing():
    block = {"activation_checkpointing": {"cpu_checkpointing": True, "partition_activations": True}}

    assert rules(check("deepspeed.activation_checkpointing.cpu_checkpointing=true").warnings) == ["deepspeed-no-effect"]
    assert on_ranks(2, one_step, block) == on_ranks(2, one_step, {})

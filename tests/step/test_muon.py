"""optimizer=muon on real ranks, against torch.optim.Muon and torch.optim.AdamW."""

from unittest import mock

import pytest
import torch

from tests.checkpoints.test_any_layout import go_on
from tests.engines.test_host_waits import TWO, assert_waits
from tests.resolver.test_memory_on_ranks import BASE, assert_close
from tests.support.hf_models import save_model
from tests.support.models import Branching, Mixer
from tests.support.plans import SMALL, plan_for
from tests.support.ranks import RankFailed, on_ranks
from trainyard import check
from trainyard_plugins.models.custom import layers_of
from trainyard_plugins.models.hidden_matrices import hidden_matrices
from trainyard_plugins.optimizers.rules.muon import MUON, orthogonalise, step_scale
from trainyard_plugins.state.slices import WEIGHT
from trainyard_plugins.step import matrix_exchange, muon
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.verification.comparison import compare, distance, gather_weights
from trainyard_plugins.verification.overflow import all_skip_together
from trainyard_plugins.verification.verdict import TOLERANCES, faults, verify

MUON_RUN = ["optimizer=muon", "optimizer.lr=1e-2", "schedule=constant", "schedule.warmup_steps=0"]
MOE = ["model=tiny_moe", *SMALL, "model.tie_embeddings=true", *MUON_RUN]
FP16 = "precision=fp16 precision.loss_scale.initial=1024"
slow, matrix = pytest.mark.slow, [pytest.mark.slow, pytest.mark.matrix]


def on(world, *asked):
    return plan_for(*asked, f"cluster.procs_per_node={world}")


@pytest.mark.parametrize("shape", [(24, 40), (40, 24), (1, 16)])
def test_a_stack_is_orthogonalised_as_torch_does_each_matrix(shape):
    gradients = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    gradients *= torch.tensor([1.0, 1e-9, 0.0]).view(3, 1, 1)
    weights = [torch.zeros(shape) for _ in gradients]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.clone()
    torch.optim.Muon(weights, lr=1, momentum=0, adjust_lr_fn="match_rms_adamw").step()

    ours = orthogonalise(gradients.bfloat16()).float() * -step_scale(shape)

    for mine, torchs in zip(ours, weights, strict=True):
        assert (mine - torchs).norm() <= 0.01 * torchs.norm()


def steps_on_given_gradients(plan):
    """Each rank's gradients are overwritten by its boxes of known ones, so that no layout's rounding enters."""
    with mock.patch.object(matrix_exchange, "ROUND_ELEMENTS", 4000):  # several rounds
        trainer = Trainer(plan)
    start, state, done = gather_weights(trainer), trainer.engine.state, []
    honest = state.gradients

    def given():
        gradients = honest()
        for owned, gradient in zip(trainer.slices, gradients, strict=True):
            whole = known_gradient(owned.placement.name, owned.placement.full_shape, trainer.steps_done)
            flat = torch.cat([whole[box.slices()].flatten() for box, _ in owned.boxes(WEIGHT)])
            gradient.view(-1).copy_(flat * trainer.optimizer.scaler.state.scale)
        return gradients

    def counted(stack):
        done.extend([tuple(stack.shape[1:])] * len(stack))
        return orthogonalise(stack)

    with mock.patch.object(state, "gradients", given), mock.patch.object(muon, "orthogonalise", counted):
        assert not any(trainer.step()["skipped"] for _ in range(3))
    kinds = {owned.placement.name: tuple(owned.state) for owned in trainer.slices}
    end = gather_weights(trainer)
    trainer.close()
    return start, end, done, kinds


def known_gradient(name, shape, step):
    """Its values fit bf16 and fp16. Its size grows, so that clipping changes the mixture in the momentum."""
    generator = torch.Generator().manual_seed(sum(name.encode()) + 10_000 * step)
    return torch.randint(-100, 100, shape, generator=generator) * 2.0 ** (step - 10)


def torchs_steps(start, is_muons, clip):
    weights = {name: weight.clone() for name, weight in start.items()}
    views = {name: list(weight) if weight.ndim == 3 else [weight] for name, weight in weights.items() if is_muons(name)}
    rest = [{"params": [w], "weight_decay": 0.1 * (w.ndim > 1)} for name, w in weights.items() if name not in views]
    optimizers = [
        torch.optim.Muon([view for parts in views.values() for view in parts], 1e-2, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 1e-2),
    ]
    for step in range(3):
        for name, weight in weights.items():
            weight.grad = known_gradient(name, weight.shape, step)
        clip(weights.values())
        for name in (name for name in views if weights[name].ndim == 3):
            for view, gradient in zip(views[name], weights[name].grad, strict=True):
                view.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    return weights, [tuple(view.shape) for parts in views.values() for view in parts]


CLIPPING = {
    "global_norm": lambda weights: torch.nn.utils.clip_grad_norm_(weights, 1.0),
    "value": lambda weights: torch.nn.utils.clip_grad_value_(weights, 0.0625),
}
BY_VALUE = "clipping=value clipping.max_value=0.0625"


@pytest.mark.parametrize(
    ("world", "layout"),
    [
        (2, "sharding.stage=3"),
        pytest.param(1, "optimizer.fused=false", marks=slow),
        pytest.param(2, f"sharding.stage=0 {FP16} {BY_VALUE}", marks=slow),
        pytest.param(2, "parallel.tp=2 precision=bf16 precision.main_grad=true", marks=slow),
        pytest.param(3, "sharding.stage=2 sharding.offload_optimizer=true precision=bf16", marks=slow),
        pytest.param(3, "sharding.stage=3 sharding.offload_optimizer=true sharding.offload_param=true", marks=slow),
        pytest.param(4, f"parallel.tp=2 parallel.pp=2 sharding.stage=1 {FP16}", marks=slow),
        pytest.param(4, "parallel.tp=2 parallel.ep=2 sharding.stage=2", marks=slow),
        pytest.param(4, "parallel.ep=2 sharding.stage=0", marks=slow),
        pytest.param(4, "sharding.stage=3 sharding.group_size=2", marks=slow),
        pytest.param(4, "parallel.tp=2 sharding.stage=3", marks=matrix),
        pytest.param(4, "parallel.pp=2 parallel.ep=2 sharding.stage=1", marks=matrix),
        pytest.param(4, "parallel.cp=2 parallel.tp=2 parallel.sequence=true sharding.stage=1", marks=matrix),
    ],
)
def test_on_the_same_gradients_each_matrix_moves_as_in_torch_and_is_orthogonalised_once(world, layout):
    ranks = on_ranks(world, steps_on_given_gradients, on(world, *MOE, "model.ffn=51", *layout.split()))
    start, end = ranks[0][:2]

    def is_muons(name):
        return name.endswith(("_proj.weight", "router.weight"))

    plain, shapes = torchs_steps(start, is_muons, CLIPPING["value" if BY_VALUE in layout else "global_norm"])
    for name, weight in plain.items():  # one bf16 number that rounds the other way grows to about 1%
        assert (end[name] - weight).norm() < (0.02 if is_muons(name) else 1e-4) * (weight - start[name]).norm(), name
    assert sorted(shape for _, _, done, _ in ranks for shape in done) == sorted(3 * shapes)
    loads = [sum(min(shape) ** 2 * (2 * max(shape) + min(shape)) for shape in done) for _, _, done, _ in ranks]
    assert max(loads) < 1.05 * min(loads)
    for *_, kinds in ranks:
        assert kinds == {name: (MUON if is_muons(name) else MUON.rest).state_names for name in kinds}


def assert_as_plain(plan):
    steps = on_ranks(plan.world_size, compare, plan, 3)[0]
    assert len(steps) == 3 and faults(steps, TOLERANCES[plan.config.precision.dtype], is_sgd=False) == []
    assert all(step.muon_distance < (0.03 if plan.config.precision.dtype == "fp32" else 0.3) for step in steps)


@slow
@pytest.mark.parametrize(
    "choice",
    [
        "sharding.stage=2 sharding.overlap=true batch.accumulation=3",
        "sharding.stage=3 precision=fp16 precision.loss_scale.initial=1048576",  # which starts with skipped steps
        "sharding.stage=1 optimizer.groups=[{pattern:router,rule:adamw},{pattern:embed,rule:muon,lr:1e-3}]",
    ],
)
def test_training_is_that_of_one_plain_process(choice):
    assert_as_plain(on(2, *MOE, *choice.split()))


@slow
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("gpt_oss", "sharding.stage=3"),
        ("llama", "lora.rank=4 sharding.stage=2"),
        pytest.param("llama", "parallel.tp=2", marks=matrix),
        pytest.param("gpt2", "sharding.stage=1", marks=matrix),
        pytest.param("mamba", "sharding.stage=1", marks=matrix),
    ],
)
def test_so_it_is_for_a_hugging_face_model(tmp_path, family, more):
    model = ["model=hf", f"model.path={save_model(tmp_path, family)}", "data.tokenizer=bytes", "cluster.device=cpu"]

    assert_as_plain(on(2, *model, *MUON_RUN, "data.seq_len=16", "batch.global_size=4", *more.split()))


OWN = ["cluster.device=cpu", "data.seq_len=16", "batch.global_size=4", *MUON_RUN]


@slow
@pytest.mark.parametrize("layout", ["parallel.pp=2", "sharding.stage=3"])
def test_and_for_a_users_model(layout):
    assert_as_plain(on(2, "model._target_=tests.support.models.Mixer", *OWN, layout))


def left_then_idle(plan):
    """Returns the momentum of a layer that only the first of two steps uses, after each."""
    trainer, momenta = Trainer(plan), []
    for _ in range(2):
        trainer.step()
        momenta += [
            owned.state["muon_momentum"].clone() for owned in trainer.slices if "right.w" in owned.placement.name
        ]
    trainer.close()
    return momenta


@slow
@pytest.mark.parametrize(
    "layout",
    [
        *(f"stage={stage} sharding.overlap={overlap}" for stage in range(4) for overlap in ("true", "false")),
        "stage=2 sharding.offload_optimizer=true",
    ],
)
def test_the_direction_left_in_a_gradients_memory_is_not_the_next_gradient_of_an_unused_layer(layout):
    model = ["model._target_=tests.support.models.Branching", "model.args.when=odd_calls", "batch.accumulation=1"]

    ranks = on_ranks(2, left_then_idle, on(2, *model, *OWN, *f"sharding.{layout}".split()))

    first, second = next(filter(None, ranks))
    assert first.any()
    torch.testing.assert_close(second, 0.95 * first, atol=0, rtol=1e-6)


def test_a_users_embeddings_and_output_layer_are_not_muons():
    mixer, branching = Mixer(), Branching("never")

    assert hidden_matrices(mixer, layers_of(mixer)) == {"1.up.weight", "1.down.weight", "2.up.weight", "2.down.weight"}
    assert hidden_matrices(branching, []) == {"left.weight", "right.weight"}


@slow
def test_a_model_without_inner_matrices_is_refused():
    with pytest.raises(RankFailed, match="finds no matrix"):
        on_ranks(1, go_on, on(1, "model._target_=tests.support.hf_models.Bigram", *OWN), 0)


@slow
@pytest.mark.parametrize("layout", [f"sharding.stage=3 {FP16}", "parallel.pp=2"])
def test_an_overflow_on_one_rank_changes_no_weight_and_no_momentum(layout):
    assert all(on_ranks(2, all_skip_together, on(2, *MOE, *layout.split())))


def orthogonalising_halves(plan):
    def by_halves(stack):
        return torch.cat([orthogonalise(half) for half in stack.chunk(2, dim=1)], dim=1)

    with mock.patch.object(muon, "orthogonalise", by_halves):
        return verify(plan, 1)


@slow
def test_verify_finds_matrices_that_are_orthogonalised_in_parts():
    verdict = on_ranks(2, orthogonalising_halves, on(2, *SMALL, *MUON_RUN))[0]

    assert [bool(part["faults"]) for part in verdict["passes"]] == [True, False, False, False]
    assert "the direction of Muon's step" in verdict["passes"][0]["faults"][-1]


@slow
def test_a_run_that_changes_layout_is_the_unbroken_run(tmp_path):
    layouts = [(2, "sharding.stage=3"), (4, "parallel.tp=2 parallel.pp=2 sharding.stage=1"), (1, "sharding.stage=0")]
    (_, start), (_, final) = (on_ranks(1, go_on, on(1, *SMALL, *MUON_RUN), steps)[0] for steps in (0, 6))

    source = None
    for index, (world, layout) in enumerate(layouts):
        plan, target = on(world, *SMALL, *MUON_RUN, *layout.split()), tmp_path / str(index)
        _, weights = on_ranks(world, go_on, plan, 2, source, target)[0]
        source = target

    assert distance(weights, final) < 0.03 * distance(start, final)  # without its momentum it would be 0.5


@slow
@pytest.mark.parametrize("layout", ["sharding.stage=3 precision=bf16", "parallel.tp=2 model=tiny_moe"])
def test_muon_adds_no_wait_for_the_device(layout):
    assert_waits(2, *SMALL, *TWO, "batch.global_size=6", "optimizer=muon", *layout.split())


@slow
@pytest.mark.usefixtures("fresh_ranks")
@pytest.mark.parametrize(
    "layout", ["cluster.procs_per_node=1 sharding.stage=0", "cluster.procs_per_node=2 sharding.stage=3"]
)
def test_the_memory_estimate_holds(layout, record_property):
    assert_close(f"{BASE} optimizer=muon batch.micro_size=1 data.seq_len=8 {layout}", record_property)


@pytest.mark.usefixtures("machine")
def test_a_70b_model_needs_less_memory_than_under_adamw():
    asked = "model=llama3_70b precision=bf16 data.seq_len=2048 cluster.gpu=h100_80gb cluster.procs_per_node=8"
    asked += " cluster.nodes=4 sharding.stage=3 train.recompute=true batch.global_size=32 batch.micro_size=1"

    adamw, ours = (check(f"{asked} optimizer={kind}".split()).plan.estimated_bytes for kind in ("adamw", "muon"))

    assert adamw - ours == pytest.approx(4 * 68.45e9 / 32, rel=0.01)  # the blocks' matrices have one moment less

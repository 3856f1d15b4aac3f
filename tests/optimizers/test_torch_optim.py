"""The optimizers as `torch.optim.Optimizer` classes, against torch's own."""

import copy
import io

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tests.optimizers import reference
from tests.optimizers.back_ends import needs_gpu
from trainyard_plugins.optimizers import FusedAdamW, FusedLion, FusedSGD

pytestmark = pytest.mark.filterwarnings("error:.*runs in torch ops")

each_pair = pytest.mark.parametrize(
    ("fused", "plain", "hyper"),
    [
        pytest.param(FusedAdamW, torch.optim.AdamW, {"lr": 0.01, "weight_decay": 0.1}, id="adamw"),
        pytest.param(FusedSGD, torch.optim.SGD, {"lr": 0.1, "weight_decay": 0.1, "momentum": 0.9}, id="sgd"),
    ],
)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
def device(request):
    return request.param


def make_params(device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = [(7, 9), (33,), (), (0, 3), (2, 3, 4, 5)]
    params = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    params[-1] = params[-1].contiguous(memory_format=torch.channels_last)
    return [torch.nn.Parameter(param) for param in params]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps, idle=lambda step, index: False):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for index, param in enumerate(params_of(optimizer)):
            param.grad = None if idle(step, index) else torch.randn(param.shape, generator=generator).to(param)
        optimizer.step()


def assert_same_weights(one, other):
    torch.testing.assert_close(params_of(one), params_of(other), rtol=1e-5, atol=1e-6)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@each_pair
def test_groups_schedules_and_missing_gradients(fused, plain, hyper, device):
    def trained(kind):
        params = make_params(device)
        optimizer = kind([{"params": params[:2]}, {"params": params[2:4], "weight_decay": 0.0}], **hyper)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(12):
            train(optimizer, [step], idle=lambda step, index: step < 8 and (step + index) % 3 == 0)
            schedule.step()
            if step == 5:
                optimizer.add_param_group({"params": params[4:], "lr": 0.003})
        return optimizer

    assert_same_weights(trained(fused), trained(plain))


@each_pair
@pytest.mark.parametrize("ours_first", [True, False])
def test_state_loads_into_the_other_kind_and_back(fused, plain, hyper, device, ours_first):
    params = make_params(device)
    first, second = (fused, plain) if ours_first else (plain, fused)
    one, other = first(params, **hyper), second(params)  # the options must come from the state too
    train(one, range(3))
    other.load_state_dict(through_a_file(one.state_dict()))
    train(other, range(3, 6))
    one.load_state_dict(through_a_file(other.state_dict()))
    train(one, range(6, 9))

    unbroken = plain(make_params(device), **hyper)
    train(unbroken, range(9))
    assert_same_weights(one, unbroken)


def test_lion_follows_float64_across_a_reload(device):
    hyper = {"lr": 0.01, "betas": (0.9, 0.99), "weight_decay": 0.1}
    param = make_params(device)[0]
    weight, mean = param.detach().double(), torch.zeros_like(param).double()
    optimizer = FusedLion([param], **hyper)
    for step in range(6):
        train(optimizer, [step])
        weight, mean = reference.lion(weight, param.grad.double(), mean, **hyper)
        saved, optimizer = through_a_file(optimizer.state_dict()), FusedLion([param])
        optimizer.load_state_dict(saved)
    torch.testing.assert_close(param.detach(), weight.float())


def move_a_parameter(optimizer, param):
    param.data = param.data.clone()


def replace_a_moment(optimizer, param):
    optimizer.state[param]["exp_avg"] = torch.ones_like(param)


def clear_the_state(optimizer, param):
    optimizer.state.clear()


def rewind_one_step_count(optimizer, param):
    optimizer.state[param]["step"].zero_()


@pytest.mark.parametrize("edit", [move_a_parameter, replace_a_moment, clear_the_state, rewind_one_step_count])
def test_edits_between_steps_take_effect(edit):
    optimizers = [kind(make_params(), lr=0.01) for kind in (FusedAdamW, torch.optim.AdamW)]
    for optimizer in optimizers:
        train(optimizer, range(2))
        edit(optimizer, params_of(optimizer)[1])
        train(optimizer, range(2, 4))
    assert_same_weights(*optimizers)


def test_a_copy_trains_by_itself():
    original = FusedAdamW(make_params())
    train(original, range(2))
    copied = copy.deepcopy(original)
    train(copied, range(2, 4))
    train(original, range(2, 4))
    assert_same_weights(original, copied)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_other_formats_keep_their_state_in_that_format(dtype):
    ours, theirs = (kind(make_params(dtype=dtype), lr=0.1) for kind in (FusedAdamW, torch.optim.AdamW))
    train(ours, range(3))
    train(theirs, range(3))
    rounding = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=rounding, atol=rounding)
    assert ours.state[params_of(ours)[0]]["exp_avg"].dtype == dtype


def test_a_closure_and_a_transposed_gradient():
    param = torch.nn.Parameter(torch.zeros(2, 3))
    grad = torch.arange(6.0).view(3, 2).T

    def closure():
        param.grad = grad
        return param.sum()

    with torch.no_grad():
        assert FusedSGD([param], lr=1.0).step(closure).requires_grad
    assert torch.equal(param, -grad)


def test_autograd_notices_that_weights_changed():
    param = make_params()[0]
    loss = param.square().sum()
    train(FusedAdamW([param]), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "register",
    [
        FusedSGD.register_step_pre_hook,
        FusedSGD.register_step_post_hook,
        lambda optimizer, hook: register_optimizer_step_pre_hook(hook),
        lambda optimizer, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_each_kind_of_hook_runs_once_a_step(register):
    optimizer, calls = FusedSGD(make_params()), []
    with register(optimizer, lambda *_: calls.append(1)):
        train(optimizer, range(2))
    train(optimizer, [2])
    assert len(calls) == 2


def test_the_profiler_sees_the_step():
    with torch.profiler.profile() as trace:
        train(FusedSGD(make_params()), [0])
    assert [event.name for event in trace.events()].count("Optimizer.step#FusedSGD.step") == 1


def test_what_is_not_supported_is_refused():
    params = make_params()
    with pytest.raises(ValueError, match="lr must be at least 0"):
        FusedSGD(params, lr=-1.0)
    with pytest.raises(ValueError, match="betas"):
        FusedLion(params, betas=(0.9, 1.0))
    with pytest.raises(ValueError, match="nesterov=True"):
        FusedSGD([{"params": params, "nesterov": True}])
    with pytest.raises(ValueError, match="amsgrad=True"):
        FusedAdamW(params).load_state_dict(torch.optim.AdamW(params, amsgrad=True).state_dict())
    params[0].grad = torch.ones_like(params[0]).to_sparse()
    with pytest.raises(ValueError, match="sparse"):
        FusedAdamW(params).step()

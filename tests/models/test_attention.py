"""Each attention kernel against the formula, written out in float64 with a dense mask."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.attention import batch_of, ours_and_plain, random_inputs
from trainyard.config.sections.model import Model
from trainyard.plan.attention import choose_kernel
from trainyard.plan.shape import decoder_shape
from trainyard_plugins.models.attention import Documents, attend, flex, kernels_used, operator, tiled, trials
from trainyard_plugins.models.attention.by_document import CpuFlash, Efficient
from trainyard_plugins.models.attention.flash import Cudnn, Flash
from trainyard_plugins.models.attention.kernel import Inputs
from trainyard_plugins.models.decoder.grouped import grouped_linear

ROWS = [[7, 7, 1, 9], [24]]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    lengths=st.lists(st.sampled_from([1, 2, 5, 5, 13]), min_size=1, max_size=5),
    window=st.sampled_from([None, 1, 4, 50]),
    softcap=st.sampled_from([None, 1.5]),
    has_sinks=st.booleans(),
    kv_heads=st.sampled_from([1, 2, 4]),
)
def test_values_and_gradients_are_exact(lengths, window, softcap, has_sinks, kv_heads):
    with mock.patch.object(tiled, "tile_queries", lambda _: 3):
        ours, plain = ours_and_plain(
            [lengths, lengths[::-1]], kv_heads=kv_heads, window=window, softcap=softcap, has_sinks=has_sinks
        )

    torch.testing.assert_close(ours, plain, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("rows", [[[257, 257]], [[300, 7, 1100]]])
def test_long_documents_are_exact_though_backward_takes_their_keys_in_parts(rows):
    ours, plain = ours_and_plain(rows, kv_heads=2, has_sinks=True)

    torch.testing.assert_close(ours, plain, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "kernel"),
    [({}, "cpu-flash"), ({"window": 24}, "cpu-flash"), ({"window": 23}, "tiled"), ({"softcap": 2.0}, "tiled")],
)
def test_the_fused_kernel_runs_wherever_it_is_exact(options, kernel):
    kernels_used.clear()

    ours_and_plain(ROWS, **options)

    assert kernels_used == {kernel}


def test_dropout_keeps_the_mean_and_backward_drops_what_forward_dropped():
    q, k, v = random_inputs(ROWS)
    documents, direction = Documents.of(batch_of(ROWS)), torch.randn_like(q)

    def dropped(q, seed):
        torch.manual_seed(seed)
        return attend(q, k, v, documents, dropout=0.25)

    dq, dv = torch.autograd.grad(dropped(q, 0).sum(), [q, v])
    mean = torch.stack([dropped(q, seed) for seed in range(200)]).mean(0)

    slope = (dropped(q + 0.01 * direction, 0) - dropped(q - 0.01 * direction, 0)).sum() / 0.02
    assert (dq * direction).sum().item() == pytest.approx(slope.item(), rel=2e-3)
    assert (dv * v).sum().item() == pytest.approx(dropped(q, 0).sum().item(), rel=1e-4)  # it is linear in v
    whole = attend(q, k, v, documents)
    assert (mean - whole).norm() < 0.06 * whole.norm() < 0.2 * (dropped(q, 0) - whole).norm()


@pytest.mark.parametrize(
    ("capability", "is_half", "head_dim", "kernel"),
    [(9.0, True, 128, "flash"), (9.0, False, 128, "efficient"), (7.0, True, 64, "efficient"), (8.0, True, 20, "tiled")],
)
def test_the_kernel_on_a_gpu(capability, is_half, head_dim, kernel):
    asked = {"capability": capability, "is_half": is_half, "head_dim": head_dim}

    assert choose_kernel(**asked, has_softcap=False, has_dropout=False) == kernel


@pytest.mark.parametrize("kernel", [Flash(), Efficient()], ids=["flash", "efficient"])
def test_torch_accepts_the_calls_of_the_cuda_kernels(kernel):
    """On the meta device, which checks names and shapes. `make gpu-check` compares the values."""
    q, k, v = (part.flatten(0, 1).to("meta", torch.bfloat16) for part in random_inputs(ROWS))
    bounds = Documents.of(batch_of(ROWS)).host_bounds
    inputs = Inputs(q, k, v, Documents(bounds, bounds.to("meta")), 0.3, None, None, 0.0, None)

    result = kernel.forward(inputs)
    gradients = kernel.backward(inputs, result, torch.empty_like(q))

    assert (result.out.shape, result.lse.shape) == (q.shape, q.shape[:2])
    assert [part.shape for part in gradients] == [q.shape, k.shape, v.shape]


@pytest.mark.parametrize("counts", [[3, 0, 5, 1], [0, 0, 0, 0]])
@pytest.mark.parametrize(("outputs", "inputs"), [(8, 16), (25, 7)])
def test_a_grouped_product_is_a_product_for_each_expert(counts, outputs, inputs):
    rows, weights = torch.randn(sum(counts), inputs), torch.randn(4, outputs, inputs)
    leaves = [rows.requires_grad_(), weights.requires_grad_()]
    plain = torch.cat([part @ weight.T for part, weight in zip(rows.split(counts), weights, strict=True)])

    ours = grouped_linear(rows, weights, torch.tensor(counts).cumsum(0, dtype=torch.int32))

    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(result.sin().sum(), leaves) for result in (ours, plain)))


def test_the_calls_of_cudnn_fit_torchs_schemas():
    """These ops have no meta kernels, so the dispatcher's complaint comes only after it has taken the arguments."""
    q, k, v = (part.flatten(0, 1).detach() for part in random_inputs(ROWS))
    inputs = Inputs(q, k, v, Documents.of(batch_of(ROWS)), 0.3, None, None, 0.0, None)

    for call in (lambda: Cudnn().forward(inputs), lambda: Cudnn().backward(inputs, CpuFlash().forward(inputs), q)):
        with pytest.raises(NotImplementedError, match="from the 'CPU' backend"):
            call()


class Later(CpuFlash):
    def __init__(self, fault):
        self.fault = fault

    def backward(self, inputs, result, gradient):
        if self.fault == "missing":
            raise ImportError("undefined symbol")
        dq, dk, dv = tiled.Tiled().backward(inputs, result, gradient)
        return dq, dk * (1.1 if self.fault == "wrong" else 1), dv

    def forward(self, inputs):
        return tiled.Tiled().forward(inputs)


def test_the_first_kernel_that_passes_its_trial_runs_and_the_others_get_a_word(monkeypatch):
    kernels = {"flash": Later(None), "flash-3": Later("missing"), "flash-4": Later("wrong"), "cudnn": Later(None)}
    monkeypatch.setattr(trials, "_candidates", lambda *_: ["flash-3", "flash-4", "cudnn"])
    monkeypatch.setattr(operator, "choose_kernel", lambda **_: "flash")
    monkeypatch.setattr(operator, "KERNELS", kernels)

    def kernel_for(rows, **options):
        kernels_used.clear()
        q, k, v = (part.bfloat16() for part in random_inputs(rows, head_dim=16))
        attend(q, k, v, Documents.of(batch_of(rows)), **options)
        return kernels_used.pop()

    with mock.patch.dict(operator.approved):
        words = trials.approve_fastest(decoder_shape(Model(), 257), None, torch.device("cpu"), torch.bfloat16)
        chosen = [kernel_for([[200]]), kernel_for([[100, 100]]), *(kernel_for([[200]], **one) for one in OPTIONS)]

    assert "flash-3 kernel, and is slower: undefined symbol" in words[0] and "flash-4" in words[1] and len(words) == 2
    assert chosen == ["cudnn", "flash", "flash", "flash"]


OPTIONS = ({"window": 9}, {"dropout": 0.1})


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 150])
def test_the_kernel_for_a_soft_cap_skips_no_block_that_it_needs(window):
    """torch compiles its forward for the CPU too, and has no backward there."""
    rows = [[300, 1, 40, 171, 88], [600]]
    q, k, v = (part.detach() for part in random_inputs(rows, head_dim=16))
    documents = Documents.of(batch_of(rows))

    tokens = (part.flatten(0, 1) for part in (q, k, v))
    with torch.no_grad():
        found = flex.capped_attention(*tokens, documents.device_bounds, 0.25, window, 1.5)

    torch.testing.assert_close(found.view(q.shape), attend(q, k, v, documents, window=window, softcap=1.5))

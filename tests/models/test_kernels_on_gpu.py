"""The device's attention and grouped products against their formulas in float64. `make gpu-check` runs these."""

from unittest import mock

import pytest
import torch

from tests.support.attention import HEADS, batch_of, ours_and_plain, random_inputs
from tests.support.device import DEVICE, fused_attention, needs_devices, or_fp16
from trainyard.config.sections.model import Model
from trainyard.plan.shape import decoder_shape
from trainyard_plugins.base.batch import DeviceBatch
from trainyard_plugins.models.attention import Documents, attend, kernels_used
from trainyard_plugins.models.attention.operator import approved
from trainyard_plugins.models.attention.trials import approve_fastest
from trainyard_plugins.models.decoder.grouped import grouped_linear

pytestmark = needs_devices(1)

# Longer than a kernel's block, a single token, equal neighbours, and a whole row.
ROWS = [[150, 1, 33, 33, 83], [300]]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Of a tensor's length. In half precision it is twice the format's epsilon.
LARGEST_ERROR = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2e-5}


@pytest.fixture(params=list(DTYPES))
def dtype(request):
    kernels_used.clear()
    return DTYPES[or_fp16(request.param)]


def assert_close(ours, plain, dtype):
    pairs = zip(ours, plain, strict=True)
    errors = [((mine.double().cpu() - exact).norm() / exact.norm()).item() for mine, exact in pairs]
    assert all(error < LARGEST_ERROR[dtype] for error in errors), errors


def flash_or_tiled(dtype):
    return "flash" if fused_attention(dtype != torch.float32) == "flash" else "tiled"


@pytest.mark.parametrize(("kv_heads", "head_dim"), [(4, 64), (2, 128), (1, 64), (2, 8), (2, 256)])
@pytest.mark.parametrize("has_sinks", [False, True], ids=["plain", "sinks"])
def test_the_fused_kernel(dtype, kv_heads, head_dim, has_sinks):
    asked = {"kv_heads": kv_heads, "head_dim": head_dim, "has_sinks": has_sinks}

    assert_close(*ours_and_plain(ROWS, **asked, device=DEVICE, dtype=dtype), dtype)
    assert kernels_used == {fused_attention(dtype != torch.float32)}


@pytest.mark.parametrize(("window", "has_sinks"), [(2, False), (17, True), (140, False)])
def test_windows(dtype, window, has_sinks):
    asked = {"window": window, "has_sinks": has_sinks, "head_dim": 64}

    assert_close(*ours_and_plain(ROWS, **asked, device=DEVICE, dtype=dtype), dtype)
    assert kernels_used == {flash_or_tiled(dtype)}


@pytest.mark.parametrize("window", [None, 17])
def test_softcap(dtype, window):
    assert_close(*ours_and_plain(ROWS, softcap=1.5, window=window, head_dim=64, device=DEVICE, dtype=dtype), dtype)
    assert kernels_used == {"tiled"}


@pytest.mark.parametrize("softcap", [None, 1.5])
def test_the_fastest_kernel_passes_its_trial_and_is_the_formula(softcap):
    shape, dtype = decoder_shape(Model(hidden=256, heads=HEADS, kv_heads=2), 257), DTYPES[or_fp16("bf16")]

    with mock.patch.dict(approved):
        assert approve_fastest(shape, softcap, torch.empty(0, device=DEVICE).device, dtype) == []
        print(approved)
        assert_close(*ours_and_plain(ROWS, softcap=softcap, head_dim=64, device=DEVICE, dtype=dtype), dtype)


def test_dropout_is_the_formula_with_one_mask_in_forward_and_backward(dtype):
    rate, length = 0.25, 64
    batch = batch_of([[40, 24]])
    documents = Documents.of(DeviceBatch(batch, torch.device(DEVICE)))
    leaves = random_inputs([[length]], kv_heads=2, head_dim=length)
    q, k, v = (leaf.to(DEVICE, dtype) for leaf in leaves)
    upstream = torch.randn(q.shape).to(dtype).double()

    def dropped(values, seed=1):
        torch.manual_seed(seed)
        return attend(q, k, values, documents, dropout=rate).cpu().double()

    # With the identity for values, the output is the weights themselves.
    identity = torch.eye(length, device=DEVICE, dtype=dtype)[None, :, None].repeat(1, 1, 2, 1)
    kept = (dropped(identity) != 0).transpose(1, 2)
    document = (batch["position_ids"][0] == 0).cumsum(0)
    visible = (document[:, None] == document).tril()
    exact_q, exact_k, exact_v = (
        leaf.to(dtype).double().repeat_interleave(HEADS // leaf.shape[2], dim=2).transpose(1, 2) for leaf in leaves
    )
    weights = (exact_q @ exact_k.mT / length**0.5).masked_fill(~visible, -torch.inf).softmax(-1)
    plain = ((weights * kept / (1 - rate)) @ exact_v).transpose(1, 2)

    assert_close(*([out, *torch.autograd.grad(out, leaves, upstream)] for out in (dropped(v), plain)), dtype)
    assert kept[:, :, visible].float().mean().item() == pytest.approx(1 - rate, abs=0.03)
    assert not torch.equal(dropped(identity), dropped(identity, seed=2))
    assert kernels_used == {flash_or_tiled(dtype)}


@pytest.mark.parametrize("counts", [[130, 0, 61, 1], [0, 0, 7, 0], [64, 64, 64, 64]], ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(128, 64), (25, 7)])
def test_grouped_products_with_empty_groups(dtype, counts, outputs, inputs):
    torch.manual_seed(0)
    leaves = [torch.randn(shape).to(dtype).double() for shape in ((sum(counts), inputs), (4, outputs, inputs))]
    rows, weights = (leaf.requires_grad_() for leaf in leaves)
    ends = torch.tensor(counts, device=DEVICE).cumsum(0, dtype=torch.int32)
    plain = torch.cat([part @ weight.T for part, weight in zip(rows.split(counts), weights, strict=True)])
    upstream = torch.randn_like(plain)

    product = grouped_linear(rows.to(DEVICE, dtype), weights.to(DEVICE, dtype), ends).cpu().double()

    ours, exact = ([out, *torch.autograd.grad(out, leaves, upstream)] for out in (product, plain))
    assert_close(ours, exact, dtype)
    assert not ours[2][torch.tensor(counts) == 0].any()

"""The fused functions against the modules that they stand in for, and the bytes that they move."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from tests.support import hf_runs
from tests.support.hf_models import save_model, tiny_config
from tests.support.plans import SMALL, plan_for
from tests.support.ranks import on_ranks
from trainyard.config.sections.model import Lora
from trainyard_plugins.base import formulas, products
from trainyard_plugins.base.formulas import Formula, compile_formulas
from trainyard_plugins.models import fusion
from trainyard_plugins.models.attention import Documents
from trainyard_plugins.models.converters.lora import add_adapters
from trainyard_plugins.models.decoder import grouped
from trainyard_plugins.models.hf.attention import install_attention
from trainyard_plugins.models.hf.swaps import swap_in
from trainyard_plugins.models.linear import linear
from trainyard_plugins.objectives.softmax import SLOPE, STATISTICS, Vocabulary, chunk_loss
from trainyard_plugins.training import trainer
from trainyard_plugins.verification.comparison import compare
from trainyard_plugins.verification.verdict import plan_faults

ALL = {"norms", "rotary positions", "activations", "adapters"}
FORMULAS = [value for value in vars(fusion).values() if isinstance(value, Formula)]
CPU, TOKENS = torch.device("cpu"), 2048


def gradients(model):
    torch.manual_seed(1)
    logits = model(input_ids=torch.arange(20, 44).view(2, -1), use_cache=False).logits
    return logits, torch.autograd.grad(logits.sin().sum(), [one for one in model.parameters() if one.requires_grad])


@pytest.mark.parametrize(
    ("family", "missing"),
    [
        ("qwen3", set()),
        ("gemma2", set()),
        ("phi3", set()),
        ("qwen3_5_text", set()),
        ("qwen3_moe", set()),
        ("gpt_neox", {"norms", "activations"}),
        ("cohere", {"norms", "rotary positions"}),
    ],
)
def test_a_swapped_model_is_the_same_model(family, missing):
    torch.manual_seed(0)
    own = AutoModelForCausalLM.from_config(tiny_config(family)).train()
    add_adapters(own, Lora(rank=4, dropout=0.25, modules=("input_layernorm",)))
    for parameter in own.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
    ours = copy.deepcopy(own)

    swaps = swap_in(ours.modules())

    assert swaps.made == ALL - missing
    assert swaps.declined == ({"the rotary positions of CohereAttention"} if family == "cohere" else set())
    torch.testing.assert_close(gradients(ours), gradients(own), rtol=1e-3, atol=1e-3)


class ClampedMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=50)) * self.up_proj(x))


class EpsilonOutsideRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class OtherGradientRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x * (x.detach().square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()


class RoundingRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x).to(self.weight.dtype)


def test_a_module_that_differs_only_at_the_edges_keeps_its_own_code():
    modules = [
        ClampedMLP(tiny_config("llama")),
        EpsilonOutsideRMSNorm(32),
        OtherGradientRMSNorm(32),
        RoundingRMSNorm(32),
    ]

    swaps = swap_in(modules)

    assert (swaps.made, len(swaps.declined)) == (set(), 4)
    assert not any("forward" in vars(module) for module in modules)


def test_gemmas_small_gains_are_not_rounded_away_in_bf16():
    norm = AutoModelForCausalLM.from_config(tiny_config("gemma2")).model.norm.bfloat16()
    norm.weight.detach().fill_(2**-9)
    x = torch.randn(64, 32).bfloat16()
    expected = norm(x)

    assert swap_in([norm]).made
    assert (norm(x) != expected).float().mean() < 0.01


def test_products_through_onednn_are_torchs(monkeypatch):
    monkeypatch.setattr(products, "_MKL_IS_SLOW", True)
    monkeypatch.setattr(products, "FEWEST_MULTIPLICATIONS", 1)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, 7), (3, 7), (3,))]

    results = [function(*leaves).relu_() for function in (linear, torch.nn.functional.linear)]

    torch.testing.assert_close(*([each, *torch.autograd.grad(each.sin().sum(), leaves)] for each in results))


def test_a_model_may_change_each_fused_result_in_place():
    own = AutoModelForCausalLM.from_config(tiny_config("qwen3"))
    add_adapters(own, Lora(rank=4))
    swap_in((ours := copy.deepcopy(own)).modules())
    for model in (own, ours):
        for name, module in model.named_modules():
            if name.endswith(("norm", "_proj")):
                module.register_forward_hook(lambda _module, _inputs, result: result.mul_(1.5))

    torch.testing.assert_close(gradients(ours), gradients(own), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tokens"), [(torch.float32, 7), (torch.float16, 1)])
def test_the_compiled_loss_takes_a_weight_for_each_token(dtype, tokens):
    logits, targets, weights = (30 * torch.randn(tokens, 999)).to(dtype), torch.arange(tokens), torch.randn(tokens, 1)
    exact = logits.double().requires_grad_()
    losses = torch.nn.functional.cross_entropy(exact, targets, reduction="none")[:, None]

    with mock.patch.dict(formulas._compiled):
        assert compile_formulas([STATISTICS, SLOPE], CPU, dtype) is None
        loss, slope = chunk_loss(logits, targets, weights, Vocabulary(999))

    torch.testing.assert_close(loss, losses.float())
    torch.testing.assert_close(slope, torch.autograd.grad(losses, exact, weights.double())[0].to(dtype))


class Bytes(TorchDispatchMode):
    """Counts what each op reads and writes, outside attention and the products."""

    def __init__(self):
        super().__init__()
        self.total = 0

    def add(self, *tensors):
        self.total += sum(part.nbytes for part in tree_leaves(tensors) if isinstance(part, torch.Tensor))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        is_free = op.is_view or name in ("_unsafe_view", "empty_like", "empty")
        if not (is_free or name in ("mm", "addmm", "products", "attention", "attention_backward")):
            self.add(args, result)
        return result

    def as_one_kernel(self, function, *arguments):
        before, result = self.total, function(*arguments)
        self.total = before
        self.add(arguments, result)
        return result


def bytes_of_a_block(swaps, kernels=()):
    """For each token of Qwen3-8B with adapters of rank 16, in bf16, forward and backward."""
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", num_hidden_layers=1, **sizes))
        add_adapters(model, Lora(rank=16))
    install_attention(model.bfloat16())
    if swaps:
        swap_in(model.modules())
    x, outer = torch.empty(2, 1, TOKENS, 4096, dtype=torch.bfloat16, device="meta")
    angles = model.model.rotary_emb(x, torch.arange(TOKENS, device="meta")[None])
    bounds = torch.empty(TOKENS + 1, dtype=torch.int32, device="meta")
    moved = Bytes()
    with (
        moved,
        mock.patch.dict(formulas._compiled, {one: partial(moved.as_one_kernel, one.function) for one in kernels}),
    ):
        block = model.model.layers[0]
        block(x.requires_grad_(), position_embeddings=angles, documents=Documents(bounds, bounds)).backward(outer)
    return moved.total / TOKENS


def test_a_block_with_adapters_moves_no_more_bytes_than_the_manual_says():
    """One more pass over the residual stream would add 0.016 MB."""
    found = [bytes_of_a_block(False), bytes_of_a_block(True), bytes_of_a_block(True, FORMULAS)]

    assert found[1] < min(found[0] / 2, 1.455e6)
    assert found[2] < 0.555e6


def bytes_of_kernel(formula):
    """The compiler's own count, for each element of the first argument."""
    from torch._inductor import config, metrics

    torch.compiler.reset()
    metrics.reset()
    formula.checked.clear()
    counting = mock.patch.object(metrics, "num_bytes_accessed", 0)
    torch._logging.set_logs(inductor_metrics=True)
    with counting, config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        assert compile_formulas([formula], CPU, torch.bfloat16) is None
        count = metrics.num_bytes_accessed
    torch._logging.set_logs()
    compile_formulas([], CPU, torch.bfloat16)
    return count / formula.example(torch.zeros)[0].numel()


@pytest.mark.slow
def test_each_compiled_formula_reads_and_writes_its_tensors_once():
    found = {formula.function.__name__: round(bytes_of_kernel(formula)) for formula in FORMULAS}

    assert found.pop("_statistics") + found.pop("_slope") == 6  # of the cross-entropy, for each logit
    # The gains' gradient takes a second look at the rows.
    assert found == {"_normalise": 4, "_norm_gradients": 10, "_turn": 4, "_gate": 6, "_gate_gradients": 10}


def test_the_cross_entropy_touches_the_logits_in_its_two_kernels_alone():
    logits, targets = torch.empty(512, 32000, dtype=torch.bfloat16), torch.zeros(512, dtype=torch.long)
    column = torch.ones(512, 1)

    kernels = {STATISTICS: lambda *_: (column, column), SLOPE: lambda same, *_: same}
    with mock.patch.dict(formulas._compiled, kernels), Bytes() as moved:
        chunk_loss(logits, targets, 1.0, Vocabulary(32000))

    assert moved.total - logits.nbytes < 0.01 * logits.numel()  # gather is given them all, and reads one of each row


def warnings_with_a_wrong_compiler(plan):
    def off_by_a_little(function, **_):
        return lambda *given: torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x * 1.01, function(*given))

    said = []
    with mock.patch.object(torch, "compile", off_by_a_little), mock.patch.dict(STATISTICS.checked, clear=True):
        trainer.Trainer(plan, notify=said.append).close()
    return said, STATISTICS.is_compiled


def test_a_kernel_that_computes_something_else_is_left_out_with_a_word():
    (said,), is_used = on_ranks(1, warnings_with_a_wrong_compiler, plan_for(*SMALL, "train.compile=true"))[0]

    assert "the kernel for _statistics differs" in said and not is_used


def compare_with_the_kernels_of_a_gpu(plan):
    with mock.patch.object(fusion, "compile_formulas", lambda _, *where: compile_formulas(FORMULAS, *where)):
        steps = compare(plan, 2)
    return steps, all(formula.is_compiled for formula in FORMULAS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("gemma2", "model=hf lora.rank=2 train.recompute=selective sharding.stage=3"),
        ("qwen3", "model=llama parallel.tp=2 precision=bf16"),
    ],
)
def test_the_compiled_formulas_train_the_plain_model(tmp_path, family, more):
    model = f"model.path={save_model(tmp_path / 'model', family, initializer_range=0.05)}"
    plan = plan_for(
        *more.split(), model, *hf_runs.short_documents(tmp_path), *hf_runs.SETTINGS, "cluster.procs_per_node=2"
    )

    steps, were_compiled = on_ranks(2, compare_with_the_kernels_of_a_gpu, plan)[0]

    assert were_compiled and len(steps) == 2 and plan_faults(steps, plan) == []


def step_with_a_kernel_that_skips_empty_groups(plan):
    def leaving_nan(left, right, offs, product=torch.nn.functional.grouped_mm):
        result, is_empty = product(left, right, offs=offs), offs.diff(prepend=offs[:1] * 0) == 0
        skipped.append(right.ndim == 2 and bool(is_empty.any()))
        return result.masked_fill_(is_empty[:, None, None], torch.nan) if skipped[-1] else result

    skipped = []
    with (
        mock.patch.object(grouped, "skips_empty_groups", lambda _: True),
        mock.patch("torch.nn.functional.grouped_mm", leaving_nan),
    ):
        return compare(plan, 1), any(skipped)


def test_an_expert_with_no_token_gets_no_gradient_from_such_a_kernel(tmp_path):
    model = f"model.path={save_model(tmp_path / 'model', 'mixtral', num_local_experts=64)}"
    plan = plan_for("model=hf", model, *hf_runs.short_documents(tmp_path), *hf_runs.SETTINGS)

    steps, has_skipped = on_ranks(1, step_with_a_kernel_that_skips_empty_groups, plan)[0]

    assert has_skipped and len(steps) == 1 and plan_faults(steps, plan) == []

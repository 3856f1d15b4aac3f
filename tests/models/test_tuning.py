"""QLoRA, what LoRA trains beside its adapters, and frozen parts: against transformers with PEFT."""

import json
import shutil

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.resolver.asking import check, found, rules
from tests.support import hf_runs
from tests.support.hf_models import save_model
from tests.support.plans import SMALL, plan_for
from tests.support.ranks import on_ranks
from trainyard_plugins.base.boxes import Box
from trainyard_plugins.models.converters.quantized import QuantizedLinear
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.training.unsplit import unsplit_model
from trainyard_plugins.verification.comparison import compare
from trainyard_plugins.verification.verdict import faults, tolerance_for

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
TOKENS = torch.arange(40, 60)[None]


def hf(folder, family="llama", **changes):
    return ["model=hf", f"model.path={save_model(folder / family, family, **changes)}"]


def save_adapter(model, folder, **options):
    torch.manual_seed(1)
    config = LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, "init_lora_weights": False} | options)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(folder)
    return f"lora.init_from={folder}"


def assert_same_logits(one, other):
    torch.testing.assert_close(one.eval()(TOKENS).logits, other.eval()(TOKENS).logits, atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "ranks", "stage"), [("llama", 1, 0), ("llama", 2, 3), ("gpt2", 2, 2)])
def test_twenty_steps_of_qlora_are_those_of_transformers_with_peft(tmp_path, cli, family, ranks, stage):
    words = [*hf(tmp_path, family, hidden_size=64, intermediate_size=128), "model.quantize=nf4", "lora.rank=4"]
    start = save_adapter(tmp_path / family, tmp_path / "start", target_modules="all-linear")

    records, steps = hf_runs.train(tmp_path / "run", ranks, *words, start, f"sharding.stage={stage}", "train.steps=20")

    def in_four_bits(adapter):
        base = AutoModelForCausalLM.from_pretrained(tmp_path / family, quantization_config=BitsAndBytesConfig(**NF4))
        for layer in base.modules():  # its kernel for inference on a CPU works in bf16, and has no backward
            layer.support_avx512bf16_for_cpu = False
        return PeftModel.from_pretrained(base, adapter, is_trainable=True)

    plain = in_four_bits(tmp_path / "start")
    assert hf_runs.measures(records) == pytest.approx(hf_runs.plain_steps(plain, steps), rel=1e-3)
    assert cli("export", tmp_path / "run", tmp_path / "merged")[0] == 0
    assert cli("export", tmp_path / "run", tmp_path / "adapter", "--adapter")[0] == 0
    assert_same_logits(hf_runs.load(tmp_path / "merged"), plain)
    assert_same_logits(in_four_bits(tmp_path / "adapter"), plain)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "more"), [("mixtral", "parallel.ep=2"), ("gpt_oss", "lora.experts=true")])
def test_the_export_of_qlora_has_each_expert_as_bitsandbytes_rounds_it(tmp_path, cli, family, more):
    words = [*hf(tmp_path, family), "model.quantize=nf4", "lora.rank=4", more]
    hf_runs.train(tmp_path / "one", 2, *words, "train.steps=1")
    records, steps = hf_runs.train(tmp_path / "two", 2, *words)

    assert cli("export", tmp_path / "one", tmp_path / "merged", "--dtype=fp32")[0] == 0

    merged = hf_runs.load(tmp_path / "merged")
    assert hf_runs.mean_loss(merged, steps[1]).item() == pytest.approx(records[1]["loss"], rel=1e-5)
    if family == "mixtral":
        own, rounded = (
            model.model.layers[0].mlp.experts.down_proj[3] for model in (hf_runs.load(tmp_path / family), merged)
        )
        expected = dequantize_4bit(*quantize_4bit(own.detach(), compress_statistics=True, quant_type="nf4"))
        assert not torch.equal(rounded, own)
        torch.testing.assert_close(rounded, expected)


def test_adapters_that_learned_on_unrounded_experts_keep_them(tmp_path):
    words = [*hf(tmp_path, "mixtral"), "model.quantize=nf4"]
    hf_runs.train(run := tmp_path / "run", 1, *words)
    stored = json.loads((run / "plan.json").read_text())
    assert stored.pop("quantizes_experts")
    (run / "plan.json").write_text(json.dumps(stored))
    again = " ".join([*hf_runs.short_documents(tmp_path), *hf_runs.SETTINGS, *words, "train.steps=3"])

    for way in (f"run.dir={run}", f"train.init_from={run}"):
        report = check(again, way)
        assert not report.plan.quantizes_experts
        assert "these adapters began so" in found(report, "quantize").message


def _bytes_of_blocks(plan):
    trainer = Trainer(plan)
    frozen = [weight for block in trainer.blueprint.blocks for weight in block.parameters() if not weight.requires_grad]
    size = sum(weight.ds_tensor.nbytes for weight in frozen)
    trainer.close()
    return size


@pytest.mark.slow
def test_a_rank_holds_its_share_of_half_a_byte_for_each_weight(tmp_path):
    words = [*hf(tmp_path, hidden_size=256, intermediate_size=1024), "model.quantize=nf4", "lora.rank=4"]
    plan = plan_for(*hf_runs.SETTINGS, *words, "cluster.procs_per_node=2", "sharding.stage=3")

    for size in on_ranks(2, _bytes_of_blocks, plan):
        assert 0.5 < size / plan.shape.block_parameters < 0.54  # of two blocks, on two ranks


@pytest.mark.slow
def test_a_compiled_layer_keeps_no_decoded_weight_for_backward():
    plain, kept = torch.nn.Linear(256, 512, bias=False), []
    layer, x = QuantizedLinear(plain, "nf4"), torch.randn(4, 256, requires_grad=True)
    layer.packed = torch.nn.Parameter(layer.encode(plain.weight.detach(), torch.float32), requires_grad=False)

    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved.nbytes) or saved, lambda same: same):
        result = torch.compile(layer, fullgraph=True)(x)

    assert 0 < sum(kept) <= layer.packed.nbytes
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x), torch.autograd.grad(layer(x).sum(), x))


def case(line, wide=False):
    return pytest.param(line, marks=pytest.mark.matrix if wide else pytest.mark.slow)


QLORA = "model.quantize=nf4 lora.rank=2"


@pytest.mark.parametrize(
    "line",
    [
        case(f"llama {QLORA} sharding.stage=3 precision=bf16 train.recompute=true lora.modules=[lm_head]"),
        case(f"qwen3_moe {QLORA} lora.experts=true"),
        case("qwen3_moe model.quantize=int8 lora.rank=2 sharding.stage=3"),
        case("gpt2 model.quantize=int8 lora.rank=2 precision=bf16 train.compile=true", wide=True),
        case(f"deepseek_v3 {QLORA} parallel.ep=2 sharding.stage=3"),
        case(f"qwen3 {QLORA} parallel.pp=2 lora.modules=[embed_tokens]"),
        case("jamba lora.rank=2 sharding.stage=3 batch.micro_size=1"),
        case(f"qwen3_5_text {QLORA} sharding.stage=2 sharding.overlap=true"),
        case("model.freeze=[embed_tokens,layers.0] sharding.stage=3"),
        case(f"llama {QLORA} sharding.stage=1 train.recompute=selective", wide=True),
        case(f"llama {QLORA} sharding.stage=3 sharding.offload_param=true sharding.offload_optimizer=true", wide=True),
        case(f"llama {QLORA} parallel.cp=2", wide=True),
        case(f"llama {QLORA} precision=fp16 precision.level=O1", wide=True),
        case(f"llama {QLORA} train.compile=true", wide=True),
        case(f"qwen2_moe {QLORA} parallel.ep=2", wide=True),
        case(f"mamba {QLORA} sharding.stage=3", wide=True),
        case(f"gpt_oss {QLORA} lora.experts=true sharding.stage=3 train.recompute=true", wide=True),
        case("llama lora.rank=2 lora.modules=[embed_tokens,input_layernorm,down_proj] parallel.tp=2", wide=True),
        case("llama model.train_only=[self_attn] parallel.tp=2", wide=True),
        case("model.train_only=[lm_head] model.tie_embeddings=true parallel.cp=2 sharding.stage=2", wide=True),
    ],
)
def test_it_trains_the_model_of_one_plain_process(tmp_path, line):
    first, *words = line.split()
    model = [*SMALL, first] if "=" in first else hf(tmp_path, first)
    plan = plan_for(*model, *hf_runs.SETTINGS, "cluster.procs_per_node=2", *words)

    steps = on_ranks(2, compare, plan, 2)[0]

    assert len(steps) == 2
    assert faults(steps, tolerance_for(plan), is_sgd=True) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "llama",
            {"target_modules": r".*\.1\.self_attn\.[qv]_proj", "modules_to_save": ["lm_head"], "use_rslora": True},
        ),
        (
            "qwen3_moe",
            {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        ),
    ],
)
def test_an_adapter_goes_on_training_with_the_keys_that_the_fix_gives(tmp_path, cli, family, options):
    words = hf(tmp_path, family, output_router_logits=False)
    words.append(save_adapter(tmp_path / family, tmp_path / "start", **options))
    words += found(check("", *words), "lora-init-from").fix

    records, steps = hf_runs.train(tmp_path / "run", 2, *words, "sharding.stage=3")

    plain = PeftModel.from_pretrained(hf_runs.load(tmp_path / family), tmp_path / "start", is_trainable=True)
    assert hf_runs.measures(records) == pytest.approx(hf_runs.plain_steps(plain, steps), rel=1e-4)
    assert cli("export", tmp_path / "run", tmp_path / "merged")[0] == 0
    assert cli("export", tmp_path / "run", tmp_path / "adapter", "--adapter")[0] == 0
    assert_same_logits(hf_runs.load(tmp_path / "merged"), plain)
    assert_same_logits(PeftModel.from_pretrained(hf_runs.load(tmp_path / family), tmp_path / "adapter"), plain)


@pytest.mark.slow
def test_lora_learns_added_tokens_in_a_tied_embedding(tmp_path, cli):
    words = [*hf(tmp_path, tie_word_embeddings=True, vocab_size=257), "lora.rank=2", "data.added_tokens=[train,coal]"]
    words += ["lora.targets=['.*[.]0[.]mlp[.].*']"]

    hf_runs.train(tmp_path / "run", 1, *words)

    assert cli("export", tmp_path / "run", tmp_path / "merged")[0] == 0
    assert cli("export", tmp_path / "run", tmp_path / "adapter", "--adapter")[0] == 0
    merged = hf_runs.load(tmp_path / "merged")
    assert not torch.equal(*merged.lm_head.weight[257:])
    assert sum(".lora_A." in key for key in load_file(tmp_path / "adapter/adapter_model.safetensors")) == 3
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), merged)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hf", "llama"])
def test_frozen_parts_stay_as_the_earlier_run_left_them(tmp_path, cli, kind):
    words = [*hf(tmp_path), f"model={kind}"]
    hf_runs.train(tmp_path / "first", 1, *words)
    cli("export", tmp_path / "first", tmp_path / "start")
    words += ["model.train_only=[layers.1,lm_head]", "model.freeze=['.*norm']"]
    checkpoint = "checkpoints/step-00000002"

    records, steps = hf_runs.train(tmp_path / "run", 1, *words, f"train.init_from={tmp_path / 'first' / checkpoint}")

    plain = hf_runs.load(tmp_path / "start")
    for name, parameter in plain.named_parameters():
        parameter.requires_grad_(("layers.1" in name or "lm_head" in name) and "norm" not in name)
    assert hf_runs.measures(records) == pytest.approx(hf_runs.plain_steps(plain, steps), rel=1e-4)
    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0
    assert_same_logits(hf_runs.load(tmp_path / "out"), plain)
    shutil.rmtree(tmp_path / "first")
    _, weights = unsplit_model(plan_for(*words, *hf_runs.SETTINGS, f"train.init_from={tmp_path / 'run'}"))
    for name, values in plain.named_parameters():
        torch.testing.assert_close(weights.read(name, Box.whole(values.shape)), values, atol=1e-4, rtol=1e-4)


def publish(folder, tensors, settings):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def in_mxfp4(folder):
    tensors = load_file(save_model(folder, "gpt_oss", intermediate_size=32) / "model.safetensors")
    expected = {}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales).float()
    publish(folder, tensors, {"quant_method": "mxfp4"})
    return expected


def in_fp8(folder):
    tensors, name = load_file(save_model(folder) / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    values, scales = tensors[name].to(torch.float8_e4m3fn), torch.rand(4, 2)
    publish(
        folder,
        tensors | {name: values, f"{name}_scale_inv": scales},
        {"quant_method": "fp8", "weight_block_size": [16, 16]},
    )
    return {name: values.float() * torch.kron(scales, torch.ones(16, 16))[:50]}


def in_nf4(folder):
    source = save_model(folder.with_name("source"), intermediate_size=64)
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=BitsAndBytesConfig(**NF4))
    model.save_pretrained(folder)
    return model.dequantize(torch.float32).state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("write", [in_mxfp4, in_fp8, in_nf4])
def test_a_model_that_was_published_quantised_is_dequantised(tmp_path, cli, write):
    expected = write(tmp_path / "model")
    words = ["model=hf", f"model.path={tmp_path / 'model'}", "data.tokenizer=bytes"]

    _, weights = unsplit_model(plan_for(*words, *hf_runs.SETTINGS))

    for name, values in expected.items():
        torch.testing.assert_close(weights.read(name, Box.whole(values.shape)).float(), values)
    records, steps = hf_runs.train(tmp_path / "run", 1, *words, "optimizer.lr=1e-12")
    assert cli("export", tmp_path / "run", tmp_path / "out", "--dtype=fp32")[0] == 0
    assert hf_runs.mean_loss(hf_runs.load(tmp_path / "out"), steps[0]).item() == pytest.approx(records[0]["loss"], 1e-5)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return hf(tmp_path_factory.mktemp("rules"))


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        ("model.quantize=nf4 lora.rank=0", "quantize"),
        (f"{QLORA} parallel.tp=2", "quantize"),
        (f"{QLORA} precision=bf16 precision.fp8=rowwise", "quantize"),
        ("model.freeze=[embed_token]", "frozen-parts"),
        ("model.freeze=['.*']", "frozen-parts"),
        ("model.freeze=[norm] model=llama parallel.pp=2", "frozen-parts"),
        ("lora.rank=2 lora.modules=[lm_haed]", "lora-modules"),
        ("lora.rank=2 lora.modules=[layers]", "lora-modules"),
        ("lora.rank=2 lora.targets=['(q']", "lora-targets"),
        ("lora.rank=2 lora.experts=true", "lora-experts"),
    ],
)
def test_what_cannot_work_is_refused_with_a_fix(llama, line, rule):
    words = [*llama, *line.split()]

    report = check("", *words)

    assert not report.ok
    assert check("", *words, *found(report, rule).fix).ok


def test_no_command_drops_an_adapter_that_is_not_found(llama):
    report = check("lora.rank=2 lora.init_from=nowhere", *llama)

    assert rules(report.left_to_user) == ["lora-init-from"] and not report.fix

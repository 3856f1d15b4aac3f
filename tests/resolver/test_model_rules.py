"""What `check` says of Hugging Face models and of LoRA."""

import json

import pytest

from trainyard import check
from trainyard.plan.families import family_shape

LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "max_position_embeddings": 128,
}


@pytest.fixture
def model(tmp_path):
    def overrides(kind, **changes):
        stated = {name: value for name, value in (LLAMA | changes).items() if value is not None}
        (tmp_path / "config.json").write_text(json.dumps(stated))
        return [f"model={kind}", f"model.path={tmp_path}", "model.pretrained=false", "cluster.device=cpu"]

    return overrides


def refusal(overrides, rule):
    """The only error, whose fix must work."""
    (finding,) = check(overrides).errors
    assert finding.rule == rule
    assert check([*overrides, *finding.fix]).ok
    return finding


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "granite"}, "is a granite model"),
        ({"attention_bias": True}, "biases"),
        ({"mlp_bias": True}, "biases"),
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn rope scaling"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, "dynamic rope scaling"),
        ({"partial_rotary_factor": 0.5}, "a part of each head"),
        ({"model_type": "mistral", "sliding_window": 63}, "sliding window of 63"),
        ({"model_type": "mixtral", "num_local_experts": 4, "router_jitter_noise": 0.1}, "noise"),
        ({"attention_dropout": 0.1}, "dropout inside its attention"),
        ({"intermediate_size": None}, "lacks one of the model's sizes"),
    ],
)
def test_what_the_built_in_decoder_cannot_compute_is_refused(model, changes, cause):
    assert cause in refusal(model("llama", **changes), "decoder-takes-model").message


def test_a_llama_gets_tp_and_pp_in_the_built_in_decoder(model):
    assert check([*model("llama"), "parallel.tp=2", "parallel.pp=2"]).ok


def test_llama_needs_a_path():
    assert [finding.keys for finding in check(["model=llama"]).errors] == [["model.path"]]


def test_quantised_weights_are_refused(model, tmp_path):
    (tmp_path / "model.safetensors").touch()
    asked = [
        *model("hf", quantization_config={"quant_method": "gptq"}),
        "model.pretrained=true",
        "data.tokenizer=bytes",
    ]

    (finding,) = check(asked).errors

    assert "quantised" in finding.message


def test_lora_needs_a_hugging_face_model(model):
    assert refusal(["lora.rank=4"], "lora-model").fix == ["lora.rank=0"]
    assert refusal([*model("llama"), "lora.rank=4"], "lora-model").fix == ["model=hf"]
    assert check([*model("hf"), "lora.rank=4", "parallel.tp=2"]).ok


def test_a_mistyped_target_is_refused_though_the_others_match(model):
    finding = refusal([*model("hf"), "lora.rank=4", "lora.targets=[q_proj,vproj]"], "lora-targets")

    assert "Did you mean v_proj?" in finding.message


def test_a_family_that_might_leak_gets_a_note(model):
    assert "unproven-family" in [finding.rule for finding in check(model("hf", model_type="bloom")).findings]
    assert "unproven-family" not in [finding.rule for finding in check(model("hf")).findings]


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        ("hf", "lora.alpha=8"),
        ("hf", "lora.targets=[q_proj]"),
        ("hf", "model.aux_loss_weight=1"),
        ("llama", "model.aux_loss_weight=1"),
        ("llama", "model.layers=1"),
    ],
)
def test_a_key_without_effect_is_reported(model, kind, setting):
    messages = [finding.message for finding in check([*model(kind), setting]).findings]

    assert any(message.startswith(f"{setting.partition('=')[0]} has no effect") for message in messages)


@pytest.mark.parametrize("name", [name for name in LLAMA if name not in ("model_type", "max_position_embeddings")])
@pytest.mark.parametrize("value", [float("inf"), float("nan"), -1, 1e30, "many"])
def test_an_impossible_size_gives_no_shape(name, value):
    assert family_shape(LLAMA)
    assert family_shape(LLAMA | {name: value}) is None

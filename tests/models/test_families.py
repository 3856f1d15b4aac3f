"""Each family's network, in one process, against transformers' own forward pass."""

import json
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.support.hf_models import LLAMA, save_model
from tests.support.hf_runs import load, mean_loss
from tests.support.plans import plan_for
from trainyard import check
from trainyard.errors import Refused
from trainyard.plan.families import FAMILIES
from trainyard.plan.survey import PACKED as PACKED_ROUTE
from trainyard.plan.survey import PADDED, UNPADDED, WHOLE_LOGITS
from trainyard_plugins.base.batch import IGNORED
from trainyard_plugins.base.boxes import Box
from trainyard_plugins.base.mesh import Mesh
from trainyard_plugins.models.attention import Documents
from trainyard_plugins.models.build import build_blueprint
from trainyard_plugins.models.hf import state
from trainyard_plugins.models.hf.unpacking import PADDING, unpack
from trainyard_plugins.verification.plain_models import transformers_model

LENGTHS = [[7, 1, 1, 11, 4], [2, 22]]  # of the documents in each row
POSITIONS = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in LENGTHS])
TOKENS, LABELS = torch.randint(256, (2, *POSITIONS.shape), generator=torch.Generator().manual_seed(0))
PACKED = {"input_ids": TOKENS, "labels": LABELS, "position_ids": POSITIONS}


def plan_of(folder, *overrides):
    return plan_for("model=hf", f"model.path={folder}", "data.tokenizer=bytes", "data.seq_len=24", *overrides)


def filled(plan):
    blueprint = build_blueprint(plan, Mesh())
    for parameter, part in blueprint.placements.items():
        values = blueprint.source.read(part.name, part.box).float().clone()
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(values, parameter.requires_grad))
    return blueprint


def loss_of(blueprint, batch=PACKED):
    return blueprint.network(batch, None, 1.0).loss_sum.item() / batch["labels"].numel()


STAY_PACKED = [*FAMILIES, "gemma", "gemma3_text", "gpt_oss", "olmo2", "phi3", "qwen2_moe", "qwen3_moe", "smollm3"]
ROUTES = dict.fromkeys(STAY_PACKED, PACKED_ROUTE) | {"cohere": WHOLE_LOGITS, "bloom": PADDED, "mamba": PACKED_ROUTE}


@pytest.mark.parametrize("family", ROUTES)
def test_packed_documents_give_the_loss_of_each_alone(tmp_path, family):
    plan = plan_of(save_model(tmp_path, family))
    blueprint = filled(plan)
    assert (plan.route, blueprint.warnings) == (ROUTES[family], [])
    blueprint.network.eval()
    joined = PACKED | {"position_ids": torch.arange(24).expand(2, -1)}

    alone = mean_loss(load(tmp_path), [PACKED]).item()

    assert loss_of(blueprint) == pytest.approx(alone, rel=1e-6)
    assert loss_of(blueprint, joined) != pytest.approx(alone, rel=1e-5), "a leak would show"


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 100.0}
CHUNKS = {"attention_chunk_size": 40, "intermediate_size_mlp": 16, "num_local_experts": 2, "intermediate_size": 16}


@pytest.mark.parametrize(
    ("family", "changes", "route"),
    [
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 40}, UNPADDED),
        ("llama4_text", CHUNKS, PADDED),
    ],
)
def test_what_only_long_rows_bring_out_is_found_before_the_first_step(tmp_path, family, changes, route):
    save_model(tmp_path, family, **changes)
    tokens = torch.randint(256, (2, 64), generator=torch.Generator().manual_seed(0))
    positions = torch.stack([torch.arange(64) % 50, torch.arange(64) % 9])
    batch = {"input_ids": tokens, "labels": tokens.flip(1), "position_ids": positions}

    short, long = (filled(plan_of(tmp_path, f"data.seq_len={length}")) for length in (24, 64))

    assert not short.warnings
    assert f"takes the {route} route" in long.warnings[0]
    assert loss_of(long, batch) == pytest.approx(mean_loss(load(tmp_path), [batch]).item(), rel=1e-6)


def test_a_state_that_crosses_documents_is_found_while_its_weights_are_still_zero(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "mixers", lambda _: [])  # as for a family of a new build
    model = load(save_model(tmp_path, "lfm2", layer_types=["conv", "full_attention"]))
    torch.nn.init.zeros_(model.model.layers[0].conv.out_proj.weight)
    model.save_pretrained(tmp_path)

    blueprint = filled(replace(plan_of(tmp_path), route=PACKED_ROUTE))

    assert f"takes the {PADDED} route" in blueprint.warnings[0]


def test_unpacking_bounds_the_padding_and_keeps_every_counted_token():
    needed = torch.ones_like(TOKENS, dtype=torch.bool)
    needed[0, 7] = False  # a document of its own

    passes = unpack(Documents.of(PACKED), needed)

    assert all(places.numel() <= TOKENS.numel() for places in passes)
    kept = torch.cat([places[places != PADDING] for places in passes])
    assert kept.sort().values.equal(needed.flatten().nonzero().flatten())


def test_an_unpacked_batch_with_nothing_to_learn_has_a_loss_of_zero(tmp_path):
    blueprint = filled(plan_of(save_model(tmp_path, "bloom")))

    assert loss_of(blueprint, PACKED | {"labels": torch.full_like(LABELS, IGNORED)}) == 0


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe"])
def test_the_balancing_loss_is_that_of_transformers(tmp_path, family):
    save_model(tmp_path, family, output_router_logits=True, router_aux_loss_coef=0.5)

    expected = load(tmp_path)(TOKENS, position_ids=POSITIONS, use_cache=False, labels=LABELS, shift_labels=LABELS)

    assert expected.aux_loss > 1
    assert loss_of(filled(plan_of(tmp_path))) == pytest.approx(expected.loss.item(), rel=1e-6)


@pytest.mark.parametrize("asked", [True, False])
def test_the_balancing_loss_is_turned_on_and_off_without_a_copy_of_the_model(tmp_path, asked):
    save_model(tmp_path, "mixtral", output_router_logits=not asked, router_aux_loss_coef=0.5)
    plan = plan_of(tmp_path, f"model.balancing_loss={asked}")

    given = {"position_ids": POSITIONS, "labels": LABELS, "shift_labels": LABELS, "output_router_logits": asked}

    assert loss_of(filled(plan)) == pytest.approx(
        load(tmp_path)(TOKENS, use_cache=False, **given).loss.item(), rel=1e-6
    )
    assert ("batch.micro_size" in plan.learning) == asked


def test_a_model_without_experts_is_refused_a_balancing_loss(tmp_path):
    words = ["model=hf", f"model.path={save_model(tmp_path)}", "data.tokenizer=bytes", "model.balancing_loss=true"]

    assert "balancing-loss" in [finding.rule for finding in check(words).findings]


def test_padding_changes_no_balancing_loss(tmp_path):
    save_model(tmp_path, "qwen3_moe", router_aux_loss_coef=1.0)
    tokens, labels = TOKENS[:1, :10], LABELS[:1, :10]
    padded = {"input_ids": F.pad(tokens, (0, 14)), "labels": F.pad(labels, (0, 14), value=IGNORED)}
    padded["position_ids"] = torch.cat([torch.arange(10), torch.arange(14)])[None]

    expected = load(tmp_path)(tokens, labels=labels, shift_labels=labels).loss

    assert filled(plan_of(tmp_path)).network(padded, None, 1.0).loss_sum.item() / 10 == pytest.approx(expected.item())


def test_an_output_layer_with_values_of_its_own_is_not_tied_as_in_from_pretrained(tmp_path):
    change_config(save_model(tmp_path), tie_word_embeddings=True)

    assert loss_of(filled(plan_of(tmp_path))) == pytest.approx(mean_loss(load(tmp_path), [PACKED]).item(), rel=1e-6)
    assert check(["model=llama", f"model.path={tmp_path}"]).fix == ["model=hf"]


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 500.0},
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {
            "rope_theta": 100.0,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 32,
            },
        },
    ],
    ids=["plain", "linear", "llama3"],
)
def test_the_built_in_decoder_has_the_logits_of_transformers(tmp_path, rope):
    config = json.loads((save_model(tmp_path) / "config.json").read_text())
    del config["rope_parameters"]  # published models state it as transformers 4 did
    (tmp_path / "config.json").write_text(json.dumps(config | rope))
    network, normed = filled(plan_of(tmp_path, "model=llama")).network, []
    network.norm.register_forward_hook(lambda *call: normed.append(call[-1]))

    network(PACKED, None, 1.0)

    expected = load(tmp_path)(TOKENS, position_ids=POSITIONS, use_cache=False).logits
    torch.testing.assert_close(normed[0] @ network.lm_head.weight.T, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_counts_of_parameters_are_exact(tmp_path, family):
    targets = {"gpt2": "c_proj", "gpt_neox": "dense"}.get(family, "q_proj,self_attn.v_proj")
    save_model(tmp_path, family)
    for chosen in ("", targets):
        plan = plan_of(tmp_path, "model.pretrained=false", "lora.rank=2", f"lora.targets=[{chosen}]")
        model, parameters = transformers_model(plan)
        draft = check(["model=hf", f"model.path={tmp_path}", "lora.rank=2", f"lora.targets=[{chosen}]"]).draft

        assert parameters.keys() == {part.name for part in filled(plan).placements.values()}
        assert model.num_parameters(only_trainable=True) == draft.adapter_parameters
        assert model.num_parameters() - model.num_parameters(only_trainable=True) == plan.shape.parameters


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "mixtral", "mamba"])
def test_random_weights_are_drawn_as_the_family_draws_them_from_the_seed_alone(tmp_path, family):
    save_model(tmp_path, family)
    plans = [plan_of(tmp_path, "model.pretrained=false", f"train.seed={seed}") for seed in (0, 0, 1)]
    first, again, other = ({p.name: w for w, p in filled(plan).placements.items()} for plan in plans)

    for name, usual in transformers_model(plans[0])[1].items():
        assert first[name].equal(again[name])
        if usual.std() == 0:
            assert first[name].equal(usual), name
        elif usual.numel() >= 500:
            assert first[name].std().item() == pytest.approx(usual.std().item(), rel=0.15), name
            assert not first[name].equal(other[name])


def test_pickled_weights_of_the_base_model_alone_are_read(tmp_path):
    model = load(save_model(tmp_path, "gpt2"))
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.transformer.state_dict(), tmp_path / "pytorch_model.bin")

    blueprint = filled(plan_of(tmp_path, "model.dropout=0"))

    assert loss_of(blueprint) == pytest.approx(mean_loss(model, [PACKED]).item(), rel=1e-6)


def test_any_box_of_stacked_experts_is_read_from_their_separate_matrices(tmp_path):
    name, box = "model.layers.1.mlp.experts.gate_up_proj", Box((9, 20, 3), (3, 9, 5))
    save_model(tmp_path, "mixtral", num_local_experts=12)

    source = build_blueprint(plan_of(tmp_path), Mesh()).source

    assert source.read(name, box).equal(load(tmp_path).get_parameter(name)[box.slices()])


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize("kind", ["hf", "llama"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: next(folder.glob("model-00002-*")).unlink(), "lacks model-00002"),
        (lambda folder: next(folder.glob("model-00002-*")).write_bytes(b"cut"), "model-00002.* cannot be read"),
        (lambda folder: next(folder.glob("*.index.json")).write_text("{"), "index.json is damaged"),
        (lambda folder: change_config(folder, num_hidden_layers=3), "layers.2.* lack it"),
        (lambda folder: change_config(folder, intermediate_size=LLAMA["intermediate_size"] + 1), r"as \[50, 32\]"),
    ],
)
def test_damaged_weights_are_named(tmp_path, kind, damage, message):
    plan = plan_of(save_model(tmp_path, shard_size="40KB"), f"model={kind}")
    damage(tmp_path)

    (finding,) = check([f"model={kind}", f"model.path={tmp_path}"]).errors

    assert re.search(message, finding.message)
    if "config.json" not in finding.message:  # a rank says the same of files that were damaged since
        with pytest.raises(Refused, match=message):
            filled(plan)


@pytest.mark.parametrize(("family", "kind"), [("mixtral", "llama"), ("qwen3_moe", "hf"), ("gpt_oss", "hf")])
def test_experts_are_grouped_products_and_nothing_has_the_size_of_the_row_squared(tmp_path, family, kind):
    network, row = filled(plan_of(save_model(tmp_path, family), f"model={kind}")).network, 1000
    tokens = torch.randint(256, (1, row))
    batch = {"input_ids": tokens, "labels": tokens, "position_ids": torch.arange(row)[None] % 20}

    with torch.profiler.profile(record_shapes=True) as profiler:
        network(batch, None, 1.0).loss_sum.backward()

    assert "aten::_grouped_mm" in {event.name for event in profiler.events()}
    shapes = [shape for event in profiler.events() for shape in event.input_shapes]
    assert not [shape for shape in shapes if shape.count(row) > 1]

"""A sample of `make families`, and models with towers on several ranks."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import families
from tests.support.hf_runs import mean_loss, measures, plain_steps, train
from tests.support.ranks import on_ranks
from trainyard.cli import main

pytestmark = pytest.mark.slow

SAMPLE = {
    "deepseek_v3": "packed",  # latent attention, and shared experts under LoRA
    "gemma3": "packed",  # trains with its tower
    "mistral3": "packed",  # has no causal class
    "qwen2_5_vl": "packed",
    "granite": "whole-logits",
    "qwen3_5_moe": "packed",  # trains without its tower, and is exported with it
    "nemotron_h": "packed",
    "mamba": "packed",  # has no attention
}
PUBLISHED = {"granite": {"logits_scaling": 8.0}}  # the default is 1, which needs no other route


def save_and_train(family, folder):
    config = families.save_tiny_model(family, folder / "source") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | PUBLISHED.get(family, {})))
    return families.train_family(config.parent)


@pytest.mark.parametrize("family", SAMPLE)
def test_it_is_counted_trained_and_exported_as_in_transformers(tmp_path, family):
    assert on_ranks(1, save_and_train, family, tmp_path) == [(families.TRAINS, SAMPLE[family])]


@pytest.mark.parametrize(("family", "stage"), [("mistral3", 3), ("qwen3_5", 3), ("gemma3", 2)])
def test_the_text_side_trains_on_two_ranks_and_all_else_is_exported_as_it_was(tmp_path, family, stage):
    source, out = families.save_tiny_model(family, tmp_path / "source"), tmp_path / "out"
    plain, before = families.load(source), load_file(source / "model.safetensors")
    before["mtp.draft.weight"] = torch.ones(3)  # for a server, and unknown to transformers
    save_file(before, source / "model.safetensors")
    (source / "preprocessor_config.json").write_text(json.dumps({"size": 7}))
    layout = ["model=hf", f"model.path={source}", f"sharding.stage={stage}", "optimizer.weight_decay=1e-6"]

    records, steps = train(tmp_path / "run", 2, *layout)
    assert main(["export", str(tmp_path / "run"), str(out)]) == 0

    assert measures(records) == pytest.approx(plain_steps(plain, steps), rel=1e-4)
    after = load_file(out / "model.safetensors")
    unchanged = {name for name in before if before[name].equal(after[name])}
    assert unchanged == {name for name in before if "language_model" not in name and "lm_head" not in name}
    exported = type(plain).from_pretrained(out)
    assert mean_loss(exported, steps[0]).item() == pytest.approx(mean_loss(plain, steps[0]).item(), rel=1e-4)
    assert json.loads((out / "preprocessor_config.json").read_text()) == {"size": 7}

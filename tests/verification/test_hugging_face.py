import json

import pytest

from tests.support.hf_models import save_model, tiny_config
from tests.support.plans import plan_for
from tests.support.ranks import on_ranks
from trainyard import check
from trainyard.planner.scale_down import scale_down
from trainyard_plugins.verification.verdict import verify

CHAT = ["data=chat", f"data.path={__file__.replace('verification/test_hugging_face.py', 'support/chat.jsonl')}"]
CHAT += ["data.tokenizer=bytes", "data.seq_len=48", "batch.global_size=2", "cluster.device=cpu"]


def assert_verified(*overrides):
    verdict = on_ranks(2, verify, plan_for(*overrides), 1)[0]
    assert [part["faults"] for part in verdict["passes"]] == [[]] * 4


@pytest.mark.parametrize(("family", "more"), [("llama", "lora.rank=2"), ("bloom", "sharding.stage=2")])
def test_verify_says_yes(family, more, tmp_path):
    assert_verified("model=hf", f"model.path={save_model(tmp_path, family)}", *CHAT, "cluster.procs_per_node=2", more)


@pytest.mark.parametrize(("family", "more"), [("qwen3", "parallel.tp=2"), ("gpt2", "sharding.stage=3")])
def test_a_large_model_is_shrunk_from_its_config_alone(family, more, tmp_path):
    config = tiny_config(family).to_dict() | {"n_embd" if family == "gpt2" else "hidden_size": 1 << 19}
    (folder := tmp_path / "large").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    asked = ["model=hf", f"model.path={folder}", "model.pretrained=false", *CHAT, "cluster.procs_per_node=2", more]

    overrides, remarks = scale_down(check(asked).draft, tmp_path)

    assert remarks[0].startswith("The model is shrunk")
    assert_verified(*asked, *overrides)

"""Tokens that are added grow the embedding, and the export stops at the one that ended the run's answers."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.data.preparing import chat, write_lines
from tests.resolver.asking import check, rules
from tests.support.hf_models import save_model
from tests.support.hf_runs import load, train
from trainyard.cli import main

TEMPLATE = (
    "{% for m in messages %}{{ '<|turn|>' + m.role + ':' + m.content + '<|over|>' }}{% endfor %}"
    "{{ '<|turn|>assistant:' if add_generation_prompt }}"
)


@pytest.fixture
def asked(tmp_path):
    (tmp_path / "turns.jinja").write_text(TEMPLATE)
    source = save_model(tmp_path / "source", vocab_size=257)
    chats = write_lines(tmp_path / "a.jsonl", [chat("?", "ok")])
    data = ["data=chat", f"data.path={chats}", f"data.chat_template={tmp_path / 'turns.jinja'}", "data.tokenizer=null"]
    return [f"model.path={source}", *data, "data.added_tokens=['<|turn|>','<|over|>','<|spare|>']", "data.seq_len=32"]


@pytest.mark.parametrize("layout", ["model=hf sharding.stage=3", "model=llama parallel.tp=2"])
def test_the_export_has_the_tokens_and_stops_at_the_trained_one(tmp_path, asked, layout):
    train(tmp_path / "run", 2, *layout.split(), *asked, "batch.global_size=4", "clipping.max_norm=1", "train.steps=30")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0

    tokenizer, model = AutoTokenizer.from_pretrained(tmp_path / "out"), load(tmp_path / "out")
    prompt = tokenizer.apply_chat_template(chat("?")["messages"], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :]

    assert tokenizer.decode(answer) == "ok<|over|>"
    assert model.generation_config.eos_token_id == [256, 258]
    rows, old_rows = (one.get_input_embeddings().weight for one in (model, load(tmp_path / "source")))
    assert len(rows) == len(tokenizer) == 260
    torch.testing.assert_close(rows[259], old_rows.mean(0))  # it is never an input


def test_lora_learns_them_in_whole_embeddings(asked):
    assert check("model=hf lora.rank=2", *asked).plan.config.lora.modules == ("model.embed_tokens", "lm_head")
    assert rules(check("model=hf lora.rank=2 lora.modules=[]", *asked).errors) == ["lora-added-tokens"]

"""Whole jobs with published models: train on two ranks, match the Trainer, export, load and generate."""

import json
import math
import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from tests.support.commands import losses, metrics, succeeded, trainyard
from tests.support.hf_runs import documents, load, mean_loss
from trainyard.cli import main
from trainyard.plan import Plan
from trainyard_plugins.base.batch import IGNORED
from trainyard_plugins.data.corpus import Corpus
from trainyard_plugins.data.order import Order

pytestmark = pytest.mark.slow
STEPS, LR, DECAY = 20, 5e-5, 0.01
GOODS = ("coal", "grain", "timber", "salt", "wool", "steel", "sand", "milk")
PLACES = ("coast", "mill", "depot", "port", "quarry")


def write_records(path, kind):
    generator = random.Random(0)

    def record():
        goods, place, road = generator.choice(GOODS), generator.choice(PLACES), generator.randrange(1, 30)
        answer = f"Road {road} takes the {goods} to the {place}." + " Mind the points." * generator.randrange(2)
        turns = {"system": "Yard.", "user": f"The {goods}?", "assistant": answer}
        chat = {"messages": [{"role": role, "content": content} for role, content in turns.items()]}
        return chat if kind == "chat" else {"text": answer}

    path.write_text("".join(json.dumps(record()) + "\n" for _ in range(100)))
    return path


def padded(steps):
    """One step's documents as the Trainer usually gets them: a row each, padded, with labels not yet shifted."""
    pairs = [(tokens, labels) for tokens, labels in documents(steps) if (labels != IGNORED).any()]
    rows = [torch.cat([tokens, labels[-1:].clamp(min=0)]) for tokens, labels in pairs]
    targets = [torch.cat([torch.tensor([IGNORED]), labels]) for _, labels in pairs]
    return {
        "input_ids": pad_sequence(rows, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
        "labels": pad_sequence(targets, batch_first=True, padding_value=IGNORED),
    }


def trainer_losses(model, steps, folder):
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=1,
        max_steps=STEPS,
        learning_rate=LR,
        weight_decay=DECAY,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    (trainer := Trainer(model, arguments, padded, steps)).train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


GPT2_WITHOUT_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


@pytest.mark.parametrize(
    ("path", "kind", "seq_len", "stage", "no_dropout"),
    [
        ("distilbert/distilgpt2", "text", 24, 2, GPT2_WITHOUT_DROPOUT),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "chat", 40, 1, {}),
    ],
    ids=["distilgpt2", "SmolLM2"],
)
def test_a_whole_job(tmp_path, path, kind, seq_len, stage, no_dropout):
    run, out = tmp_path / "run", tmp_path / "out"
    overrides = f"""model=hf model.path={path} model.dropout=0 data={kind} data.seq_len={seq_len}
        data.eval_fraction=0.06 cluster.device=cpu cluster.procs_per_node=2 sharding.stage={stage}
        batch.global_size=2 train.steps={STEPS} optimizer.lr={LR} optimizer.weight_decay={DECAY}
        schedule=constant schedule.warmup_steps=0""".split()
    data = write_records(tmp_path / "data.jsonl", kind)

    succeeded(trainyard("train", *overrides, f"data.path={data}", f"run.dir={run}"))
    assert main(["export", str(run), str(out), "--best", "--dtype=fp32"]) == 0

    corpus, last = Corpus(Plan.load(run / "plan.json")), metrics(run)[-1]
    held_out = [corpus.held_out.batch(range(len(corpus.held_out)))]
    original = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, **no_dropout)
    exported, tokenizer = load(out), AutoTokenizer.from_pretrained(out)
    with torch.no_grad():
        before, after = (mean_loss(model, held_out).item() for model in (original, exported))
    assert after == pytest.approx(last["eval_loss"], rel=1e-5)

    steps = [corpus.batch(Order(Plan.load(run / "plan.json"), len(corpus)).batch(step)) for step in range(STEPS)]
    expected = trainer_losses(original, steps, tmp_path / "trainer")
    apart = max(abs(ours - theirs) for ours, theirs in zip(losses(run), expected, strict=True))
    print(f"perplexity {math.exp(before):.1f} to {math.exp(after):.2f}; losses within {apart:.1e} of the Trainer's")
    assert apart < 1e-3
    assert last["eval_perplexity"] < math.exp(before) / 2

    if kind == "chat":
        turns = [{"role": "system", "content": "Yard."}, {"role": "user", "content": "The coal?"}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    else:
        prompt = tokenizer("Road 7 takes", return_tensors="pt")
    written = tokenizer.decode(exported.generate(**prompt, max_new_tokens=20, do_sample=False)[0])
    assert " to the " in written
    assert written.endswith(tokenizer.eos_token), "it has learnt to stop"

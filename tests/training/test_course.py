"""Evaluations and checkpoints by epoch, early stopping, sample answers and `trainyard eval`."""

import json

import pytest
import torch

from tests.resolver.asking import check, found, rules
from tests.support import hf_runs
from tests.support.commands import metrics, succeeded, trainyard
from tests.support.hf_models import save_model
from tests.support.pairs import text_pairs, write_pairs
from tests.support.plans import SMALL, plan_for
from tests.support.ranks import on_ranks
from trainyard.resolver.checker import Checker
from trainyard_plugins.export.tokenizer import byte_tokenizer
from trainyard_plugins.training.intervals import is_due
from trainyard_plugins.training.sampling import SampleAnswers
from trainyard_plugins.training.trainer import Trainer


def test_a_part_of_an_epoch_is_due_at_the_step_that_completes_it():
    assert [step for step in range(1, 14) if is_due(step, 0, 2, range(4 * step - 4, 4 * step), 25)] == [4, 7, 10, 13]


@pytest.mark.slow
def test_a_run_ends_when_its_patience_does_and_eval_gives_its_metrics(tmp_path):
    (tmp_path / "a.txt").write_text("ab" * 200)
    (tmp_path / "b.txt").write_text("xyz" * 20)
    words = [*SMALL, "data=text", "data.path=a.txt", "data.eval_path=b.txt", "optimizer.lr=0.01", "run.dir=run"]
    course = ["train.epochs=50", "train.evals_per_epoch=1", "checkpoint.per_epoch=1", "checkpoint.keep=99"]
    course += ["train.patience=2", "train.sample_prompts=[aba]", "train.sample_tokens=4", "tracker=tensorboard"]

    result = succeeded(trainyard("train", *words, *course, cwd=tmp_path))

    evaluated = [record for record in metrics(tmp_path / "run") if "eval_loss" in record]
    best = min(evaluated, key=lambda record: record["eval_loss"])
    assert evaluated[-3] is best
    assert f"Finished step {evaluated[-1]['step']} " in result.stdout
    assert f"'aba' -> {evaluated[-1]['samples'][0]['answer']!r}" in result.stdout
    assert any(b"samples/1" in file.read_bytes() for file in (tmp_path / "run/tensorboard").iterdir())
    saved = sorted(int(path.name[5:]) for path in (tmp_path / "run/checkpoints").glob("step-*"))
    assert saved == [record["step"] for record in evaluated]
    again = json.loads(succeeded(trainyard("eval", tmp_path / "run", "--best", "--json")).stdout)
    assert (again["step"], again["samples"]) == (best["step"], best["samples"])
    assert again["eval_loss"] == pytest.approx(best["eval_loss"])


@pytest.mark.matrix
def test_eval_of_a_dpo_run_and_of_its_export(tmp_path):
    data = [*write_pairs(tmp_path / "pairs.jsonl", text_pairs(40)), "data.seq_len=128", "data.eval_fraction=0.2"]
    succeeded(trainyard("train", *SMALL, *data, "task=dpo", "train.steps=3", "run.dir=run", cwd=tmp_path))
    succeeded(trainyard("export", "run", "out", cwd=tmp_path))

    def evaluated(*words):
        return json.loads(succeeded(trainyard("eval", *words, "--json", cwd=tmp_path)).stdout)

    assert evaluated("run")["eval_reward_margin"] == pytest.approx(metrics(tmp_path / "run")[-1]["eval_reward_margin"])
    of_run, of_model = evaluated("run", "task.loss=simpo"), evaluated("out", *data, "task=dpo", "task.loss=simpo")
    assert of_model["eval_reward_chosen"] == pytest.approx(of_run["eval_reward_chosen"], rel=1e-5)


def _answers(plan):
    trainer = Trainer(plan)
    answers = SampleAnswers(trainer).answers()
    trainer.step()
    trainer.close()
    return answers


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("model=llama parallel.pp=2", marks=pytest.mark.slow),
        pytest.param("model=llama parallel.tp=2 parallel.sequence=true", marks=pytest.mark.matrix),
        pytest.param("model=hf sharding.stage=3 lora.rank=2", marks=pytest.mark.matrix),
        pytest.param("model=hf parallel.cp=2", marks=pytest.mark.matrix),
    ],
)
def test_sample_answers_are_those_of_generate(tmp_path, layout):
    model, tokenizer = save_model(tmp_path / "model", vocab_size=257), byte_tokenizer()
    words = [f"model.path={model}", "train.sample_prompts=[coal,'The train']", "train.sample_tokens=6"]

    answers = on_ranks(2, _answers, plan_for(*hf_runs.SETTINGS, *words, *layout.split(), "cluster.procs_per_node=2"))[0]

    for sample in answers:
        prompt = torch.tensor([tokenizer.encode(sample["prompt"])])
        tokens = hf_runs.load(model).generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]
        assert sample["answer"] == bytes(token for token in tokens if token < 256).decode(errors="replace")


@pytest.mark.slow
def test_epochs_count_the_items_of_your_own_dataset():
    words = ["data._target_=builtins.dict", "data.args={a:1,b:2,c:3}", "batch.global_size=2", "train.epochs=5"]

    assert plan_for(*words).steps == 8
    assert "Not checked" in found(check("", *words), "epochs").message


def test_a_dataset_that_cannot_be_counted_is_refused_only_where_epochs_were_asked_for():
    unset, by_epochs = (
        Checker(launching=True).check(["data._target_=only.on_the.Nodes", *more]) for more in ([], ["train.epochs=1"])
    )

    assert unset.plan.steps == 100 and "Set train.steps" in found(unset, "epochs").message
    assert "epochs" in rules(by_epochs.errors)


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        ("train.patience=2 train.eval_every=5", "patience"),
        ("train.patience=2 data.eval_fraction=0.1 train.evals_per_epoch=0", "patience"),
        ("train.sample_prompts=[a] model._target_=a.B", "sample-prompts"),
    ],
)
def test_what_cannot_work_is_refused_with_a_fix(line, rule):
    assert check(line, *found(check(line), rule).fix).ok


def test_tokens_give_the_length_unless_another_is_typed():
    assert Checker().check([*SMALL, "train.tokens=1e4"]).plan.steps == 53  # of 12 x 16 tokens
    assert Checker().check(["experiment=pretrain_1b", "train.steps=600"]).draft.steps == 600

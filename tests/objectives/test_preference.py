"""DPO and reward models, against TRL and against one plain process."""

import json
import shutil
from unittest import mock

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForSequenceClassification
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer

from tests.resolver.asking import check, found
from tests.support import hf_runs
from tests.support.commands import metrics, succeeded, trainyard
from tests.support.hf_models import save_model
from tests.support.pairs import text_pairs, trl_steps, write_pairs
from tests.support.plans import SMALL, plan_for
from tests.support.ranks import RankFailed, on_ranks
from trainyard.runs.folder import RunFolder
from trainyard_plugins.training import job
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.verification.comparison import compare
from trainyard_plugins.verification.verdict import TOLERANCES, faults

PAIRS = text_pairs(120)
ADAM = ["optimizer=adamw", "optimizer.lr=1e-3", "optimizer.betas=[0.9,0.95]", "~optimizer.momentum"]
IN_TRL = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    data = [*write_pairs(folder / "pairs.jsonl", PAIRS), "data.seq_len=128"]
    return data, save_model(folder / "llama")


def train(run, ranks, *overrides):
    plan = plan_for(*hf_runs.SETTINGS, f"run.dir={run}", f"cluster.procs_per_node={ranks}", *overrides)
    return on_ranks(ranks, hf_runs.train_on_rank, plan)[0]


def in_trl(trainer, steps):
    return trl_steps(
        trainer, steps, torch.optim.AdamW(trainer.model.parameters(), 1e-3, (0.9, 0.95), weight_decay=0), 0.1
    )


def dpo_in_trl(model, steps, folder, **options):
    trainer = DPOTrainer(
        AutoModelForCausalLM.from_pretrained(model),
        AutoModelForCausalLM.from_pretrained(model),
        DPOConfig(str(folder), **IN_TRL, **options),
        train_dataset=Dataset.from_list(PAIRS),
        processing_class=AutoTokenizer.from_pretrained(model),
    )
    return in_trl(trainer, steps), trainer._metrics["train"]


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "layout"), [(1, "model=hf"), (2, "model=hf sharding.stage=3"), (2, "model=llama")])
def test_twenty_steps_of_dpo_are_trls(files, tmp_path, ranks, layout):
    data, model = files

    records, steps = train(
        tmp_path / "run", ranks, *data, *layout.split(), f"model.path={model}", "task=dpo", *ADAM, "train.steps=20"
    )

    expected, reported = dpo_in_trl(model, steps, tmp_path)
    assert hf_runs.measures(records) == pytest.approx(expected, rel=1e-3)
    assert records[-1]["loss"] < 0.5 * records[0]["loss"]
    names = {
        "reward_chosen": "chosen",
        "reward_rejected": "rejected",
        "reward_margin": "margins",
        "accuracy": "accuracies",
    }
    for ours, theirs in names.items():  # in step 1 all rewards are 0, but for rounding
        assert [record[ours] for record in records[1:]] == pytest.approx(reported[f"rewards/{theirs}"][1:], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["hinge", "ipo", "robust", "apo_zero"])
def test_the_variants_are_trls(files, tmp_path, loss):
    (data, model), doubt = files, 0.2 * (loss == "robust")
    task = ["task=dpo", f"task.loss={loss}", "task.beta=0.3", f"task.label_smoothing={doubt}", "train.steps=3"]

    records, steps = train(tmp_path / "run", 1, *data, "model=hf", f"model.path={model}", *ADAM, *task)

    expected, _ = dpo_in_trl(model, steps, tmp_path, loss_type=[loss], beta=0.3, label_smoothing=doubt)
    assert hf_runs.measures(records) == pytest.approx(expected, rel=1e-3)


def scores(model, tokenizer):
    texts = [pair["prompt"] + pair[side] + tokenizer.eos_token for pair in PAIRS[:8] for side in ("chosen", "rejected")]
    return model.eval()(**tokenizer(texts, padding=True, return_tensors="pt")).logits.detach()


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "layout"), [(1, "model=llama"), (2, "model=hf sharding.stage=3")])
def test_twenty_steps_of_a_reward_model_are_trls_and_so_is_its_export(files, tmp_path, cli, ranks, layout):
    (data, model), start = files, tmp_path / "classifier"
    tokenizer = AutoTokenizer.from_pretrained(model)
    classifier = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
    classifier.save_pretrained(start)
    tokenizer.save_pretrained(start)
    task = ["task=reward", "task.center_weight=0.01", "train.steps=20"]

    records, steps = train(tmp_path / "run", ranks, *data, *layout.split(), f"model.path={start}", *ADAM, *task)

    config = RewardConfig(str(tmp_path), center_rewards_coefficient=0.01, **IN_TRL)
    trainer = RewardTrainer(classifier, config, train_dataset=Dataset.from_list(PAIRS), processing_class=tokenizer)
    assert hf_runs.measures(records) == pytest.approx(in_trl(trainer, steps), rel=1e-3)
    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0
    exported, info = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    ours = scores(exported, AutoTokenizer.from_pretrained(tmp_path / "out"))
    torch.testing.assert_close(ours, scores(classifier, tokenizer), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_reward_model_with_lora_starts_from_a_run_and_exports_its_score(files, tmp_path, cli):
    data, model = files
    hf = ["model=hf", f"model.path={model}"]
    hf_runs.train(tmp_path / "sft", 1, *hf)
    train(tmp_path / "whole", 1, *data, *hf, "task=reward", f"train.init_from={tmp_path / 'sft'}")
    train(tmp_path / "run", 1, *data, *hf, "task=reward", "lora.rank=2")

    assert cli("export", tmp_path / "run", tmp_path / "merged")[0] == 0
    assert cli("export", tmp_path / "run", tmp_path / "adapter", "--adapter")[0] == 0

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    adapted = AutoPeftModelForSequenceClassification.from_pretrained(
        tmp_path / "adapter", num_labels=1, pad_token_id=256
    )
    torch.testing.assert_close(scores(adapted, tokenizer), scores(merged, tokenizer), atol=1e-4, rtol=0)


def case(line, wide=False):
    return pytest.param(line, marks=pytest.mark.matrix if wide else pytest.mark.slow)


@pytest.mark.parametrize(
    "line",
    [
        case("task=dpo task.loss=simpo task.beta=2 task.label_smoothing=0.1 parallel.tp=2"),
        case("task=dpo task.loss=orpo parallel.cp=2"),
        case("task=dpo task.sft_weight=0.5 task.label_smoothing=0.1 parallel.pp=2 model.tie_embeddings=true"),
        case("task=reward parallel.pp=2 model.tie_embeddings=true"),
        case("task=reward parallel.tp=2 parallel.sequence=true"),
        case("task=dpo llama lora.rank=2 sharding.stage=3 train.recompute=true"),
        case("task=reward llama parallel.cp=2", wide=True),
        case("task=reward llama parallel.tp=2 parallel.sequence=true", wide=True),
        case("task=dpo llama parallel.tp=2", wide=True),
        case("task=dpo llama parallel.cp=2 sharding.stage=3", wide=True),
        case("task=dpo model.experts=4 parallel.ep=2", wide=True),
        case("task=dpo qwen3_moe parallel.ep=2", wide=True),
        case("task=reward qwen3_moe parallel.ep=2", wide=True),
        case("task=dpo gemma2 sharding.stage=2", wide=True),
        case("task=reward gemma2", wide=True),
        case("task=reward gpt2 lora.rank=2 sharding.stage=3", wide=True),
        case("task=dpo bloom sharding.stage=3", wide=True),
        case("task=reward bloom", wide=True),
    ],
)
def test_it_trains_the_model_of_one_plain_process(files, tmp_path, line):
    words = [word for word in line.split() if "=" in word]
    model = SMALL
    for family in set(line.split()) - set(words):
        model = ["model=hf", f"model.path={save_model(tmp_path / family, family)}"]
    plan = plan_for(*model, *hf_runs.SETTINGS, *files[0], "cluster.procs_per_node=2", "train.steps=3", *words)

    steps = on_ranks(2, compare, plan, 3)[0]

    assert len(steps) == 3
    assert faults(steps, TOLERANCES["fp32"], is_sgd=True) == []


def _job(plan):
    folder = RunFolder(plan.config.run.dir)
    hf_runs.write_plan(plan, folder)
    job.train(plan, folder, lambda: False)


@pytest.mark.slow
def test_the_reference_is_kept_and_an_extended_run_completes_it_from_the_starting_weights(files, tmp_path):
    model = save_model(tmp_path / "model")

    def run(name, steps, ranks=1):
        words = ["model=hf", f"model.path={model}", "task=dpo", "data.eval_fraction=0.1", "batch.global_size=4"]
        more = [f"train.steps={steps}", f"cluster.procs_per_node={ranks}", f"run.dir={tmp_path / name}"]
        on_ranks(ranks, _job, plan_for(*hf_runs.SETTINGS, *files[0], *words, *more))
        events = (tmp_path / name / "logs/events.jsonl").read_text()
        return metrics(tmp_path / name), events.count("Computing the reference")

    unbroken, _ = run("unbroken", 4)
    run("run", 2)
    extended, passes = run("run", 4, ranks=2)

    assert passes == 2
    for name in ("loss", "reward_margin", "eval_loss", "eval_accuracy", "eval_reward_margin"):
        assert extended[-1][name] == pytest.approx(unbroken[-1][name], abs=1e-4)
    assert run("run", 4)[1] == 2
    save_model(model, initializer_range=0.3)
    with pytest.raises(AssertionError, match="not the model that the run was trained on"):
        run("run", 8)
    shutil.rmtree(tmp_path / "run/basis")  # as an earlier release left it
    with pytest.raises(RankFailed, match="no longer those that it started from"):
        run("run", 8)


@pytest.mark.matrix
def test_a_sweep_ranks_by_held_out_accuracy(files, tmp_path):
    words = [*SMALL, *files[0], "task=dpo", "data.eval_fraction=0.2", "train.steps=8", "optimizer.lr=1e-9,1e-2"]
    ranking = ["sweep.metric=eval_reward_margin", "sweep.goal=max"]

    result = json.loads(succeeded(trainyard("sweep", *words, *ranking, "--json", cwd=tmp_path)).stdout)

    best = next(point for point in result["points"] if point["rank"] == 1)
    assert metrics(best["dir"])[-1]["eval_accuracy"] == 1


@pytest.mark.parametrize(
    ("line", "rule", "fix"),
    [
        ("PAIRS", "task-fits-data", ["task=dpo"]),
        ("task=dpo", "task-fits-data", []),  # only the user has the pairs
        ("PAIRS task=dpo model._target_=a.B", "pairs-model", []),
    ],
)
def test_what_does_not_fit_is_refused_with_a_fix_that_keeps_the_job(files, line, rule, fix):
    words = line.replace("PAIRS", " ".join(files[0])).split()

    finding = found(check("", *words), rule)

    assert finding.fix == fix
    assert check("", *words, *fix).ok == bool(fix)


def _stop_at_the_second_round(plan, run):
    trainer, asked = Trainer(plan), iter([False, True])
    with mock.patch("trainyard_plugins.data.order.ROUND_PASSES", 1):
        stopped = trainer.prepare(run, wants_to_stop=lambda: next(asked)), len(trainer.source.known[trainer.samples])
    trainer.close()
    trainer, said = Trainer(plan), []
    return stopped, trainer.prepare(run, said.append), len(trainer.source.known[trainer.samples]), said


def test_the_reference_pass_stops_on_request_and_goes_on_from_there(files, tmp_path):
    plan = plan_for(*SMALL, *files[0], "task=dpo", "batch.micro_size=1", "train.steps=9")

    ((stopped, is_complete, rows, said),) = on_ranks(1, _stop_at_the_second_round, plan, tmp_path)

    assert (stopped, is_complete) == ((False, 2), True) and f"for {rows - 2} sequences" in said[0]


def test_a_model_without_a_score_layer_is_not_evaluated_as_a_reward_model(files, tmp_path, cli):
    code, _, said = cli("eval", save_model(tmp_path), "task=reward", *files[0])

    assert code == 2 and "has no score layer" in said

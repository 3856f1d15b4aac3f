"""Distillation against TRL's divergence, and against one plain process."""

import pytest
import torch
from tokenizers import AddedToken
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.experimental.gkd import GKDTrainer

from tests.resolver.asking import check, found
from tests.support import hf_runs
from tests.support.hf_models import save_model
from tests.support.plans import plan_for
from tests.support.ranks import on_ranks
from tests.support.rollouts import completions_of, rollout_plan, train
from trainyard.resolver import facts
from trainyard_plugins.data.vocabularies import difference
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.verification.comparison import compare, gather_weights, global_batch
from trainyard_plugins.verification.verdict import plan_faults


@pytest.fixture(autouse=True)
def tokenizers_compared_here(monkeypatch):
    monkeypatch.setattr(facts, "gather_tokenizer_difference", difference)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It is wider than the student, of another family, and has more padding in its vocabulary."""
    return save_model(tmp_path_factory.mktemp("teacher"), "gemma2", hidden_size=48, vocab_size=272)


def on_documents(ranks, folder, student, teacher, *more):
    asked = [*hf_runs.short_documents(folder), *hf_runs.SETTINGS, f"cluster.procs_per_node={ranks}", "clipping=none"]
    asked += ["~clipping.max_norm", "task=distill", f"task.teacher={teacher}", f"model.path={student}"]
    return plan_for(*asked, *more)


def one_step(plan):
    trainer = Trainer(plan)
    record, weights, network = trainer.step(), gather_weights(trainer), trainer.objective.teacher.network
    held = sum(parameter.numel() for name, parameter in network.named_parameters() if ".layers." in name)
    trainer.close()
    return record, weights, global_batch(trainer, 0), held


@pytest.mark.parametrize(
    ("ranks", "keys", "beta", "temperature"),
    [
        (1, "model=hf", 0, 1),
        (1, "model=llama task.loss=reverse_kl task.temperature=2", 1, 2),
        (2, "model=hf task.beta=0.3 sharding.stage=3", 0.3, 1),
    ],
)
def test_each_divergence_and_its_gradient_are_trls(llama, teacher, tmp_path, ranks, keys, beta, temperature):
    plan = on_documents(ranks, tmp_path, llama, teacher, *keys.split())

    record, after, batches, held = on_ranks(ranks, one_step, plan)[0]

    models = [AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager") for path in (llama, teacher)]
    documents = list(hf_runs.documents(batches))
    own, taught = (torch.cat([model(tokens[None]).logits[..., :261] for tokens, _ in documents], 1) for model in models)
    labels = torch.cat([labels for _, labels in documents])[None]
    loss = GKDTrainer.generalized_jsd_loss(own, taught.detach(), labels, beta, temperature)
    parameters = dict(models[0].named_parameters())
    theirs = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(parameters.values()))])
    ours = torch.cat([(parameter - after[name]).flatten() / hf_runs.LR for name, parameter in parameters.items()])
    assert record["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    assert (held == 0) == (ranks == 2)  # between its passes, a sharded teacher has no whole block


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["model=llama parallel.tp=2", "model=hf parallel.pp=2 precision=bf16"])
def test_a_student_that_is_split_learns_as_a_plain_one(llama, teacher, tmp_path, layout):
    plan = on_documents(2, tmp_path, llama, teacher, "task.sft_weight=0.5", "optimizer.lr=0.1", *layout.split())

    assert plan_faults(on_ranks(2, compare, plan, 2)[0], plan) == []


def test_on_its_own_answers_it_learns_as_a_plain_process_in_any_layout(llama, teacher, prompts):
    asked = [prompts, "task=distill", f"task.teacher={teacher}", "model=llama", f"model.path={llama}"]
    asked += ["rollout.temperature=0.8", "rollout.samples=2"]
    plan = rollout_plan(2, *asked, "sharding.stage=3")

    assert plan.config.task.loss == "reverse_kl"
    assert plan_faults(on_ranks(2, compare, plan, 2)[0], plan) == []
    assert completions_of(train(2, *asked, "sharding.stage=3")) == completions_of(train(1, *asked))


def held_out_before_and_after(plan):
    trainer = Trainer(plan)
    before = trainer.held_out_metrics()
    for _ in range(plan.steps):
        trainer.step()
    return before, trainer.held_out_metrics()


def test_the_student_moves_toward_its_teacher_on_held_out_text(llama, teacher, tmp_path):
    plan = on_documents(1, tmp_path, llama, teacher, "model=llama", "data.eval_fraction=0.2", "train.steps=20")

    before, after = on_ranks(1, held_out_before_and_after, plan)[0]

    assert after["eval_loss"] < 0.5 * before["eval_loss"]
    assert after["eval_agreement"] > before["eval_agreement"]


def test_a_teacher_may_know_more_tokens_but_no_others(llama, tmp_path):
    other = save_model(tmp_path / "other")
    tokenizer = AutoTokenizer.from_pretrained(other)
    tokenizer.add_tokens([AddedToken("<think>")])
    tokenizer.save_pretrained(other)

    assert check(f"task=distill model=hf model.path={llama} task.teacher={other}").errors == []
    report = check(f"task=distill model=hf model.path={other} task.teacher={llama}")
    assert "has another tokenizer: token 257 is '' to it, and '<think>'" in found(report, "teacher").message


def test_a_resume_refuses_a_teacher_whose_weights_have_changed(llama, tmp_path):
    teacher = save_model(tmp_path / "teacher")
    asked = [f"run.dir={tmp_path}/run", "model=llama"]
    plan = on_documents(1, tmp_path, llama, teacher, *asked)
    on_ranks(1, hf_runs.train_on_rank, plan)

    moved = teacher.rename(tmp_path / "moved")
    assert check(f"task.teacher={moved}", config_dir=tmp_path / "run").errors == []
    save_model(moved, initializer_range=0.1)
    report = check(f"task.teacher={moved}", config_dir=tmp_path / "run")
    assert "task.teacher had another value" in found(report, "resume-matches").message

"""GRPO against TRL, against one process, and against a plain one."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from tests.support import rewards
from tests.support.hf_models import save_model
from tests.support.ranks import RankFailed, on_ranks
from tests.support.rollouts import (
    GRPO,
    PROMPTS,
    REWARDS,
    completions_of,
    launch,
    rollout_plan,
    steps_on_rank,
    train,
    trainer_with_short_answers,
    write_prompts,
)
from trainyard_plugins.state.live_weights import LiveWeights
from trainyard_plugins.verification.comparison import compare
from trainyard_plugins.verification.verdict import plan_faults

pytestmark = pytest.mark.usefixtures("no_trial")
IN_TRL = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
TWICE = "rollout.updates=2 task.epsilon=0.05 task.epsilon_high=0.08"
TWICE_IN_TRL = {"num_iterations": 2, "epsilon": 0.05, "epsilon_high": 0.08}


def trl_trainer(model, folder, functions, **options):
    sizes = {"num_generations": 4, "per_device_train_batch_size": 16, "max_completion_length": 10}
    trainer = GRPOTrainer(
        str(model),
        functions,
        GRPOConfig(str(folder), **IN_TRL, **sizes, model_init_kwargs={"dtype": "float32"}, **options),
        train_dataset=Dataset.from_list(PROMPTS),
        processing_class=AutoTokenizer.from_pretrained(model),
    )
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    return trainer


def scored_by_trl(trainer, groups):
    completions = [tokens for group in groups for tokens in group.completions]
    with mock.patch.object(trainer, "_generate_single_turn", lambda *_: (completions, None, None)):
        return trainer._generate_and_score_completions([PROMPTS[group.sample] for group in groups for _ in range(4)])


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ("rollout.temperature=0.7 task.beta=0.3", {"temperature": 0.7, "beta": 0.3}),
        (f"task.loss=dapo {TWICE}", TWICE_IN_TRL),
        (f"task.loss=grpo task.beta=0.3 {TWICE}", {"loss_type": "grpo", "beta": 0.3, **TWICE_IN_TRL}),
        (f"task.loss=dr_grpo {TWICE}", {"loss_type": "dr_grpo", "scale_rewards": "none", **TWICE_IN_TRL}),
        (
            "task.loss=gspo rollout.updates=2 task.epsilon=0.3 optimizer.lr=0.05",
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "num_iterations": 2, "epsilon": 0.3},
        ),
        (
            "task.loss=cispo rollout.updates=2 task.ratio_cap=1.05",
            {"loss_type": "cispo", "num_iterations": 2, "epsilon_high": 1.05},
        ),
    ],
)
def test_each_loss_and_its_gradient_are_trls(llama, prompts, tmp_path, keys, options):
    functions, weights = [rewards.for_most], [2.0]
    if "beta" in options:  # without it, groups with no signal are left out of the passes
        functions, weights = [*functions, rewards.varied], [2.0, 0.5]
    named = ",".join(f"{REWARDS}:{function.__name__}" for function in functions)
    asked = [f"task.rewards=[{named}]", f"task.reward_weights={weights}".replace(" ", ""), *keys.split()]

    steps = train(1, *GRPO, prompts, "model=hf", f"model.path={llama}", *asked)

    trainer, inputs = trl_trainer(llama, tmp_path, functions, reward_weights=weights, **options), None
    parameters = dict(trainer.model.named_parameters())
    for record, groups, after in steps:
        if inputs is None or "num_iterations" not in options:
            inputs = scored_by_trl(trainer, groups)
        loss = trainer._compute_loss(trainer.model, inputs)
        theirs = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(parameters.values()))])
        ours = torch.cat([(parameter - after[name]).flatten() / record["lr"] for name, parameter in parameters.items()])
        assert record["loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()
        trainer.model.load_state_dict(after)
    assert len({len(tokens) for group in groups for tokens in group.completions}) > 3
    assert record["clipped"] > 0 or "num_iterations" not in options
    assert "beta" in options or 0 < record["no_signal"] < 1


def assert_alike(steps, expected):
    assert completions_of(steps) == completions_of(expected)
    for (record, _, weights), (other, _, others) in zip(steps, expected, strict=True):
        for name in ("loss", "grad_norm", "reward", "entropy"):
            assert record[name] == pytest.approx(other[name], rel=1e-4, abs=1e-5)
        torch.testing.assert_close(weights, others, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        ("model=llama", ["sharding.stage=3", "sharding.stage=0 rollout.batch_size=3"]),
        pytest.param(
            "model=hf task.beta=0.1 rollout.updates=2",
            [
                "sharding.stage=3 train.recompute=true",
                "sharding.stage=2 batch.micro_size=1",
                "sharding.stage=1 sharding.offload_optimizer=true",
            ],
            marks=pytest.mark.slow,
        ),
        pytest.param("model=hf lora.rank=2 task.beta=0.1", ["sharding.stage=3"], marks=pytest.mark.slow),
    ],
)
def test_two_ranks_sample_and_learn_what_one_does(llama, prompts, model, layouts):
    asked = [*GRPO, prompts, f"model.path={llama}", *model.split(), "train.steps=3"]

    alone = train(1, *asked)

    for layout in layouts:
        assert_alike(train(2, *asked, *layout.split()), alone)


def test_ranks_that_gather_for_each_token_sample_the_same(llama, prompts):
    asked = [*GRPO, prompts, "model=llama", f"model.path={llama}", "train.steps=1"]
    plan = rollout_plan(2, *asked, "sharding.stage=3")

    assert plan.samples_gathered
    assert_alike(on_ranks(2, steps_on_rank, replace(plan, samples_gathered=False))[0], train(1, *asked))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["gemma2", "gpt_oss", "qwen3_moe", "deepseek_v3", "gpt2", "qwen3_5_text", "mamba", "bloom"]
)
def test_other_families_sample_what_transformers_computes(family, prompts, tmp_path):
    """Windows with a cap, sinks, experts, latent attention, learned positions, a state, and an attention of its own."""
    folder = save_model(tmp_path / "model", family)
    asked = [*GRPO, prompts, "model=hf", f"model.path={folder}", "rollout.temperature=0.8", "optimizer.lr=0.01"]

    steps = train(2, *asked, "sharding.stage=3")

    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")
    for group in steps[0][1]:
        for tokens, sampled in zip(group.completions, group.log_probs["sampler"], strict=True):
            logits = model(torch.tensor([group.prompt + tokens[:-1]])).logits[0, len(group.prompt) - 1 :]
            expected = (logits / 0.8).log_softmax(1)[range(len(tokens)), tokens]
            assert sampled == pytest.approx(expected.tolist(), abs=2e-4)
    assert max(record["sampler_gap"] for record, _, _ in steps) < 2e-5


@pytest.mark.parametrize("more", ["task.loss=gspo rollout.updates=2 task.beta=0.2", "model=tiny_moe precision=bf16"])
def test_verify_holds_it_to_a_plain_process(prompts, more):
    plan = rollout_plan(2, *GRPO, prompts, "model.hidden=32", "model.layers=2", "optimizer.lr=0.05", *more.split())

    compared = on_ranks(2, compare, plan, 3)[0]

    assert len(compared) == 3
    assert plan_faults(compared, plan) == []


def with_stale_sampler(plan):
    trainer = trainer_with_short_answers(plan)
    trainer.prepare()
    at_the_start, sample = LiveWeights(trainer.engine.state, trainer.slices, {}).keep(), trainer.sampler.sample

    def stale(*arguments):
        with at_the_start():
            return sample(*arguments)

    trainer.sampler.sample = stale
    trainer.step()
    try:
        trainer.step()
    except Exception as error:
        return trainer.steps_done, str(error)
    finally:
        trainer.close()
    return None


def test_a_sampler_with_the_last_steps_weights_is_caught_in_that_step(llama, prompts):
    plan = rollout_plan(1, *GRPO, prompts, "model=llama", f"model.path={llama}", "optimizer.lr=1e-4")

    steps_done, message = on_ranks(1, with_stale_sampler, plan)[0]

    assert steps_done == 1
    assert "The sampler is not the model that trains" in message


def test_a_run_that_dies_between_two_updates_of_a_batch_ends_as_an_unbroken_one(llama, prompts, tmp_path, cli):
    asked = [prompts, "model=llama", f"model.path={llama}", "rollout.updates=2", "task.beta=0.1", "train.steps=6"]
    asked += ["checkpoint.every=3", "data.eval_fraction=0.2", "rollout.eval_samples=2"]
    unbroken = launch(1, tmp_path / "whole", *asked)

    assert len(launch(1, tmp_path / "run", *asked, dies_in=5)) == 4
    resumed = launch(2, tmp_path / "run", *asked, "sharding.stage=3")

    for name in ("loss", "grad_norm", "reward", "kl", "tokens", "epoch"):
        assert [one[name] for one in resumed] == pytest.approx([one[name] for one in unbroken], rel=1e-3, abs=1e-5)
    assert resumed[-1]["eval_reward"] == unbroken[-1]["eval_reward"] == -resumed[-1]["eval_loss"]
    assert resumed[-1]["epoch"] == pytest.approx(3 * 4 / 19)
    shown = [json.loads(cli("data", f"--step={step}", "--json", f"run.dir={tmp_path}/run")[1]) for step in (1, 4, 6)]
    assert len({group["sample"] for step in shown for group in step["groups"]}) == 12
    scores = [one["scores"]["reward"] for group in shown[1]["groups"] for one in group["completions"]]
    assert sum(scores) / 16 == pytest.approx(resumed[3]["reward"])
    assert "--- completion 4: " in cli("data", "--step=2", f"run.dir={tmp_path}/run")[1]


def test_a_reward_that_fails_in_a_step_ends_the_run_and_leaves_the_completions(tmp_path):
    data = write_prompts(
        tmp_path / "p.jsonl", [{"prompt": "a", "does": does} for does in ("well", "well", "well", "nan")]
    )
    asked = [data, f"task.rewards=[{REWARDS}:misbehaves]", "rollout.samples=2", "model.hidden=32", "model.layers=1"]

    with pytest.raises(RankFailed, match=r"misbehaves failed on the completions of .*p.jsonl:4.*nan for completion 2"):
        launch(1, tmp_path / "run", *asked)

    assert (tmp_path / "run/completions/step-1.json.gz").is_file()


def test_the_held_out_reward_rises(prompts, tmp_path):
    asked = [prompts, f"task.rewards=[{REWARDS}:low_bytes]", "model.hidden=32", "model.layers=1", "train.steps=30"]
    asked += ["optimizer=adamw", "~optimizer.momentum", "optimizer.lr=0.02", "rollout.max_tokens=4"]

    records = launch(1, tmp_path / "run", *asked, "data.eval_fraction=0.2", "rollout.eval_samples=8")

    assert records[0]["reward"] < 0.4
    assert records[-1]["eval_reward"] > 0.8

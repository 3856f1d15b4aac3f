"""Rewards in their own processes."""

from contextlib import closing

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.support.hf_models import tiny_config
from tests.support.rollouts import REWARDS, write_prompts
from trainyard.config.sections.training import TaskConfig
from trainyard.errors import RunFailed
from trainyard.launch.start import check_and_prepare
from trainyard.resolver.checker import Checker
from trainyard_plugins.export.tokenizer import byte_tokenizer
from trainyard_plugins.rollouts.rewards import built_in
from trainyard_plugins.rollouts.rewards.processes import Rewards
from trainyard_plugins.rollouts.rewards.trial import question_of

CHAT = [{"role": "user", "content": "Why?"}]


def question(line=1, prompt="Why?", **columns):
    note = {"prompt": prompt, "columns": columns, "where": f"p.jsonl:{line}"}
    return question_of(note, list(columns), ["a", "b"], [[1], [2]], {"global_step": 3, "max_steps": 9})


def scores(questions, *paths, **keys):
    with closing(Rewards(TaskConfig(kind="grpo", rewards=paths, **keys), "cpu")) as rewards:
        return rewards.score(questions)


@pytest.mark.parametrize(
    ("does", "cause"),
    [
        ("nan", "it gave nan for completion 2"),
        ("text", "it gave '1' for completion 1"),
        ("short", r"it returned 1 value\(s\) for 2"),
        ("scalar", "must return a list"),
        ("raise", r"KeyError: 'raise', at .*rewards.py:\d+"),
        ("hang", "no answer in 1 s. If it is only slow, raise task.reward_timeout_seconds"),
        ("exit", "its process ended with the code 7"),
    ],
)
def test_one_that_fails_is_named_with_its_record(does, cause):
    questions = [question(1, does="well"), question(2, does=does)]

    with pytest.raises(RunFailed, match=f"rewards.py:misbehaves failed on the completions of p.jsonl:2.*{cause}"):
        scores(questions, f"{REWARDS}:misbehaves", reward_timeout_seconds=1 if does == "hang" else 60)


def test_an_async_one_works_on_all_prompts_at_once_and_may_log():
    found = scores([question(n, CHAT) for n in range(3)], f"{REWARDS}:patient", reward_timeout_seconds=20)

    assert found[-1][0] == {"reward_patient": 1.0, "logged_step": 3.0, "extra_kind": "list"}


def test_a_module_beside_the_command_is_found_and_random_draws_repeat(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("import random\ndef luck(prompts):\n return [random.random() for _ in prompts]\n")
    monkeypatch.chdir(tmp_path)

    first, second = scores([question()], "mine.luck", "mine.py:luck")[0]

    assert first["reward_luck_1"] == first["reward_luck_2"] != second["reward_luck_1"]


@pytest.mark.parametrize(
    ("columns", "right", "wrong"),
    [
        ({"answer": "He has 3 + 4 = <<3+4=7>>7.\n#### 1,200"}, "So it is 1200.", "It is 7."),
        ({"solution": r"We find that it is $\boxed{\frac{1}{2}}$."}, "<think>3</think>0.5", r"\boxed{2}"),
        ({"reward_model": {"style": "rule", "ground_truth": r"2\sqrt{2}"}}, r"$\boxed{\sqrt{8}}$", "2"),
        ({"Answer": 12}, "5 + 7 = 12", "12 - 7 = 5"),
    ],
)
def test_maths_is_verified_as_the_usual_data_sets_state_it(columns, right, wrong):
    assert built_in.math([right, wrong], **{name: [value] * 2 for name, value in columns.items()}) == [1.0, 0.0]


def test_exact_match_and_the_pattern():
    answers = [[{"role": "assistant", "content": text}] for text in ("<think>\nhm</think> Paris\n", "paris")]

    assert built_in.exact_match(answers, answer=[["Lutetia", "Paris"]] * 2) == [1.0, 0.0]
    assert built_in.exact_match(answers, answer=[None] * 2) == [None, None]
    assert built_in.looking_for("^<think>.*</think>")(answers) == [1.0, 0.0]


@pytest.mark.slow
def test_a_reward_model_gives_transformers_score(tmp_path):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(tiny_config("llama", num_labels=1))
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)

    found = scores([question(prompt=CHAT)], reward_model=str(tmp_path))

    tokens = AutoTokenizer.from_pretrained(tmp_path)("user:\nWhy?\nassistant:\nb<|endoftext|>\n", return_tensors="pt")
    assert found[0][1]["reward_model"] == pytest.approx(model(**tokens).logits.item(), abs=1e-5)


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (f"{REWARDS}:misbehaves", "missing 1 required positional argument: 'does'"),
        (f"{REWARDS}:absent", "cannot be loaded: AttributeError"),
        ("exact_match", "it needs the right answer in one of the fields answer"),
    ],
)
def test_a_launch_tries_each_on_a_record(tmp_path, reward, cause):
    asked = ["task=grpo", "data=prompts", write_prompts(tmp_path / "p.jsonl"), f"task.rewards=[{reward}]"]

    (error,) = check_and_prepare(Checker(launching=True), asked).errors

    assert cause in error.message

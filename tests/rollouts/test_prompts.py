"""Files of prompts, and what the check says of a run on them."""

import json

import pytest
from datasets import Dataset

from tests.resolver.asking import H100S, check, found, rules
from tests.support.plans import plan_for
from tests.support.rollouts import GRPO, write_prompts
from trainyard.errors import Refused
from trainyard.resolver.render import report_text
from trainyard.sweeps.metric import with_metric
from trainyard_plugins.data.corpus import Corpus
from trainyard_plugins.data.tokenizers import ByteTokenizer

pytestmark = pytest.mark.usefixtures("no_trial")
USER, SYSTEM = {"role": "user", "content": "Why?"}, {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "Because"}
ASKED = "user:\nWhy?\nassistant:\n"


def prepared(*overrides):
    plan = plan_for(*GRPO, "data=prompts", *overrides)
    return plan, Corpus(plan)


@pytest.mark.parametrize(
    ("record", "text", "prompt", "columns"),
    [
        ({"prompt": "Why?", "Level": 3}, "Why?", "Why?", {"Level": 3}),
        ({"prompt": [USER], "tests": [{"a": 1}]}, ASKED, [USER], {"tests": [{"a": 1}]}),
        ({"prompt": json.dumps([USER])}, ASKED, [USER], {}),
        ({"prompt": [USER, ANSWER]}, f"{ASKED}Because", [USER, ANSWER], {}),
        ({"question": "Why?", "answer": "4"}, ASKED, [USER], {"question": "Why?", "answer": "4"}),
        ({"prompt": "Why?", "system": "Be brief."}, f"system:\nBe brief.\n{ASKED}", [SYSTEM, USER], None),
        ({"messages": [USER, ANSWER]}, ASKED, [USER], {"messages": [USER, ANSWER], "answer": "Because"}),
        ({"instruction": "Add.", "input": "1 2"}, "user:\nAdd.\n\n1 2\nassistant:\n", None, None),
    ],
)
def test_the_usual_forms(tmp_path, record, text, prompt, columns):
    _, corpus = prepared(write_prompts(tmp_path / "p.jsonl", [record]))

    assert ByteTokenizer().decode(corpus.tokens(0)) == text
    assert prompt is None or corpus.note(0)["prompt"] == prompt
    assert columns is None or corpus.note(0)["columns"] == columns


@pytest.mark.parametrize("form", ["parquet", "csv", "folder"])
def test_every_column_of_a_table_reaches_the_rewards(tmp_path, form):
    table, path = Dataset.from_list([{"problem": "Why?", "source": "here"}] * 2), tmp_path / f"p.{form}"
    {"parquet": table.to_parquet, "csv": table.to_csv, "folder": table.save_to_disk}[form](str(path))

    plan, corpus = prepared(f"data.{'dataset' if form == 'folder' else 'path'}={path}")

    assert plan.data.columns == ["problem", "source"]
    assert corpus.note(1)["columns"]["source"] == "here"


def test_the_data_is_known_by_its_columns_and_not_by_its_place(tmp_path):
    files = {"a": "4", "b": "4", "c": "5"}
    named = (write_prompts(tmp_path / f"{name}.jsonl", [{"prompt": "2+2", "answer": files[name]}]) for name in files)

    first, moved, changed = (prepared(path)[0].data.digest for path in named)

    assert first == moved != changed


def test_a_held_out_prompt_is_not_trained_on_under_another_id(tmp_path):
    train = write_prompts(tmp_path / "a.jsonl", [{"prompt": "x", "id": 1}, {"prompt": "y", "id": 2}])
    write_prompts(tmp_path / "b.jsonl", [{"prompt": "x", "id": 9}])

    _, corpus = prepared(train, f"data.eval_path={tmp_path}/b.jsonl")

    assert [corpus.note(index)["prompt"] for index in range(len(corpus))] == ["y"]


def test_a_record_without_a_prompt_is_named(tmp_path):
    with pytest.raises(Refused, match=r"p.jsonl:2: there is no field prompt or question. Found: task"):
        prepared(write_prompts(tmp_path / "p.jsonl", [{"prompt": "a"}, {"task": "b"}]))


@pytest.mark.parametrize(
    ("keys", "rule", "fix"),
    [
        ("parallel.tp=2", "sampling-layout", "parallel.tp=1"),
        ("model.dropout=0.1", "sampling-model", "model.dropout=0.0"),
        ("rollout.samples=1", "rewards", "~rollout.samples"),
        ("task.rewards=[exact_mach]", "rewards", "task.rewards=[exact_match]"),
        ("task.loss=sigmoid", "task-loss", "~task.loss"),
        ("data=chat", "task-fits-prompts", "data=prompts"),
        ("model.context=64 rollout.max_tokens=60 data.seq_len=32", "prompt-length", None),
        ("task.rewards=[pattern] task.pattern='('", "rewards", None),
        ("task.rewards=[]", "rewards", None),
        ("task.reward_weights=[1,2]", "rewards", None),
        ("task=causal_lm", "task-fits-prompts", "task=grpo"),
        ("rollout.server=localhost:8000", "rollout-server", "rollout.server='http://localhost:8000'"),
    ],
)
def test_what_cannot_run_is_refused(prompts, keys, rule, fix):
    report = check("data=prompts", *GRPO, prompts, *keys.split())

    assert rule in rules(report.errors)
    assert fix is None or fix in found(report, rule).fix


def test_the_completion_takes_what_the_context_leaves(prompts):
    plan, _ = prepared(prompts, "model.context=128")

    assert plan.config.data.seq_len + plan.config.rollout.max_tokens == 128


def test_a_large_model_gets_a_layout_that_samples_with_room_for_its_cache(prompts, machine):
    report = check(f"model=llama3_8b data=prompts {H100S} batch.global_size=64 rollout.max_tokens=4096", *GRPO, prompts)

    plan, text = report.plan, report_text(report, [])
    each = 2 * 32 * 8 * 128 * 2 * plan.config.row_tokens  # keys and values, layers, heads, their width, bytes
    assert (plan.parallel.dp, plan.sampling_rows) == (8, 39)
    assert f"39 completions at once, in at most {39 * each / 2**30:.1f} GiB" in text
    assert "to sample, if every completion has its full length" in text


def test_sweeps_rank_by_the_highest_held_out_reward(prompts):
    config = check("data=prompts data.eval_fraction=0.2", *GRPO, prompts).plan.config

    ranked = with_metric(config.sweep, [config], None)

    assert (ranked.metric, ranked.goal) == ("eval_reward", "max")


def test_a_table_without_prompts_is_told_how_to_name_them(tmp_path):
    (tmp_path / "p.csv").write_text("frage,answer\nWhy?,4\n")

    with pytest.raises(Refused, match=r"no field prompt or question. Found: frage, answer.*data.fields.prompt=NAME"):
        prepared(f"data.path={tmp_path}/p.csv")

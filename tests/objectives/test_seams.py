"""An objective of the user's can do what the built-in ones do."""

import json
from dataclasses import replace
from typing import get_args, get_type_hints

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.objectives.test_own_tasks import assert_like_one_plain_process
from tests.support import hf_runs
from tests.support.commands import metrics, succeeded, trainyard
from tests.support.hf_models import save_model
from tests.support.pairs import text_pairs, write_pairs
from tests.support.plans import SMALL, plan_for
from tests.support.ranks import RankFailed, on_ranks
from trainyard import check
from trainyard.config.schema import Config
from trainyard.config.sections.training import TaskConfig
from trainyard.errors import Refused
from trainyard_plugins.objectives.tasks import load_objective
from trainyard_plugins.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("importable_tests")
OWN_DPO, SCORES, ON_POLICY, MISNAMED = (
    f"task._target_=tests.support.plugins.{name}" for name in ("OwnDpo", "PlaceInDocument", "OnPolicy", "Misnamed")
)


def steps(plan, count=3):
    trainer = Trainer(plan)
    records = [trainer.step() for _ in range(count)]
    trainer.close()
    return records


def test_the_check_knows_what_each_built_in_objective_requires():
    tasks = [TaskConfig(kind=kind) for kind in ("causal_lm", "classification", "reward")]
    tasks += [TaskConfig(kind="dpo", loss=loss) for loss in get_args(get_type_hints(TaskConfig)["loss"])]

    assert [load_objective(replace(Config(), task=task)).requires for task in tasks] == [
        task.requires for task in tasks
    ]


def test_dpo_written_by_a_user_is_planned_and_learns_as_the_built_in_one(tmp_path):
    words = [*SMALL, *write_pairs(tmp_path / "pairs.jsonl", text_pairs(40)), "data.seq_len=128"]
    own, built_in = plan_for(*words, OWN_DPO, "parallel.pp=2"), plan_for(*words, "task=dpo", "cluster.procs_per_node=2")

    ours, theirs = on_ranks(2, steps, own), on_ranks(2, steps, built_in)[0]

    assert {"task.pairs", "task.reference"} <= own.chosen.keys()
    assert [record["loss"] for record in ours[0]] == pytest.approx([record["loss"] for record in theirs], rel=1e-5)
    assert [record["wins"] for record in ours[0]] == [0, *(record["accuracy"] for record in theirs[1:])]
    assert ours[0][-1]["wins"] == ours[1][-1]["wins"] > 0


def test_a_launch_refuses_data_that_the_objective_cannot_use():
    with pytest.raises(AssertionError, match="Your objective needs pairs"):
        plan_for(*SMALL, OWN_DPO)
    assert not check([*SMALL, OWN_DPO, "task.pairs=true"]).ok


def test_a_plan_that_lacks_a_requirement_is_refused_with_the_keys():
    with pytest.raises(Refused, match=r"task\.head=score"):
        load_objective(check([*SMALL, SCORES]).plan.config)


def test_a_score_head_trains_and_exports_as_a_classifier(tmp_path, cli):
    model = ["model=hf", f"model.path={save_model(tmp_path / 'model')}", SCORES]
    assert_like_one_plain_process(*model, *hf_runs.short_documents(tmp_path), "data.seq_len=24", "batch.global_size=4")
    records, batches = hf_runs.train(tmp_path / "longer", 2, *model, "train.steps=3")
    hf_runs.train(tmp_path / "run", 2, *model)

    assert cli("export", tmp_path / "run", tmp_path / "out")[0] == 0

    exported, errors = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out"), []
    for tokens, labels in hf_runs.documents(batches[-1]):
        scores = exported.score(exported.base_model(input_ids=tokens[None])[0]).flatten()
        errors.append((scores - torch.arange(len(tokens)) / 8)[labels >= 0])
    assert torch.cat(errors).square().mean().item() == pytest.approx(records[-1]["loss"], rel=1e-5)


@pytest.mark.parametrize("layout", ["sharding.stage=3", "parallel.pp=2", "parallel.tp=2", "parallel.cp=2"])
def test_a_source_sees_the_weights_of_this_very_step(layout):
    words = [*SMALL, ON_POLICY, layout, "cluster.procs_per_node=2", "batch.micro_size=3", "optimizer.lr=0.01"]

    records = on_ranks(2, steps, plan_for(*words, "schedule.warmup_steps=0"))[0]

    assert [record["weight"] for record in records] == pytest.approx([1, 1 / 2, 1 / 3])
    assert max(record["gap"] for record in records) < 1e-6


def test_verify_takes_the_fields_of_a_source():
    assert_like_one_plain_process(*SMALL, ON_POLICY, "batch.micro_size=3")


@pytest.mark.slow
def test_the_state_of_a_source_outlives_a_resume_in_another_layout(tmp_path):
    words = ["train", *SMALL, ON_POLICY, "schedule=constant", "data.eval_fraction=0.1", f"run.dir={tmp_path}"]

    succeeded(trainyard(*words, "train.steps=2"))
    succeeded(trainyard(*words, "train.steps=4", "parallel.pp=2"))

    assert [record["weight"] for record in metrics(tmp_path)] == pytest.approx([1, 1 / 2, 1 / 3, 1 / 4])
    assert metrics(tmp_path)[-1]["eval_weight"] == pytest.approx(1 / 4)
    manifest = json.loads((tmp_path / "checkpoints/step-00000004/manifest.json").read_text())
    assert manifest["progress"]["source"] == {"steps": 4}


@pytest.mark.parametrize(
    ("declared", "returned", "said"), [("[]", "[a]", "its sum_names are"), ("[lr]", "[lr]", "reports lr already")]
)
def test_a_sum_that_would_be_lost_or_hide_a_metric_is_refused(declared, returned, said):
    plan = plan_for(*SMALL, MISNAMED, f"task.args={{declared:{declared},returned:{returned}}}")

    with pytest.raises(RankFailed, match=said):
        on_ranks(1, steps, plan)

"""A refusal rests on what the user set, and an offered command keeps the user's job."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.data.preparing import chat, write_lines
from tests.resolver.asking import SMALL_LLAMA, check
from tests.resolver.test_properties import PLAUSIBLE, plausible, seeded
from tests.support.plans import plan_for
from trainyard.config.overrides import override_name
from trainyard.config.schema import CHOSEN_KEYS
from trainyard.resolver.checker import Checker
from trainyard.runs.checkpoints import MANIFEST, checkpoint_path
from trainyard.runs.folder import RunFolder
from trainyard.storage import content_checksum, write_json

pytestmark = pytest.mark.usefixtures("machine")

OTHER_VALUES = {name: values for name, values in PLAUSIBLE.items() if name in CHOSEN_KEYS} | {
    "parallel.cp": [2, 3],
    "precision.dtype": ["fp32", "bf16", "fp16"],
    "precision.main_grad": ["false"],
    "train.recompute": ["true", "selective"],
    "train.steps": [1000],
    "batch.global_size": [1, 7, 48, 64, 336],
}


@settings(seeded, max_examples=40)
@given(st.lists(plausible, max_size=6))
@example(["cluster.procs_per_node=7"])
@example(["cluster.procs_per_node=2", "batch.global_size=7"])
@example(["model=llama3_8b", "cluster.gpu=v100_32gb", "cluster.procs_per_node=8"])
def test_no_refusal_would_pass_with_another_value_of_a_chosen_key(overrides):
    checker = Checker()
    resolution = checker.resolve(overrides)

    unset = OTHER_VALUES.keys() - resolution.draft.validated.given if resolution.errors else ()
    for other in (f"{name}={value}" for name in sorted(unset) for value in OTHER_VALUES[name]):
        assert checker.resolve([*overrides, other]).errors, other


def saved_run(folder, *overrides, shapes=None):
    """A run's folder with a checkpoint that has only its manifest."""
    run = RunFolder(folder)
    checkpoint_path(run.checkpoints, 1).mkdir(parents=True)
    plan_for(*overrides).save(run.plan)
    manifest = {"files": {}, "shapes": shapes or {"elsewhere.weight": [1]}, "progress": {"step": 1}}
    write_json(checkpoint_path(run.checkpoints, 1) / MANIFEST, manifest | {"checksum": content_checksum(manifest)})
    return folder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("job")
    write_lines(root / "chats.jsonl", [chat("q", "a")] * 9)
    write_lines(root / "pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 9)
    (root / "book.txt").write_text("words " * 99)
    (root / "no-weights").mkdir()
    (root / "no-weights/config.json").write_text(json.dumps(SMALL_LLAMA))
    saved_run(root / "run", "data=text", f"data.path={root}/book.txt")
    return root


JOB_KEYS = ("model.path", "model.pretrained", "model._target_", "data.path", "data.eval_path", "data.dataset")
JOB_KEYS += ("train.init_from", "lora.init_from")
PARTS = [
    *(f"data={kind}" for kind in ("text", "chat", "preference")),
    *(f"data.{key}=ROOT/{name}" for key in ("path", "eval_path") for name in ("chats.jsonl", "pairs.jsonl", "gone")),
    "data.path=[1,{a:2}]", "data.dataset=ROOT", "data.eval_fraction=0.5", "model=hf", "model=llama",
    "model.path=ROOT/no-weights", "model.path=ROOT/gone", "model.pretrained=false", "model._target_=a.B",
    "data.tokenizer=bytes", "task=dpo", "task=reward", "lora.rank=4", "parallel.pp=2", "train.init_from=ROOT/run",
    "lora.init_from=ROOT/gone", "run.dir=ROOT/run", "optimizer.lr=1",
]  # fmt: skip


@settings(seeded, max_examples=80)
@given(st.lists(st.sampled_from(PARTS), max_size=6, unique_by=override_name))
def test_an_offered_command_keeps_the_model_the_data_and_the_starting_weights(files, parts):
    overrides, checker = [part.replace("ROOT", str(files)) for part in parts], Checker()
    report = checker.check(overrides)

    asked = report.draft
    for fix in filter(None, [report.fix, *(finding.fix for finding in report.findings)]):
        offered = checker.resolve([*overrides, *fix]).draft
        for name in asked.validated.given.intersection(JOB_KEYS):
            assert offered.validated.settings.values.get(name) == asked.validated.settings.values[name], fix
        assert offered.config.model.pretrained == asked.config.model.pretrained, fix
        assert offered.config.task.requires.pairs >= asked.config.task.requires.pairs, fix
        assert offered.config.data.kind != "sample" or asked.config.data.kind == "sample", fix
        if asked.facts.run.saved_step:
            assert offered.facts.run.saved_step or offered.config.train.init_from == str(files / "run"), fix


@pytest.mark.parametrize(
    ("name", "fix"),
    [("chats.jsonl", ["data=chat"]), ("pairs.jsonl", ["data=preference", "task=dpo"]), ("book.txt", ["data=text"])],
)
def test_a_file_without_a_kind_is_offered_its_own(files, name, fix):
    assert check(f"data.path={files / name}").fix == fix


def test_a_resume_that_names_no_data_is_not_offered_the_sample_text(files):
    report = check(f"run.dir={files / 'run'}")

    assert report.left_to_user and "run.dir=null" not in report.fix


def test_another_tools_file_is_not_offered_the_toy(tmp_path):
    (tmp_path / "config.yaml").write_text("base_model: some/model\ndatasets:\n  - path: chats.jsonl\nnum_epochs: 3\n")

    report = check(config_dir=tmp_path)

    assert {key for error in report.left_to_user for key in error.keys} == {"base_model", "datasets"}

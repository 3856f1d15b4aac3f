"""Whatever becomes of what a run rests on, it gives the trained model or a refusal that names that thing."""

import json
import os
import random
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.data.preparing import chat, write_lines
from tests.resolver.asking import check, found
from tests.support import hf_runs
from tests.support.commands import metrics, succeeded, trainyard
from tests.support.hf_models import save_model
from tests.support.pairs import text_pairs, write_pairs
from tests.support.plans import SMALL, plan_for
from trainyard.cli import main
from trainyard_plugins.data.tokenizers import PLAIN_CHAT_TEMPLATE

DATA = ["data=chat", "data.path=chats.jsonl", "data.eval_path=held.jsonl", "cluster.device=cpu", "optimizer.lr=0.01"]
PARENT = [*DATA, "model=hf", "model.path=base", "data.chat_template=turns.jinja", "model.freeze=[norm]"]
CHILD = [*DATA, "train.init_from=parent", "lora.rank=2", "run.dir=child", "cluster.env.KEY=${oc.env:ONLY_AT_LAUNCH}"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A LoRA run on top of a run with frozen parts, so that it rests on everything that a run can."""
    root = tmp_path_factory.mktemp("basis")
    with chdir(root):
        save_model(Path("base"))
        Path("turns.jinja").write_text(PLAIN_CHAT_TEMPLATE)
        write_lines(Path("chats.jsonl"), [chat("Why?", letter * 3) for letter in "abcdefgh"])
        write_lines(Path("held.jsonl"), [chat("Why?", "xyz")])
        succeeded(trainyard("train", *PARENT, "train.steps=2", "run.dir=parent"))
        succeeded(trainyard("train", *CHILD, "train.steps=2", env=os.environ | {"ONLY_AT_LAUNCH": "secret"}))
        assert main(["export", "child", "expected"]) == 0
    return root


@pytest.fixture
def handed_over(trained, tmp_path, monkeypatch):
    """A copy of it all, whose original is out of reach."""
    shutil.copytree(trained, here := tmp_path / "here", symlinks=True)
    monkeypatch.chdir(here)
    away = trained.rename(trained.with_name("away"))
    yield here
    away.rename(trained)


def edit(path):
    if path.suffix == ".json":
        changes = {"config.json": {"rms_norm_eps": 0.1}, "tokenizer_config.json": {"eos_token": "a"}}
        content = json.loads(path.read_text()) | changes.get(path.name, {"normalizer": {"type": "Lowercase"}})
        path.write_text(json.dumps(content))
    elif path.suffix == ".safetensors":
        content = bytearray(path.read_bytes())
        content[-2] ^= 0x40
        path.write_bytes(content)
    else:
        path.write_text(path.read_text().replace("Why", "How").replace(":\\n", "> "))


HARMS = {"edit": edit, "move": lambda path: path.rename(path.with_name("elsewhere")), "delete": Path.unlink}
THINGS = [
    "base/model.safetensors", "base/config.json", "base/tokenizer.json", "base/tokenizer_config.json", "turns.jinja",
    "chats.jsonl", "held.jsonl", "parent/checkpoints/step-00000002/rank-00000.safetensors", "parent/plan.json",
    "child/basis/basis.json", "child/basis/start-01/rank-00000.safetensors", "child/basis/tokenizer/tokenizer.json",
    "child/basis/template/template.jinja", "child/basis/model/config.json",
]  # fmt: skip
CASES = [(thing, harm) for thing in THINGS for harm in HARMS]
WITH_RANKS = random.Random(0).sample(CASES, 4)


def is_named(thing, said):
    path = Path(thing)
    return path.name in said or f"{path.parent}" in said.split() or f"{path.parent} " in said


def assert_exports_the_trained_model(folder):
    torch.testing.assert_close(
        *(load_file(f"{name}/model.safetensors") for name in (folder, "expected")), rtol=0, atol=0
    )
    for file in Path("expected").iterdir():
        assert file.suffix == ".safetensors" or (Path(folder) / file.name).read_bytes() == file.read_bytes(), file


@pytest.mark.slow
@pytest.mark.parametrize(("thing", "harm"), CASES)
def test_one_thing_that_changes_gives_the_trained_model_or_is_named(handed_over, cli, monkeypatch, thing, harm):
    learning = json.loads(Path("child/plan.json").read_text())["learning"]
    HARMS[harm](Path(thing))

    code, _, said = cli("export", "child", "out")
    if code == 0:
        assert_exports_the_trained_model("out")
    assert code == 0 or (code == 2 and is_named(thing, said)), said

    if (thing, harm) in WITH_RANKS:
        code, printed, said = cli("eval", "child", "--json")
        assert code == 0 or (code == 2 and is_named(thing, printed + said)), printed + said
        assert code or json.loads(printed)["eval_loss"] == pytest.approx(metrics("child")[-1]["eval_loss"])

    monkeypatch.setenv("ONLY_AT_LAUNCH", "secret")
    code, printed, said = cli("data", *CHILD, "train.steps=2")
    assert code == 0 or (code == 2 and is_named(thing, printed + said)), printed + said
    assert code or plan_for(*CHILD, "train.steps=2").learning == learning


@pytest.mark.slow
def test_a_run_needs_only_its_folder_and_the_frozen_weights_wherever_they_are(handed_over, cli, monkeypatch):
    for gone in ("turns.jinja", "chats.jsonl"):
        Path(gone).rename(f"{gone}.away")
    shutil.rmtree("parent")
    Path("child").rename("moved")
    Path("base").rename("models")
    assert "--model-path" in cli("export", "moved", "out")[2]

    assert cli("export", "moved", "out", "--model-path", "models")[0] == 0
    evaluated = cli("eval", "moved", "model.path=models", "data.eval_path=held.jsonl", "--json")

    assert_exports_the_trained_model("out")
    assert json.loads(evaluated[1])["eval_loss"] == pytest.approx(metrics("moved")[-1]["eval_loss"]), evaluated
    monkeypatch.setenv("ONLY_AT_LAUNCH", "secret")
    found_again = ["model.path=models", "data.chat_template=moved/basis/template/template.jinja", "run.dir=moved"]
    Path("chats.jsonl.away").rename("chats.jsonl")
    assert "Resuming after step 2" in succeeded(trainyard("train", *CHILD, *found_again, "train.steps=3")).stdout


@pytest.mark.slow
def test_a_lora_run_starts_another_with_no_key_repeated(handed_over):
    shutil.rmtree("parent")

    succeeded(trainyard("train", *DATA, "train.init_from=child", "train.steps=1", "optimizer.lr=1e-12", "run.dir=next"))

    assert metrics("next")[0]["eval_loss"] == pytest.approx(metrics("child")[-1]["eval_loss"], rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("lora.alpha=1", "lora.alpha=4"),
        ("model.quantize=nf4", "model.quantize=none"),
        ("model.path=other", "other/model.safetensors is not"),
        ("data.tokenizer=bytes", "another tokenizer"),
        ("model=tiny_moe", "another model"),
    ],
)
def test_starting_weights_are_not_put_into_another_model(handed_over, keys, words):
    edit(shutil.copytree("base", Path("other")) / "model.safetensors")

    assert words in found(check(keys, *DATA, "train.init_from=child"), "init-from").message


@pytest.mark.slow
def test_losses_on_other_held_out_data_are_not_compared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in (("a.txt", "ab" * 200), ("easy.txt", "ab" * 9), ("hard.txt", "xyzzy" * 9)):
        Path(name).write_text(text)
    words = ["train", *SMALL, "data=text", "data.path=a.txt", "train.eval_every=1", "train.patience=1", "run.dir=run"]
    succeeded(trainyard(*words, "data.eval_path=easy.txt", "train.steps=2"))

    succeeded(trainyard(*words, "data.eval_path=hard.txt", "train.steps=3"))

    *_, easy, hard = metrics("run")
    assert hard["eval_loss"] > easy["eval_loss"] and "stopped_early" not in hard
    assert Path("run/checkpoints/best").resolve().name == "step-00000003"
    Path("hard.txt").write_text("ab" * 99)
    assert "hard.txt in data.eval_path gives other tokens" in trainyard("eval", "run").stderr


@pytest.mark.slow
def test_an_adapter_that_the_reference_has_is_kept(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    model = ["model=hf", f"model.path={save_model(tmp_path / 'base')}", "lora.rank=2"]
    hf_runs.train(tmp_path / "first", 1, *model)
    assert cli("export", "first", "adapter", "--adapter")[0] == 0
    pairs = [*write_pairs(tmp_path / "pairs.jsonl", text_pairs(9)), "task=dpo", "data.eval_fraction=0.2"]
    succeeded(trainyard("train", *model, *pairs, "lora.init_from=adapter", "optimizer.lr=0.01", "run.dir=run"))
    shutil.rmtree("adapter")

    evaluated = json.loads(cli("eval", "run", "--json")[1])

    assert evaluated["eval_loss"] == pytest.approx(metrics("run")[-1]["eval_loss"], rel=1e-5)


def test_added_tokens_and_the_seed_of_frozen_weights_come_along(tmp_path):
    model = ["model.hidden=32", "model.layers=1", "model.freeze=[norm]", "train.seed=5", "data.added_tokens=[train]"]
    hf_runs.train(tmp_path / "run", 1, *model, "train.steps=1")

    config = plan_for(f"train.init_from={tmp_path / 'run'}").config

    assert (config.model.hidden, config.model.freeze, config.train.seed) == (32, ("norm",), 5)
    assert config.data.added_tokens == ("train",)
    assert found(check(f"train.init_from={tmp_path / 'run'} train.seed=6"), "init-from").fix == ["train.seed=5"]


def test_a_run_folder_that_is_a_dangling_link_or_an_unknown_home_is_refused(tmp_path, cli):
    (tmp_path / "run").symlink_to(tmp_path / "gone")

    assert "does not exist" in found(check(f"run.dir={tmp_path / 'run'}"), "run-folder").message
    assert cli("logs", "~nobody-of-that-name/run")[0] == 2

"""A branch goes on from a checkpoint with its optimizer, its step and its place in the data."""

import json
import shutil

import pytest

from tests.data.preparing import write_lines
from tests.support.commands import losses, metrics, succeeded, trainyard
from tests.support.hf_models import save_model
from tests.support.plans import SMALL
from trainyard import check
from trainyard.plan import Plan
from trainyard_plugins.data.corpus import Corpus
from trainyard_plugins.data.order import Order

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """Its paths start in its own folder, and the branches are started elsewhere."""
    folder = tmp_path_factory.mktemp("parent")
    for letter in "abc":
        write_lines(folder / f"{letter}.jsonl", [{"text": f"{letter}{number:05d} " * 4} for number in range(150)])
    words = [*SMALL, "data=text", "data.path=[a.jsonl,b.jsonl]", "data.weights=[3,1]", "data.eval_fraction=0.1"]
    words += ["schedule=constant", "optimizer.lr=0.003", "train.steps=8", "checkpoint.every=4", "run.dir=run"]
    succeeded(trainyard("train", *words, cwd=folder))
    return folder / "run", words


def from_step_4(parent):
    return f"train.branch_from={parent[0]}/checkpoints/step-00000004"


def samples_of(run, steps):
    plan = Plan.load(run / "plan.json")
    corpus = Corpus(plan)
    order = Order(plan, len(corpus))
    return [tuple(row) for step in steps for row in corpus.batch(order.batch(step))["input_ids"].tolist()]


@pytest.mark.parametrize("layout", [[], ["parallel.tp=2"], ["cluster.procs_per_node=2", "sharding.stage=3"]])
def test_with_nothing_changed_it_gives_its_parents_losses(parent, tmp_path, layout):
    before = {file: file.read_bytes() for file in parent[0].rglob("*") if file.is_file()}

    succeeded(trainyard("train", from_step_4(parent), "cluster.device=cpu", f"run.dir={tmp_path}", *layout))

    assert [record["step"] for record in metrics(tmp_path)] == [5, 6, 7, 8]
    assert losses(tmp_path) == pytest.approx(losses(parent[0])[4:], rel=1e-5 if layout else 0, abs=0)
    assert metrics(tmp_path)[-1]["eval_loss"] == pytest.approx(metrics(parent[0])[-1]["eval_loss"], rel=1e-5)
    assert Plan.load(tmp_path / "plan.json").parent["run"] == str(parent[0])
    assert before == {file: file.read_bytes() for file in parent[0].rglob("*") if file.is_file()}


def test_a_decay_with_another_batch_goes_on_in_the_data_and_outlives_its_parent(parent, tmp_path):
    shutil.copytree(parent[0], copy := tmp_path / "copy", symlinks=True)
    words = ["train", f"train.branch_from={copy}", "cluster.device=cpu", "batch.global_size=6", "train.steps=12"]
    words += ["schedule=wsd", "checkpoint.every=2", f"run.dir={tmp_path}/decay"]
    succeeded(trainyard(*words))
    unbroken, rates = losses(tmp_path / "decay"), [record["lr"] for record in metrics(tmp_path / "decay")]

    shutil.rmtree(copy)
    shutil.rmtree(tmp_path / "decay/checkpoints/step-00000012")
    succeeded(trainyard(*words, "cluster.procs_per_node=2"))

    assert losses(tmp_path / "decay") == pytest.approx(unbroken, rel=1e-5)
    assert rates == pytest.approx([0.003 * (1 - 0.9 * done / 4) for done in range(4)])
    assert samples_of(tmp_path / "decay", range(8, 12)) == samples_of(parent[0], range(8, 10))
    succeeded(trainyard("export", tmp_path / "decay", tmp_path / "model"))


def test_with_a_new_source_the_others_go_on_from_their_places(parent, tmp_path):
    paths = ",".join(str(parent[0].parent / f"{letter}.jsonl") for letter in "cb")
    words = [from_step_4(parent), f"data.path=[{paths}]", "data.weights=[1,1]", f"run.dir={tmp_path}"]

    done = succeeded(trainyard("train", *words, "cluster.device=cpu"))

    def of_b(rows):
        return [row for row in rows if ord("b") in row]

    assert "c.jsonl" in done.stdout
    assert of_b(samples_of(tmp_path, range(4, 8))) == of_b(samples_of(parent[0], range(4, 12)))


def test_adapters_on_another_runs_weights_branch_from_another_directory(tmp_path):
    save_model(tmp_path / "base")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    words = ["train", "batch.global_size=2", "schedule=constant", "checkpoint.every=1", "cluster.device=cpu"]
    succeeded(trainyard(*words, "model=hf", "model.path=base", "train.steps=1", "run.dir=whole", cwd=tmp_path))
    succeeded(trainyard(*words, "train.init_from=whole", "lora.rank=2", "train.steps=2", "run.dir=lora", cwd=tmp_path))

    succeeded(trainyard(*words, "train.branch_from=../lora/checkpoints/step-00000001", "run.dir=run", cwd=elsewhere))

    assert losses(elsewhere / "run") == losses(tmp_path / "lora")[1:]
    succeeded(trainyard("train", "elsewhere/run", "train.steps=3", cwd=tmp_path))


def test_a_refused_resume_offers_a_branch_that_runs(parent, tmp_path):
    words = [word.replace("0.003", "0.001").replace("steps=8", "steps=10") for word in parent[1]]
    refused = json.loads(trainyard("check", *words, "--json", cwd=parent[0].parent).stdout)
    (finding,) = (finding for finding in refused["findings"] if finding["severity"] == "error")
    assert "run.dir=NEW_FOLDER train.branch_from=run" in finding["message"]

    succeeded(trainyard("train", *words, f"run.dir={tmp_path}", "train.branch_from=run", cwd=parent[0].parent))

    assert [(record["step"], record["lr"]) for record in metrics(tmp_path)] == [(9, 0.001), (10, 0.001)]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("model.hidden=64", "model.hidden"),
        ("optimizer=lion", "optimizer.kind"),
        ("data.seq_len=32", "data.seq_len"),
        ("train.steps=4", "counts its parent's steps"),
        ("train.branch_from=nowhere", "holds no checkpoint"),
    ],
)
def test_what_a_branch_cannot_change_is_refused(parent, change, said):
    assert any(said in finding.message for finding in check([from_step_4(parent), change]).errors)


def test_a_sweep_prunes_branches_by_their_own_steps(parent, tmp_path):
    words = [from_step_4(parent), "cluster.device=cpu", "optimizer.lr=1e-6,0.003", "sweep.prune=halving"]

    result = json.loads(succeeded(trainyard("sweep", *words, f"run.dir={tmp_path}", "--json")).stdout)

    assert [(point["state"], point["step"]) for point in result["points"]] == [("finished", 8), ("pruned", 6)]
    assert losses(result["points"][0]["dir"]) == pytest.approx(losses(parent[0])[4:], rel=1e-5)


def test_a_branch_can_be_verified_and_measured(parent, tmp_path):
    words = [from_step_4(parent), "cluster.device=cpu", "cluster.procs_per_node=2"]

    assert "Yes: this trains" in succeeded(trainyard("verify", *words, cwd=tmp_path)).stdout
    succeeded(trainyard("plan", *words, "--measure", "--top=1", cwd=tmp_path))

"""A run whose chosen layout fails goes on by itself in the next one, and learns the same."""

import io
import json
from dataclasses import asdict, replace
from itertools import pairwise

import pytest

from tests.resolver.asking import H100S
from tests.support.commands import losses, metrics, succeeded, trainyard
from tests.support.plans import SMALL, plan_for
from tests.support.scene import SHORT, unbroken_losses
from trainyard.config.overrides import format_changes
from trainyard.config.schema import CHOSEN_LAYOUT_KEYS
from trainyard.jobs.train import launch
from trainyard.launch.start import check_and_prepare
from trainyard.plan import Plan
from trainyard.resolver.checker import Checker

NO_ROOM = "train.callbacks=[tests.support.troubles.NoRoomFromStep4]"


def test_a_planted_lack_of_memory_ends_in_the_losses_of_an_unbroken_run(tmp_path, importable_tests):
    words = [*SHORT, "cluster.procs_per_node=2", NO_ROOM, f"run.dir={tmp_path}"]

    done = succeeded(trainyard("train", *words))

    assert "Rank 1 ran out of memory" in done.stdout and "goes on by itself with batch.micro_size=1" in done.stdout
    assert losses(tmp_path) == pytest.approx(unbroken_losses(), rel=1e-5)
    assert [record["step"] for record in metrics(tmp_path)] == list(range(1, 13))
    assert json.loads((tmp_path / "status.json").read_text())["restarts"] == 0
    assert plan_for(*words, "train.steps=20").batch.micro_size == 1  # and a resume does not run into it again


@pytest.mark.slow
def test_a_micro_batch_that_is_set_stays_and_the_run_fails_once_nothing_is_left(tmp_path, importable_tests):
    failed = trainyard("train", *SHORT, "batch.micro_size=12", NO_ROOM, f"run.dir={tmp_path}")

    assert failed.returncode == 1 and "ran out of memory" in failed.stderr
    assert "goes on by itself with train.recompute=true" in failed.stdout
    assert Plan.load(tmp_path / "plan.json").batch.micro_size == 12


@pytest.mark.slow
@pytest.mark.cold
def test_a_real_lack_of_memory_is_outlived(tmp_path, importable_tests):
    large = ["cluster.device=cpu", "data.seq_len=512", "batch.global_size=32", "train.steps=2"]
    succeeded(trainyard("train", *large, f"run.dir={tmp_path / 'roomy'}"))

    limited = trainyard(
        "train", *large, "train.callbacks=[tests.support.troubles.LittleMemory]", f"run.dir={tmp_path}/a"
    )

    assert "goes on by itself" in succeeded(limited).stdout
    assert losses(tmp_path / "a") == pytest.approx(losses(tmp_path / "roomy"), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_chosen", [True, False])
@pytest.mark.cold
def test_a_model_that_cannot_be_compiled_runs_as_it_is_unless_the_user_asked(tmp_path, is_chosen):
    broken = {"cluster.env.CXX": "/bin/false", "cluster.env.TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    asked = [*SHORT, "train.compile=true", "optimizer.fused=false", *format_changes(broken), f"run.dir={tmp_path}/a"]
    report, output = check_and_prepare(Checker(launching=True), asked), io.StringIO()
    if is_chosen:  # as on a GPU
        report = replace(report, plan=report.plan.rechosen({"train.compile": True}, "it pays"))

    result = launch(report, ["trainyard", "train"], output)

    assert result.state == ("finished" if is_chosen else "failed"), result.error
    if is_chosen:
        assert "goes on by itself with train.compile=false" in output.getvalue()
        assert losses(tmp_path / "a") == pytest.approx(unbroken_losses(), rel=1e-5)


@pytest.mark.parametrize(
    "asked",
    [
        f"model=llama3_8b {H100S}",
        f"model=llama3_8b {H100S} sharding.stage=2 batch.micro_size=1",
        f"model=mixtral_8x7b {H100S} cluster.nodes=4 parallel.ep=8",
    ],
)
def test_each_fallback_is_the_plan_that_its_keys_give_and_needs_less(asked, tmp_path, machine):
    words = [*asked.split(), "cluster=torchrun", "check.waive=[disk-space]"]
    plan_for(*words).save(tmp_path / "plan.json")
    plans = [Plan.load(tmp_path / "plan.json")]
    while plans[-1].fallbacks:
        plans.append(plans[-1].in_next_layout())

    assert len(plans) > 1
    for before, after in pairwise(plans):
        layout = {name: after.config[name] for name in CHOSEN_LAYOUT_KEYS}
        if after.config.sharding.stage == 3:
            layout["sharding.group_size"] = after.parallel.sharding
        direct = Checker().resolve([*words, *format_changes(layout)]).plan
        assert after.estimated_bytes < before.estimated_bytes
        assert after.chosen.keys() == plans[0].chosen.keys() and direct.learning["batch.global_size"] == 1024
        for name in ("parallel", "batch", "deepspeed", "stage_layers", "wait_for_reduction", "estimated_bytes"):
            assert asdict(after)[name] == asdict(direct)[name]


def test_a_resume_takes_the_runs_own_values_on_other_ranks(tmp_path):
    (book := tmp_path / "book.txt").write_text("words " * 999)
    words = [*SMALL[:4], "data=text", f"data.path={book}", f"run.dir={tmp_path / 'run'}"]
    succeeded(trainyard("train", *words, "optimizer.lr=0.01", "batch.global_size=4"))
    first = Plan.load(tmp_path / "run/plan.json")

    resumed = plan_for(*words, "cluster.procs_per_node=4")

    assert resumed.learning == first.learning and resumed.chosen["optimizer.lr"] == "the run's own"

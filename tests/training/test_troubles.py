"""Runs that hang, lag, lack memory or lose their numbers say so, and say where."""

import os
import shlex
import signal
import socket

import pytest

from tests.resolver.asking import H100S, LLAMA, PLAIN, check, rules
from tests.support.commands import losses, succeeded, trainyard
from tests.support.plans import SMALL, plan_for
from tests.support.scene import PATIENCE
from trainyard.config.overrides import format_changes
from trainyard.resolver.layouts.saving_memory import estimated_bytes, memory_saving_changes
from trainyard.runs.folder import RunFolder
from trainyard.runs.hangs import HangNote, describe_hang, write_note

TWO_RANKS = "cluster.procs_per_node=2"
HOST = socket.gethostname()


@pytest.mark.slow
@pytest.mark.parametrize("layout", [[TWO_RANKS], ["parallel.pp=2", "parallel.dp=2"]], ids=["dp", "pp"])
def test_a_hang_names_the_rank_that_the_others_wait_for_and_what_it_was_doing(scene, layout):
    scene.ask("hang")

    failed = trainyard("train", *scene.words, *layout, "cluster.hang_timeout_seconds=8")

    last = 2 * len(layout) - 1
    assert failed.returncode == 1
    assert f"cluster.hang_timeout_seconds. The others wait for rank {last}." in failed.stderr
    assert f"Rank {last}, on node 0 ({HOST}), was between step 3 and the next, in spin_for_ever" in failed.stderr
    assert "in spin_for_ever" in (scene.run / f"logs/rank-{last}.log").read_text()
    assert not scene.processes()


@pytest.mark.slow
def test_a_frozen_rank_is_named_too(scene, start):
    scene.ask("hold")
    launcher = start("train", *scene.words, TWO_RANKS, "sharding.stage=3", "cluster.hang_timeout_seconds=8")
    scene.wait_until_held(launcher)

    os.kill(scene.seen_by(0)["pid"], signal.SIGSTOP)
    scene.release()

    assert f"Rank 0, on node 0 ({HOST}), gave no answer" in launcher.communicate(timeout=PATIENCE)[1]
    assert not scene.processes()


def test_on_gpus_the_rank_that_has_begun_fewest_collectives_is_waited_for(tmp_path):
    folder = RunFolder(tmp_path)
    folder.logs.mkdir()
    # Ranks 0 and 1 are a tp pair. Rank 0 waits for 1 there, and so is late for rank 2 as well.
    counts = [{"tp0": 8, "dp0": 3}, {"tp0": 7, "dp1": 3}, {"tp1": 9, "dp0": 4}, {"tp1": 9, "dp1": 4}]
    for rank, begun in enumerate(counts):
        seen = {"doing": "evaluating", "where": "item", "is_communicating": False, "collectives": begun}
        write_note(folder, HangNote(rank=rank, ranks=4, ranks_per_node=1, host=f"host{rank}", **seen))

    assert "The others wait for rank 1.\n  Rank 1, on node 1 (host1), was evaluating" in describe_hang(folder)


@pytest.mark.slow
def test_evaluation_and_saving_are_no_hangs(tmp_path, importable_tests):
    slow = ["train.callbacks=[tests.support.troubles.SlowEvaluationAndSaving]", "cluster.hang_timeout_seconds=4"]
    held_out = ["data.eval_fraction=0.05", "batch.micro_size=1", "train.steps=3"]
    assert plan_for(*SMALL, *held_out).data.held_out_samples > 6

    succeeded(trainyard("train", *SMALL, *slow, *held_out, f"run.dir={tmp_path}"))


@pytest.mark.slow
def test_a_rank_that_is_always_slowest_is_named_once(tmp_path, importable_tests):
    words = ["train", *SMALL, TWO_RANKS, "train.steps=41", "sharding.stage=3"]

    slowed = trainyard(*words, "train.callbacks=[tests.support.troubles.SlowLastRank]", f"run.dir={tmp_path / 'a'}")
    even = trainyard(*words, f"run.dir={tmp_path / 'b'}")

    assert succeeded(slowed).stdout.count(f"Rank 1, on node 0 ({HOST}), is always the slowest") == 1
    assert "slowest" not in succeeded(even).stdout


@pytest.mark.slow
@pytest.mark.cold
def test_out_of_memory_the_command_in_the_error_learns_the_same_in_less(tmp_path, importable_tests):
    large = ["cluster.device=cpu", "data.seq_len=512", "batch.global_size=32", "batch.micro_size=32", "train.steps=2"]
    limited = [*large, "train.callbacks=[tests.support.troubles.LittleMemory]", f"run.dir={tmp_path / 'run'}"]
    succeeded(trainyard("train", *large, f"run.dir={tmp_path / 'roomy'}"))

    failed = trainyard("train", *limited)

    assert "Rank 0 ran out of memory. Its process had reached " in failed.stderr
    assert "The check estimated " in failed.stderr
    for _ in range(2):  # the limit is on addresses, which are used up sooner than memory
        if failed.returncode:
            failed = trainyard(*shlex.split(failed.stderr.splitlines()[-1])[1:])
    assert "warning: the keys" not in succeeded(failed).stdout
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "roomy"), rel=1e-5)


@pytest.mark.parametrize(
    ("asked", "changed"),
    [
        ("sharding.stage=3 batch.micro_size=4", "batch.micro_size"),
        ("sharding.stage=3 batch.micro_size=1 data.seq_len=8192", "train.recompute"),
        ("sharding.stage=1 batch.micro_size=1 train.recompute=true", "sharding.stage"),
    ],
)
def test_the_leaner_settings_pass_the_check_and_need_less(asked, changed):
    words = f"{LLAMA} {H100S} {PLAIN} batch.global_size=32 {asked}"
    draft = check(words).draft

    changes = memory_saving_changes(draft)
    leaner = check(words, *format_changes(changes))

    assert changed in changes
    assert "device-memory" not in rules(leaner.errors)
    assert leaner.draft.learning == draft.learning
    assert estimated_bytes(leaner.draft) < 0.8 * estimated_bytes(draft)


@pytest.mark.parametrize(
    "setting", ["optimizer.eps=1e-50", "optimizer.lr=1e39", "optimizer.betas=[0.9,0.999999999]", "model.norm_eps=1e-46"]
)
def test_a_number_that_fp32_cannot_hold_is_refused(setting):
    (finding,) = check(setting).errors

    assert finding.rule == "fits-fp32"
    assert check(setting, *finding.fix).ok


@pytest.mark.slow
def test_weights_that_are_not_finite_are_not_saved_and_prune_nothing(tmp_path, importable_tests):
    words = [*SMALL, "train.steps=2", "checkpoint.every=1", "checkpoint.keep=1", f"run.dir={tmp_path}"]

    failed = trainyard("train", *words, "train.callbacks=[tests.support.troubles.LoseAWeight]")

    assert failed.returncode == 1
    assert "At step 2, model.embed_tokens.weight is not finite" in failed.stderr
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-00000001"]

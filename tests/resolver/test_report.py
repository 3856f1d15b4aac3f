"""Every mistake at once, and a closing command that passes."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.resolver.asking import H100S, LLAMA, PLAIN, check, rules
from trainyard.resolver import repair
from trainyard.resolver.checker import Checker

pytestmark = pytest.mark.usefixtures("machine")


def closing_command(text):
    return shlex.split(text.splitlines()[-1])[1:]


def test_all_findings_come_at_once_with_their_origins(cli, tmp_path):
    (tmp_path / "experiment").mkdir()
    recipe = tmp_path / "experiment" / "team.yaml"
    recipe.write_text("model:\n  kv_heads: 2\nparallel:\n  pp: 2\ncluster:\n  procs_per_node: 8\n")
    asked = ["check", "--config-dir", tmp_path, "experiment=team", "parallel.tp=4", "sharding.stage=2"]

    code, text, _ = cli(*asked)

    assert code == 2
    assert f"model.kv_heads  2  {recipe}:2" in text and "parallel.tp     4  command line" in text
    assert "2 errors. Nothing was started. This passes, with the same global batch:" in text
    assert closing_command(text)[3:] == ["experiment=team", "parallel.tp=2", "sharding.stage=1"]
    assert cli(*closing_command(text))[0] == 0


@pytest.mark.parametrize(
    ("asked", "meant"),
    [
        ("clipping.max_nrom=0.5", "clipping.max_norm=0.5"),
        ("optimiser.lr=0.1", "optimizer.lr=0.1"),
        ("lr=0.1", "optimizer.lr=0.1"),
        ("train.lr=0.1", "optimizer.lr=0.1"),
        ("optimizer.learning_rate=0.1", "optimizer.lr=0.1"),
        ("train.gradient_checkpointing=true", "train.recompute=true"),
        ("precison=bf16", "precision=bf16"),
        ("precision=bf61", "precision=bf16"),
        ("schedule.kind=cosin", "schedule.kind=cosine"),
    ],
)
def test_a_typo_is_respelled_and_nothing_is_said_to_change(cli, asked, meant):
    code, text, _ = cli("check", asked)

    assert code == 2
    assert "Did you mean" in text and "changes what is learned" not in text
    assert closing_command(text) == ["check", meant]


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("optimizer.lr=nan", "a finite number"),
        ("optimizer.lr=-1", "above 0"),
        ("optimizer.lr=fast", "a number"),
        ("train.steps=1.5", "a whole number"),
        ("train.steps=true", "a whole number"),
        ("train.recompute=maybe", "true or false"),
        ("sharding.stage=4", "at most 3"),
        ("optimizer.betas=[0.9]", "a list of 2 numbers"),
        ("optimizer.betas=[0.9,1]", "a list in which each item is below 1"),
        ("deepspeed=3", "a mapping"),
    ],
)
def test_a_bad_value_says_what_was_expected(asked, expected):
    report = check(asked)

    assert rules(report.errors) == ["bad-value"]
    assert f"{asked.partition('=')[0]} must be {expected}" in report.errors[0].message
    assert check(asked, *report.fix).ok


def test_a_bad_value_falls_back_to_its_preset():
    assert check(f"{LLAMA} {H100S} model.layers=many").fix[0] == "model.layers=32"


def test_an_unknown_option_is_shown_as_it_was_typed(cli):
    assert "precision  bf61  command line" in cli("check", "precision=bf61")[1]


def test_a_removal_stays_only_where_a_file_sets_the_key(tmp_path):
    (tmp_path / "config.yaml").write_text("colour: red\n")

    assert check("shape=round", config_dir=tmp_path).repaired == ["~colour"]


def test_the_fewest_changes_win():
    # Its first proposal, stage 3, would cost the pipeline too.
    report = check("cluster.procs_per_node=2 parallel.pp=2 sharding.offload_param=true")

    assert report.fix == ["sharding.offload_param=false"]


def test_a_fix_that_a_later_one_makes_needless_is_left_out():
    assert check("cluster.procs_per_node=8 parallel.tp=8 parallel.pp=2").fix == ["parallel.tp=4"]


@pytest.mark.parametrize(
    "asked",
    [
        "cluster.procs_per_node=7 batch.global_size=256",
        "cluster.procs_per_node=8 parallel.tp=8 batch.micro_size=1 batch.accumulation=2",  # dp grows
    ],
)
def test_a_change_to_the_global_batch_is_said(cli, asked):
    assert "but changes what is learned (batch.global_size)" in cli("check", *asked.split())[1]


def test_a_path_gets_its_group_rather_than_being_dropped(tmp_path):
    (tmp_path / "book.txt").write_text("word " * 2000)

    assert check(f"data.path={tmp_path}/book.txt").fix == ["data=text"]


def test_what_only_the_user_can_supply_is_named(cli):
    _, text, _ = cli("check", "data=text", "sharding.stage=7")

    assert "Only you can supply what data-path asks for" in text
    assert closing_command(text) == ["check", "data=text", "sharding.stage=3"]


def test_an_error_behind_one_that_has_a_fix_is_the_one_left_to_the_user(cli):
    machine = [
        "cluster.gpu=rtx4090_24gb",
        "cluster.procs_per_node=5",
        "check.host_memory_gib=32",
        "batch.global_size=1024",
    ]

    _, text, _ = cli("check", "model=llama3_70b", *machine)

    assert "error  batch-divides" in text
    assert "Only you can supply what device-memory asks for" in text
    assert "The fullest GPU would need" in text


def test_the_search_is_bounded():
    checker, trials = Checker(), []
    asked = [f"no_such_key_{index}=1" for index in range(12)] + ["cluster.procs_per_node=12", "parallel.tp=8"]
    search = repair.Repair(checker.resolve(asked), lambda fix: trials.append(fix) or checker.resolve(asked + fix))

    assert not search.whole_fix().end.errors
    assert len(trials) <= repair.MAX_TRIALS


def test_json_holds_what_could_be_derived_after_errors(cli):
    code, text, _ = cli("check", "--json", "cluster.procs_per_node=7", "batch.global_size=256", "optimizer.lr=nan")
    result = json.loads(text, parse_constant=pytest.fail)

    assert (code, result["ok"]) == (2, False)
    assert set(result["findings"][0]) >= {"rule", "severity", "message", "keys", "fix"}
    assert (result["plan"]["world_size"], result["plan"]["batch"]) == (7, None)


def test_memory_is_drawn_against_the_gpu(cli):
    fits, overruns = (cli("check", *f"{LLAMA} {H100S} {PLAIN} sharding.stage={stage}".split())[1] for stage in (3, 0))

    assert "of 79.6 GiB on the fullest GPU" in fits and "....]" in fits
    assert "O|O" in overruns


def test_a_secret_stays_a_reference(cli, monkeypatch):
    monkeypatch.setenv("RATE", "s3cret")

    for options in ([], ["--json"]):
        _, text, _ = cli("check", "optimizer.lr=${oc.env:RATE}", *options)
        assert "oc.env:RATE" in text and "s3cret" not in text


def test_the_dry_run_never_imports_torch(tmp_path):
    (tmp_path / "ds.json").write_text('{"train_batch_size": 8}')
    commands = [["check", "deepspeed.dump_state=true"], ["plan"], ["explain"], ["schema"], ["import", "ds.json"]]
    code = (
        f"import sys; from trainyard.cli import main; assert not any(map(main, {commands}));"
        "assert not {'torch', 'deepspeed', 'transformers', 'trainyard_plugins'} & set(sys.modules)"
    )

    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr[-2000:]

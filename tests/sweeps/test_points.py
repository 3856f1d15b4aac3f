import json
from itertools import product

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from tests.support.plans import SMALL, plan_for
from trainyard import sweep
from trainyard.cli import main
from trainyard.config.schema import KEYS
from trainyard.config.settings import flatten
from trainyard.config.tree import BUILT_IN
from trainyard.errors import Refused
from trainyard.resolver.checker import Checker


def changes(*overrides, **options):
    return [checked.point.changes for checked in sweep([*SMALL, *overrides], dry_run=True, **options).points]


@pytest.mark.parametrize(
    ("override", "values"),
    [
        ("optimizer.lr=1e-4,3e-4", ["0.0001", "0.0003"]),
        ("train.seed=range(1,7,2)", ["1", "3", "5"]),
        ("optimizer.lr=range(0.25,1.0,0.25)", ["0.25", "0.5", "0.75"]),
        ("train.seed=sort(choice(3,1,2),reverse=true)", ["3", "2", "1"]),
        ("train.seed=int(choice(1.0,2.0))", ["1", "2"]),
        ("train.seed=tag(mine,choice(1,2))", ["1", "2"]),
        ("precision=glob(*16,exclude=fp*)", ["bf16"]),
        ("optimizer=adamw,lion", ["adamw", "lion"]),
        ("check.waive=[a,b],[]", ["[a,b]", "[]"]),
        ("+cluster.env.A='x,y','$(z)'", ["'x,y'", "'$(z)'"]),
    ],
)
def test_hydras_grammar(override, values):
    name = override.lstrip("+").partition("=")[0]

    assert changes(override) == [[f"{name}={value}"] for value in values]


def test_a_file_holds_a_sweep_and_the_command_line_wins(tmp_path):
    (tmp_path / "grid.yaml").write_text("sweep:\n  params:\n    optimizer: [sgd, lion]\n    train.seed: range(2)\n")
    options = {"config_dir": tmp_path, "config_name": "grid"}

    assert changes(**options) == [[f"optimizer={o}", f"train.seed={s}"] for o, s in product(("sgd", "lion"), (0, 1))]
    assert changes("optimizer=adamw", **options) == [["train.seed=0"], ["train.seed=1"]]


def test_invalid_points_are_listed_with_their_rule_and_twins_run_once(capsys):
    words = [*SMALL, "cluster.procs_per_node=2", "parallel.pp=1,2", "sharding.stage=1,2", "optimizer.momentum=0.1,0.2"]

    assert main(["sweep", "--dry-run", "--json", *words]) == 0
    points = json.loads(capsys.readouterr().out)["points"]
    assert main(["sweep", "--dry-run", *words]) == 0
    text = capsys.readouterr().out

    assert points[0]["overrides"] == [*words[:-3], "parallel.pp=1", "sharding.stage=1", "optimizer.momentum=0.1"]
    assert [point["ok"] for point in points] == [True] * 6 + [False] * 2
    assert [point["same_as"] for point in points[:2]] == [None, points[0]["name"]]
    (rule,) = (finding["rule"] for finding in points[-1]["findings"] if finding["severity"] == "error")
    assert f"error  {rule}" in text
    assert "parallel.pp=2 sharding.stage=2 optimizer.momentum=0.2" in text
    assert "8 points: 3 valid, 2 invalid, 3 repeated." in text


@pytest.mark.parametrize(
    ("override", "runs"),
    [
        ("checkpoint.every=1,2", 1),
        ("batch.micro_size=null,12", 1),
        ("batch.micro_size=6,12", 2),
        ("train.seed=1,1", 1),
        ("train.compile=false,true", 2),
        ("optimizer.fused=false,true", 2),
        ("cluster.env.NCCL_ALGO=Ring,Tree", 2),
        ("cluster.partition=a,b", 1),
    ],
)
def test_points_are_the_same_if_their_learning_and_layout_are(override, runs):
    assert len(sweep([*SMALL, override], dry_run=True).to_run) == runs


def test_points_with_other_held_out_data_differ_once_their_tokens_are_prepared_too(tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name * 500)
    asked = [*SMALL, "data=text", f"data.path={tmp_path}/a"]
    for name in "bc":
        plan_for(*asked, f"data.eval_path={tmp_path}/{name}")

    assert len(sweep([*asked, f"data.eval_path={tmp_path}/b,{tmp_path}/c"], dry_run=True).to_run) == 2


def test_with_no_valid_point_nothing_is_made(tmp_path, capsys):
    assert main(["train", "-m", *SMALL, "sharding.stage=7,8", f"run.dir={tmp_path}/sweep"]) == 2
    assert "every point" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["train.seed=shuffle(range(1000000000000))"], "at most 20,000 points"),
        (["train.seed=range(1000)", "train.steps=range(1,1000)"], "999,000 combinations"),
        (["train.seed=range(0,4,0)"], "Check its step"),
        (["train.seed=range(4,0)"], "holds no value"),
        (["optimizer.lr=glob(*)"], "name a group"),
        (["run.dir=a,b"], "cannot vary"),
        (["optimizer.lr=interval(0.1,1)"], "sweep.trials=20"),
        (["optimizer.lr=tag(log,interval(0,1))", "sweep.trials=2"], "above 0"),
        (["sweep.trials=2"], "needs something to choose"),
    ],
)
def test_what_cannot_be_swept_is_refused(overrides, cause):
    with pytest.raises(Refused, match=cause):
        sweep([*SMALL, *overrides], dry_run=True)


def test_each_point_has_the_config_that_hydra_composes():
    linked = ["++model.ffn=${model.hidden}", "++run.dir=lr-${optimizer.lr}-${optimizer.kind}"]
    points = sweep(
        [*linked, "optimizer=adamw,lion", "++optimizer.lr=1e-3,2e-3", "model.hidden=32,64"], dry_run=True
    ).points
    checker = Checker()

    with initialize_config_dir(str(BUILT_IN), version_base="1.3"):
        for checked in points:
            theirs = dict(flatten(OmegaConf.to_container(compose("config", checked.point.overrides), resolve=True)))
            ours = checker.resolve(checked.point.overrides).draft.validated
            assert ours.settings.values.keys() == theirs.keys()
            assert {name: json.loads(json.dumps(ours.config[name])) for name in theirs if name in KEYS} == theirs

    assert len(points) == 8

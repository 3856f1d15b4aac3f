import json

import pytest
import yaml

from tests.support.commands import start, succeeded, trainyard
from tests.support.plans import SMALL
from trainyard.cli import main
from trainyard.cli.dispatch import COMMANDS


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"], ["check", "--help"]], ids=" ".join)
def test_help_shows_the_groups_and_three_examples(words):
    text = succeeded(trainyard(*words)).stdout

    assert "bf16, fp16, fp32" in text and "tiny_moe" in text
    assert text.partition("examples:")[2].count("trainyard ") == 3


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])

    assert f"trainyard {name}" in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "eps"), [([], "${optimizer.lr}"), (["--resolve"], 1.6e-3)])
def test_cfg_job_prints_the_config_and_starts_nothing(flags, eps, tmp_path):
    asked = ["train", "--cfg", "job", *flags, "experiment=quick", "model.hidden=1024", "optimizer.eps=${optimizer.lr}"]

    config = yaml.safe_load(succeeded(trainyard(*asked, cwd=tmp_path)).stdout)

    assert (config["train"]["steps"], config["optimizer"]["eps"]) == (10, eps)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("optimizer.lrr=1", "Did you mean optimizer.lr?"),
        ("precision=bf61", "Did you mean bf16?"),
        ("train.steps=many", "train.steps must be a whole number"),
        ("data=text data.path=absent.txt", "absent.txt"),
        ("data=text data.path=empty.txt", "empty.txt is empty"),
        ("data.seq_len=4096", "longer than the model's context of 2048"),
    ],
)
def test_a_mistake_gets_one_message_and_no_run_folder(mistake, words, tmp_path):
    (tmp_path / "empty.txt").touch()

    result = trainyard("train", *mistake.split(), cwd=tmp_path)

    assert result.returncode == 2
    assert words in result.stdout and "1 error." in result.stdout and result.stderr == ""
    assert [path.name for path in tmp_path.iterdir()] == ["empty.txt"]


@pytest.mark.slow
def test_launches_in_the_same_second_get_folders_of_their_own_which_the_plan_fixes(tmp_path):
    commands = [["train"], ["sweep", "train.seed=0"], ["sweep", "train.seed=0"]]

    launches = [start(*command, *SMALL, "train.steps=1", cwd=tmp_path) for command in commands]
    printed = [launch.communicate()[0] for launch in launches]

    assert [launch.returncode for launch in launches] == [0, 0, 0]
    assert len(list(tmp_path.glob("sweeps/*/results.json"))) == 2
    (plan,) = tmp_path.glob("runs/*/plan.json")
    assert tmp_path / json.loads(plan.read_text())["config"]["run.dir"] == plan.parent
    assert "norm before clipping" in printed[0]

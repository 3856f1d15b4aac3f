"""An average of checkpoints is the mean of their exports, as torch takes it."""

import pytest
import torch
from safetensors.torch import load_file

from tests.export.test_export import DECODER, export
from tests.support.hf_models import save_model
from tests.support.hf_runs import train

pytestmark = pytest.mark.slow


def weights_of(out, *words):
    assert export(words[0], out, *words[1:]) == 0
    return load_file(out / "model.safetensors")


@pytest.mark.parametrize("lora", [False, True])
def test_it_is_the_mean_of_the_merged_weights(tmp_path, capsys, lora):
    model = ["model=hf", f"model.path={save_model(tmp_path / 'base')}", "lora.rank=2"] if lora else DECODER
    run, other = tmp_path / "run", tmp_path / "other"
    for steps in (1, 2, 3, 4):
        train(run, 1, *model, f"train.steps={steps}")
    train(other, 2, *model, "optimizer.lr=2")
    named = [*sorted(run.glob("checkpoints/step-*"))[1:3], other]
    each = [weights_of(tmp_path / str(number), path) for number, path in enumerate(named)]

    mean = weights_of(tmp_path / "mean", named[1], "--average=2", "--average-with", other)

    torch.testing.assert_close(mean, {name: torch.stack([one[name] for one in each]).mean(0) for name in each[0]})
    assert any(not torch.allclose(mean[name], each[1][name]) for name in mean)
    assert not lora or mean["model.norm.weight"].equal(each[0]["model.norm.weight"])
    assert "the mean of steps 2, 2, 3" in capsys.readouterr().out
    assert export(run, tmp_path / "out", "--average=2", "--adapter") == 2


def test_what_has_no_mean_is_refused(tmp_path, capsys):
    train(run := tmp_path / "run", 1, *DECODER)
    train(tmp_path / "seed", 1, *DECODER, "train.seed=1")
    train(tmp_path / "deep", 1, *DECODER, "model.layers=2")
    refusals = {
        "has 1 checkpoint(s)": "--average=2",
        "named twice": f"--average-with={run}",
        "train.seed=1": f"--average-with={tmp_path}/seed",
        "model.layers=2": f"--average-with={tmp_path}/deep",
    }

    for said, option in refusals.items():
        assert export(run, tmp_path / "out", option) == 2
        assert said in capsys.readouterr().err
    assert not (tmp_path / "out").exists()

"""Layers that carry a state, on packed rows."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from tests.resolver.asking import check
from tests.support import hf_runs
from tests.support.hf_models import save_model, tiny_config
from trainyard.plan import Plan
from trainyard.runs.folder import RunFolder
from trainyard_plugins.base.boxes import TensorsInMemory
from trainyard_plugins.models.attention import Documents
from trainyard_plugins.models.hf.architecture import from_config
from trainyard_plugins.models.hf.state import Separation, StateReset, classes_with_bounds

CPU = torch.device("cpu")
POSITIONS = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in ([5, 1, 4, 6], [16])])


class RunningSum(nn.Module):
    """Stands in for a mixer with its GPU kernels, of which `heeds` names those that take the bounds."""

    def __init__(self, heeds):
        super().__init__()
        self.conv1d, self.heeds, self.calls = nn.Conv1d(1, 1, 1), heeds, 0

    def forward(self, hidden_states, attention_mask=None, **kwargs):
        self.calls += 1
        x, before = hidden_states, hidden_states.roll(1, dims=1) * (torch.arange(hidden_states.shape[1]) > 0)[:, None]
        if "seq_idx" in kwargs and "seq_idx" in self.heeds:
            before = before * (kwargs["seq_idx"].roll(1) == kwargs["seq_idx"])[..., None]
        cuts = kwargs["cu_seq_lens_q"][1:-1].tolist() if "cu_seq_lens_q" in self.heeds & kwargs.keys() else []
        return torch.cat([part.cumsum(1) for part in (x + 0.001 * before).tensor_split(cuts, dim=1)], dim=1)


def model_with(mixer):
    model = from_config(tiny_config("mamba"))
    model.backbone.layers[0].mixer = mixer
    return model


@pytest.mark.parametrize(
    ("heeds", "is_taken"), [({"seq_idx", "cu_seq_lens_q"}, True), ({"cu_seq_lens_q"}, False), ({"seq_idx"}, False)]
)
def test_the_bounds_go_only_to_kernels_that_all_heed_them(heeds, is_taken):
    model = model_with(RunningSum(heeds))

    found = classes_with_bounds(model, TensorsInMemory(model.state_dict()), CPU, torch.float32)

    assert found == {"RunningSum": is_taken}


def test_transformers_own_code_for_the_cpu_does_not_heed_them():
    model = from_config(tiny_config("qwen3_5_text"))

    assert classes_with_bounds(model, TensorsInMemory(model.state_dict()), CPU, torch.float32) == {
        "Qwen3_5GatedDeltaNet": False
    }


@pytest.mark.parametrize(("with_bounds", "calls"), [(["RunningSum"], 1), ([], 4)])
def test_both_ways_give_each_document_its_own_result(with_bounds, calls):
    model, tokens = model_with(mixer := RunningSum({"seq_idx", "cu_seq_lens_q"})), torch.arange(32).view(2, 16)
    documents = Documents.of({"position_ids": POSITIONS})
    alone = [model(part[None], use_cache=False).logits[0] for part in tokens.flatten().split(documents.lengths())]
    StateReset(model, with_bounds).separation, mixer.calls = Separation(documents, tokens.shape), 0

    torch.testing.assert_close(model(tokens, use_cache=False).logits.flatten(0, 1), torch.cat(alone))
    assert mixer.calls == calls


def test_a_run_that_began_on_a_slower_route_stays_on_it(tmp_path):
    words = ["model=hf", f"model.path={save_model(tmp_path / 'model', 'qwen3_5_text')}"]
    hf_runs.train(run := tmp_path / "run", 1, *words)
    plan = Plan.load(RunFolder(run).plan)
    replace(plan, route="padded").save(RunFolder(run).plan)

    again = [*hf_runs.short_documents(tmp_path), *hf_runs.SETTINGS, *words, f"run.dir={run}", "train.steps=3"]

    assert (plan.route, check(" ".join(again)).plan.route) == ("packed", "padded")


def test_cp_is_refused(tmp_path):
    report = check(f"model=hf model.path={save_model(tmp_path, 'qwen3_5_text')} parallel.cp=2")

    assert [(error.rule, error.fix) for error in report.errors] == [("cp-model", ["parallel.cp=1"])]

"""The route is chosen by what the model computes, and not by the state of the device."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.hf_models import save_model
from tests.support.plans import plan_for
from tests.support.ranks import on_ranks
from trainyard.plan.survey import ROUTES
from trainyard_plugins.base.devices import allow_tf32
from trainyard_plugins.models.hf.survey.probe import Probe
from trainyard_plugins.training.trainer import Trainer


def tf32_while_the_model_is_tried(plan):
    seen = set()
    allow_tf32(True)  # as in NVIDIA's images
    with torch.nn.modules.module.register_module_forward_hook(
        lambda *_: seen.add(torch.backends.cuda.matmul.allow_tf32)
    ):
        Trainer(plan).close()
    return seen


def test_routes_are_tried_without_tf32(tmp_path):
    model = ["model=hf", f"model.path={save_model(tmp_path, 'llama')}", "data.tokenizer=bytes", "cluster.device=cpu"]

    assert on_ranks(1, tf32_while_the_model_is_tried, plan_for(*model, "data.seq_len=16")) == [{False}]


def test_a_full_device_is_not_taken_for_an_inexact_route(tmp_path):
    folder = save_model(tmp_path, "llama")

    def build(**options):
        if options.get("attn_implementation") != "eager":
            raise torch.OutOfMemoryError
        return AutoModelForCausalLM.from_pretrained(folder, **options)

    with pytest.raises(torch.OutOfMemoryError):
        Probe(build, 16, torch.device("cpu")).fastest_route(ROUTES)

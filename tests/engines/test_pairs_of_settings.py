"""Every pair of settings that the resolver can choose, on a pretended GPU and under the compiler."""

import itertools
import random
from functools import partial
from unittest import mock

import pytest
import torch

from tests.support.compiling import only_blocks_compiled
from tests.support.device import PACKED
from tests.support.hf_models import save_model
from tests.support.matrix import pairs
from tests.support.plans import plan_for
from tests.support.pretend_gpu import pretend_gpu
from tests.support.ranks import on_ranks
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.verification.comparison import compare
from trainyard_plugins.verification.verdict import plan_faults

pytestmark = pytest.mark.slow

LAYERS, PASSES = 4, 2
FACTORS = {
    "model": ("llama qwen3", "llama mixtral", "hf qwen3", "hf qwen3_moe", "hf qwen3_5_text"),
    "tuning": ("", "lora.rank=2", "model.quantize=nf4"),
    "split": (
        "",
        "parallel.tp=2",
        "parallel.tp=2 parallel.sequence=true",
        "parallel.cp=2",
        "parallel.pp=2",
        "parallel.ep=2",
    ),
    "sharding.stage": (0, 1, 2, 3),
    "sharding.overlap": (False, True),
    "offload": ("", "sharding.offload_optimizer=true", "sharding.offload_optimizer=true sharding.offload_param=true"),
    "precision": ("fp32", "bf16", "fp16"),
    "train.recompute": (False, "selective", True),
}


def is_possible(case):
    model, tuning, split, stage, offload = (
        case[name] for name in ("model", "tuning", "split", "sharding.stage", "offload")
    )
    return not any(
        (
            tuning and model.startswith("llama"),
            "nf4" in tuning and "tp" in split,
            "ep" in split.partition("=")[0][-2:] and not model.endswith(("mixtral", "moe")),
            "cp" in split and "3_5" in model,
            "pp" in split and (stage > 1 or case["sharding.overlap"]),
            stage < {0: 0, 1: 1, 2: 3}[offload.count("=")],
        )
    )


def covering():
    products = (dict(zip(FACTORS, values, strict=True)) for values in itertools.product(*FACTORS.values()))
    drawn = random.Random(0).sample(possible := list(filter(is_possible, products)), 1500)
    missing, candidates = set().union(*map(pairs, possible)), [(case, pairs(case)) for case in drawn]
    while missing:
        case, covered = max(candidates, key=lambda candidate: len(candidate[1] & missing))
        assert covered & missing
        missing -= covered
        yield pytest.param(case, id=" ".join(words_of(case)) + " " + case["model"])


def words_of(case):
    free = " ".join(case[name] for name in ("tuning", "split", "offload")).split()
    return [*free, *(f"{name}={value}" for name, value in case.items() if "." in name or name == "precision")]


def plan_of(case, folder, *more):
    kind, family = case["model"].split()
    changes = {"num_hidden_layers": LAYERS, "initializer_range": 0.05}
    changes |= {"output_router_logits": False} if family == "qwen3_moe" else {}
    changes |= {"layer_types": ["linear_attention", "full_attention"] * 2} if "3_5" in family else {}
    words = [f"model={kind}", f"model.path={save_model(folder, family, **changes)}", *PACKED, *words_of(case), *more]
    words += ["cluster.device=cpu", "cluster.procs_per_node=2", "batch.micro_size=1", f"batch.accumulation={PASSES}"]
    words += ["precision.loss_scale.initial=64"] * (case["precision"] == "fp16")
    return plan_for(*words, "optimizer=sgd", "optimizer.lr=0.1", "schedule=constant", "schedule.warmup_steps=0")


CASES = list(covering())


def on_the_pretended_gpu(plan):
    with pretend_gpu() as gpu:
        trainer, addresses = Trainer(plan), set()
        for block in trainer.blueprint.blocks:
            note = partial(note_addresses, addresses)
            block.register_forward_pre_hook(note)
        for _ in range(2):
            trainer.step()
        gpu.waits.clear()
        trainer.step()
        trainer.close()
    return dict(gpu.waits), dict(gpu.errors), addresses


def note_addresses(addresses, block, _inputs):
    addresses.update(weight.data_ptr() % 16 for weight in block.parameters())


@pytest.mark.parametrize("case", CASES)
def test_tensors_are_where_they_belong_and_the_host_runs_ahead(case, tmp_path):
    """docs/limits.md lists the waits beyond a step's two."""
    most = 2 + PASSES * ("3_5" in case["model"])
    if "parallel.ep" in case["split"]:
        most += PASSES * LAYERS * (2 if case["train.recompute"] else 1)

    for waits, errors, addresses in on_ranks(2, on_the_pretended_gpu, plan_of(case, tmp_path)):
        assert errors == {}
        assert addresses == {0}
        assert case["offload"] or sum(waits.values()) <= most, waits


def traced(plan):
    """Traces and partitions as a run does, and leaves out only the writing of kernels."""
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    without_kernels = partial(torch.compile, backend="aot_eager_decomp_partition")
    with only_blocks_compiled(), mock.patch.object(torch, "compile", without_kernels):
        return compare(plan, 2), counters["stats"]["unique_graphs"], list(counters["graph_break"])


@pytest.mark.parametrize("case", CASES)
def test_compiled_blocks_share_their_graphs_and_train_the_plain_model(case, tmp_path):
    plan = plan_of(case, tmp_path, "train.compile=true")

    steps, graphs, breaks = on_ranks(2, traced, plan)[0]

    assert len(steps) == 2 and plan_faults(steps, plan) == []
    if "3_5" in case["model"]:  # its layers with a state stay eager
        assert 1 <= graphs <= 8
    else:  # under LoRA, the first block's input needs no gradient
        assert (graphs, breaks) == (2 if case["tuning"] else 1, [])

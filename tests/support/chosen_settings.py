"""Few cases that between them hold every pair of settings that the resolver can choose."""

import itertools
import random

import pytest

from tests.support.device import PACKED
from tests.support.hf_models import save_model
from tests.support.matrix import pairs
from tests.support.plans import plan_for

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


def plan_of(case, folder, *more, layers=LAYERS):
    kind, family = case["model"].split()
    changes = {"num_hidden_layers": layers, "initializer_range": 0.05}
    changes |= {"output_router_logits": False} if family == "qwen3_moe" else {}
    changes |= {"layer_types": ["linear_attention", "full_attention"] * (layers // 2)} if "3_5" in family else {}
    words = [f"model={kind}", f"model.path={save_model(folder, family, **changes)}", *PACKED, *words_of(case), *more]
    words += ["cluster.device=cpu", "cluster.procs_per_node=2", "batch.micro_size=1", f"batch.accumulation={PASSES}"]
    words += ["precision.loss_scale.initial=64"] * (case["precision"] == "fp16")
    return plan_for(*words, "optimizer=sgd", "optimizer.lr=0.1", "schedule=constant", "schedule.warmup_steps=0")


CASES = list(covering())

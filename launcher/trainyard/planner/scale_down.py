"""Overrides that let a config run on this machine beside a plain fp32 process, with its layout and precision."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainyard.config.overrides import format_changes
from trainyard.config.schema import KEYS
from trainyard.host.asking import ask
from trainyard.plan import Degrees
from trainyard.plan.fp8 import ALIGNMENT
from trainyard.resolver.draft import Draft, divisors

MOST_PARAMETERS = 150_000_000  # the reference and its snapshots take about 40 bytes for each
MOST_WORK = 3e10  # parameters times the tokens of a step
MOST_CPU_RANKS = 8
HEAD_WIDTH = 8
SEQUENCE = 64
PAIR_SEQUENCE = 512  # it must hold a prompt twice
COMPLETIONS, COMPLETION_TOKENS = 4, 12
ANY_REWARD = "trainyard_plugins.verification.stand_ins:arbitrary_reward"
RANDOM_TEACHER = "trainyard_plugins.verification.stand_ins:write_random_teacher"


def scale_down(draft: Draft, scratch: Path) -> tuple[list[str], list[str]]:
    """Returns overrides that make the run small, and a sentence for each thing that they shrink."""
    # What was chosen for the real job is what must be verified.
    changes: dict[str, Any] = {
        name: draft.config[name] for name in draft.validated.chosen if draft.config.has_effect(name)
    }
    changes |= {f"~{name}": None for name in KEYS if name.startswith("cluster.")}
    changes |= {"cluster": "local", "cluster.kind": "local", "run.dir": None, "train.epochs": None}
    changes |= {"checkpoint.store": None, "train.tokens": None, "train.branch_from": None}
    changes |= {"train.steps": max(draft.steps, 50), "schedule.warmup_steps": 0}
    remarks: list[str] = []
    if draft.config.has_effect("model.dropout"):
        changes["model.dropout"] = 0.0
    if draft.config.data.has_prompts:
        _shorten_rollouts(draft, changes, remarks)
    degrees = _fit_ranks(draft, changes, remarks)
    dp = degrees.dp
    shape, batch = draft.known_shape, draft.batch
    micro, accumulation = batch.micro_size, batch.accumulation
    shortest = PAIR_SEQUENCE if draft.config.task.requires.pairs or draft.config.data.has_prompts else SEQUENCE
    _shrink_teacher(draft, scratch, changes, remarks)
    if shape and shape.parameters * shortest > MOST_PARAMETERS * SEQUENCE:  # longer rows leave time for less model
        _shrink_model(draft, degrees.pp, scratch, changes, remarks)
    if draft.config.data.has_prompts or draft.facts.data.has_images:  # whose sequences cannot be cut
        micro, accumulation = 1, min(micro * accumulation, 2)
    elif shape and shape.parameters * batch.global_size * draft.config.data.seq_len > MOST_WORK:
        micro, accumulation = 1, min(accumulation, max(2, degrees.pp))
        sharing = degrees.cp * degrees.tp
        changes["data.seq_len"] = seq_len = min(draft.config.data.seq_len, math.lcm(shortest, sharing))
        if draft.config.has_effect("data.overlong"):
            changes["data.overlong"] = "cut"
        remarks.append(f"The batch is shrunk to {accumulation * dp} sequence(s) of {seq_len} tokens.")
    sizes = {"global_size": micro * accumulation * dp, "micro_size": micro, "accumulation": accumulation}
    return format_changes(changes | {f"batch.{name}": size for name, size in sizes.items()}), remarks


def _shorten_rollouts(draft: Draft, changes: dict[str, Any], remarks: list[str]) -> None:
    rollout = draft.config.rollout
    samples, tokens = min(rollout.samples, COMPLETIONS), min(rollout.max_tokens, COMPLETION_TOKENS)
    changes |= {"rollout.server": None, "rollout.samples": samples, "rollout.max_tokens": tokens}
    remarks.append(f"The ranks sample {samples} completion(s) of up to {tokens} tokens, for at most 2 prompts each.")
    if draft.config.task.is_grpo:
        changes |= {"task.rewards": [ANY_REWARD], "task.reward_weights": [], "task.reward_model": None}
        remarks.append("An arbitrary reward stands in for yours, as equal rewards would leave no gradient to compare.")


def _shrink_teacher(draft: Draft, scratch: Path, changes: dict[str, Any], remarks: list[str]) -> None:
    found = draft.facts.other_models.get("task.teacher")
    if not (found and found.shape and found.shape.parameters > MOST_PARAMETERS and found.survey):
        return
    if miniature := found.survey.miniature:
        folder = changes["task.teacher"] = str(scratch / "teacher")
        ask(RANDOM_TEACHER, miniature, draft.config.task.teacher, folder, environment={})
        remarks.append("The teacher is shrunk to a miniature of its family, with random weights.")


def _fit_ranks(draft: Draft, changes: dict[str, Any], remarks: list[str]) -> Degrees:
    """Keeps two of each kind of rank that it thins out, so that every exchange still takes place."""
    asked, gpus = draft.parallel, len(draft.facts.machine.gpus) if draft.device == "cuda" else 0
    degrees = asked
    for thinned in (_fewer_copies, _fewer_stages, _fewer_expert_ranks):
        if _ranks(degrees) > (gpus or MOST_CPU_RANKS):
            degrees = thinned(degrees)
    if degrees.sharding != asked.sharding and asked.replicas > 1:
        changes["sharding.group_size"] = degrees.sharding
    for name in ("dp", "cp", "pp", "ep"):
        if (size := getattr(degrees, name)) != getattr(asked, name):
            remarks.append(f"{name} is shrunk from {getattr(asked, name)} to {size}, to fit this machine.")
            changes[f"parallel.{name}"] = size
    ranks = _ranks(degrees)
    device = "cuda" if ranks <= gpus else "cpu"
    if device != draft.device:
        remarks.append(f"The {ranks} ranks run on the CPU: this machine has {gpus} GPU(s).")
    changes |= {"parallel.dp": degrees.dp, "cluster.nodes": 1, "cluster.procs_per_node": ranks}
    changes["cluster.device"] = device
    return degrees


def _ranks(degrees: Degrees) -> int:
    return degrees.reducing * degrees.tp * degrees.pp


def _fewer_copies(degrees: Degrees) -> Degrees:
    cp = min(divisors(degrees.cp)[1:], default=1)
    group = min(degrees.sharding, 2) if degrees.replicas > 1 else 1
    least = math.lcm(cp, degrees.ep, group * min(degrees.replicas, 2))
    dp = min(degrees.dp, 2) if least == 1 else least // cp
    return replace(degrees, dp=dp, cp=cp, replicas=dp * cp // group if degrees.replicas > 1 else 1)


def _fewer_stages(degrees: Degrees) -> Degrees:
    return replace(degrees, pp=min(degrees.pp, 2))


def _fewer_expert_ranks(degrees: Degrees) -> Degrees:
    return _fewer_copies(replace(degrees, ep=min(divisors(degrees.ep)[1:], default=1)))


def _shrink_model(draft: Draft, stages: int, scratch: Path, changes: dict[str, Any], remarks: list[str]) -> None:
    shape, survey = draft.shape, draft.facts.survey
    head_width = HEAD_WIDTH if draft.config.precision.fp8 == "none" else ALIGNMENT
    layers, hidden = min(shape.layers, max(2, stages)), shape.heads * head_width
    size = f"{layers} layers of width {hidden}"
    if draft.facts.model is None:
        changes |= {"model.layers": layers, "model.hidden": hidden, "model.ffn": 2 * hidden, "model.vocab": None}
    else:
        if not shape.counted:
            config = _narrowed(draft.facts.model.config, layers, hidden, head_width)
        elif draft.facts.image_survey and draft.facts.image_survey.miniature:
            config, size = draft.facts.image_survey.miniature, "a miniature of its family"
        elif survey and survey.miniature:
            config, size = survey.miniature, "a miniature of its family"
        else:
            return
        folder = scratch / "model"
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        changes |= {"model.path": str(folder), "model.pretrained": False, "data.tokenizer": draft.tokenizer}
        if draft.config.model.revision:
            changes["model.revision"] = None
    changes["train.init_from"] = None
    if draft.config.lora.init_from:
        changes["lora.init_from"] = None
    remarks.append(f"The model is shrunk from {shape.parameters:,} parameters to {size}, with random weights.")


def _narrowed(config: dict[str, Any], layers: int, hidden: int, head_width: int) -> dict[str, Any]:
    """Keeps the number of heads, which tp must divide."""
    sizes = {"num_hidden_layers": layers, "n_layer": layers, "hidden_size": hidden, "n_embd": hidden}
    sizes |= {"intermediate_size": 2 * hidden, "moe_intermediate_size": hidden, "n_inner": 2 * hidden}
    narrowed = config | {name: size for name, size in sizes.items() if name in config} | {"head_dim": head_width}
    if config.get("layer_types"):
        narrowed["layer_types"] = config["layer_types"][:layers]
    return narrowed

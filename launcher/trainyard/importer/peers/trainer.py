"""What the three tools share, as they all drive transformers' Trainer."""

import math
import re
from dataclasses import replace
from typing import Any

from trainyard.errors import Refused
from trainyard.importer.deepspeed import import_deepspeed
from trainyard.importer.peers.job import Job, Names
from trainyard.importer.result import Outcome

_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit")
_SMALL_ADAMW = ("adamw_bnb_8bit", "adamw_8bit", "adamw_torch_8bit", "paged_adamw_8bit", "adamw_torch_4bit")
_OPTIMIZERS: dict[str, dict[str, Any]] = {
    **{name: {"optimizer": "adamw"} for name in _ADAMW},
    **{name: {"optimizer": "adamw", "optimizer.state_dtype": "int8"} for name in _SMALL_ADAMW},
    **{name: {"optimizer": "lion"} for name in ("lion_32bit", "paged_lion_32bit")},
    **{name: {"optimizer": "lion", "optimizer.state_dtype": "int8"} for name in ("lion_8bit", "paged_lion_8bit")},
    "muon": {"optimizer": "muon"},
}
_SCHEDULES: dict[str, dict[str, Any]] = {
    **{name: {"schedule": name, "schedule.final_fraction": 0} for name in ("cosine", "linear")},
    **{name: {"schedule": "constant"} for name in ("constant", "constant_with_warmup")},
    "cosine_with_min_lr": {"schedule": "cosine"},
}
_TRACKERS = ("wandb", "mlflow", "tensorboard")

UNNEEDED = {
    "every step is logged": r"logging_\w+ log_level\w* log_on_each_node disable_tqdm debug include_\w+ plot_loss",
    "the fastest attention is chosen for you": r"attn_implementation flash_att\w+ \w+_attention flex_attn_\w+",
    "these parts are always fused": r"use_liger_kernel enable_liger_kernel liger_\w+ use_unsloth\w*",
    "data is prepared on all cores, and cached by itself": r"dataloader_(?!drop)\w+ dataset_num_proc "
    "remove_unused_columns",
    "the engine sees to this": r"ddp ddp_\w+ accelerator_config local_rank low_cpu_mem_usage device_map use_cache "
    r"(gradient|activation)_checkpointing_kwargs torch_empty_cache_steps torch_compile_\w+",
    "an evaluation takes the micro-batch and the packing of training": r"\w*eval_batch_size eval_\w*packing "
    "eval_accumulation_steps do_eval prediction_loss_only",
    "the command says this": "do_train",
    "the same command resumes": r"resume_from_checkpoint auto_resume_\w+ overwrite_output_dir",
    "a checkpoint is whole, and `trainyard export` writes the model": r"save_(only_model|safetensors|on_each_node)",
    "the best checkpoint is kept, and `trainyard export --best` takes it": "load_best_model_at_end greater_is_better "
    "metric_for_best_model",
    "`trainyard export --push` uploads a model, with your login": r"push_to_hub hub_\w+ hf_use_auth_token hf_hub_token",
    "transformers' own code runs the model, and the check refuses a family that it lacks": "trust_remote_code",
    "padding never counts": r"pad_token pad_to_\w+ padding_free special_tokens.pad_token",
}
CHANGED = {
    "activations are recomputed or kept, and never offloaded": "activation_offloading",
    "the last batch of an epoch is filled from the next": "dataloader_drop_last",
    "batches are drawn at random, whatever the records' lengths": "group_by_length",
    "there is no such tracker. `trainyard report` shows the curves": r"(use_)?(swanlab|comet|otel|trackio)\w*",
    "name the machines in the cluster group": r"use_ray ray_\w+",
}
LACKING = {
    "noise on the embeddings": "neftune_noise_alpha",
    "label smoothing": "label_smoothing_factor",
    "DoRA": r"(peft_)?use_dora",
}


def optimizer(job: Job, name: str, rate: float | None, kind: str = "adamw_torch") -> None:
    chosen = job.choose(name, _OPTIMIZERS, kind, "optimizer")
    if chosen == "adamw_torch_4bit":
        job.put(name, {}, differs="the moments have 8 bits, and not 4")
    job.carry("learning_rate", "optimizer.lr", rate)
    job.carry("weight_decay", "optimizer.weight_decay", 0)
    betas = [job.get("adam_beta1", float, 0.9), job.get("adam_beta2", float, 0.999)]
    job.put(("adam_beta1", "adam_beta2"), {"optimizer.betas": betas})
    job.dismiss("adam_beta2", Outcome.MAPPED, "optimizer.betas")
    if job.groups.get("optimizer") != "lion":
        job.carry("adam_epsilon", "optimizer.eps")
    limit = job.get("max_grad_norm", float, 1.0)
    job.put("max_grad_norm", {"clipping.max_norm": limit} if limit > 0 else {"clipping": "none"})


def schedule(job: Job, name: str, default: str, warmup_share: float = 0.0) -> None:
    kind = job.choose(name, _SCHEDULES, default, "schedule")
    if kind == "cosine_with_min_lr":
        floor, peak = job.get("lr_scheduler_kwargs.min_lr", float), job.values.get("optimizer.lr")
        names = ("lr_scheduler_kwargs.min_lr_rate", "lr_scheduler_kwargs.min_lr")
        job.put(names, {"schedule.final_fraction": job.get(names[0], float, floor / peak if floor and peak else 0)})
    names = ("warmup_steps", "warmup_ratio") if job.get("warmup_steps", float) else ("warmup_ratio", "warmup_steps")
    length = job.get(names, float, warmup_share)
    if kind == "constant" or not length:
        job.put(names, {"schedule.warmup_steps": 0})
    else:
        key = "schedule.warmup_fraction" if length < 1 else "schedule.warmup_steps"
        job.put(names, {key: length if length < 1 else int(length), "schedule.warmup_from_zero": True})


def training_arguments(job: Job, holds_out: bool) -> None:
    """For a tool that keeps the Trainer's own names and defaults. Call it last, as it ends in `sharding`."""
    batch(job, "per_device_train_batch_size", 8)
    length(job, "num_train_epochs", 3)
    job.put("the samples' order", {"train.order": "transformers"})
    intervals(job, holds_out)
    tracker(job)
    sharding(job)


def batch(job: Job, name: str, size: int) -> None:
    job.carry(name, "batch.micro_size", size)
    job.carry("gradient_accumulation_steps", "batch.accumulation", 1)
    degrees = {f"parallel.{axis}": job.values.get(f"parallel.{axis}", 1) for axis in ("tp", "pp", "cp")}
    job.put("the batch", degrees, why="so that it is micro_size x accumulation x your GPUs, as it was")


def length(job: Job, epochs: str, default: float) -> None:
    if job.get("max_steps", int, 0) > 0:
        job.carry("max_steps", "train.steps")
        job.dismiss(epochs, Outcome.UNNEEDED, "max_steps gives the length")
    else:
        job.carry(epochs, "train.epochs", default)
    job.carry("seed", "train.seed", 42)


def intervals(job: Job, holds_out: bool) -> None:
    job.carry("output_dir", "run.dir")
    job.carry("save_total_limit", "checkpoint.keep")
    _interval(job, "save_strategy", "save_steps", "checkpoint.every", "checkpoint.per_epoch")
    if holds_out:
        _interval(
            job, ("eval_strategy", "evaluation_strategy"), "eval_steps", "train.eval_every", "train.evals_per_epoch"
        )
        job.carry("early_stopping_patience", "train.patience")
    else:
        of_evaluation = "eval(uation)?_strategy eval_steps evals_per_epoch early_stopping_patience"
        job.dismiss(of_evaluation, Outcome.UNNEEDED, "nothing is held out")


def _interval(job: Job, strategy: Names, steps: str, every: str, per_epoch: str) -> None:
    how, interval = job.get(strategy, str | bool, "steps"), job.get(steps, float)
    if how in ("no", False, "epoch"):
        job.put(strategy, {per_epoch: 1} if how == "epoch" else {every: 0})
    elif interval and interval < 1 and "train.epochs" in job.values:  # a share of the run
        job.put(steps, {per_epoch: max(1, round(1 / (interval * job.values["train.epochs"])))})
    elif interval:
        job.put(steps, {every: math.ceil(interval * job.values.get("train.steps", 1) if interval < 1 else interval)})


def tracker(job: Job) -> None:
    asked = [name for name in job.words("report_to") if name != "none"]
    known = [name for name in asked if name in _TRACKERS][:1]
    others = ", ".join(name for name in asked if name not in known)
    job.put("report_to", {"tracker": known[0]} if known else {}, differs=others and f"nothing goes to {others}")
    if job.groups.get("tracker") in ("wandb", "mlflow"):
        job.carry(("run_name", "wandb_name"), "tracker.name")
    job.dismiss("run_name", Outcome.UNNEEDED, "the run's folder names it")


def precision(job: Job, name: str, dtype: str | None, level: str) -> None:
    """With no `dtype`, it is chosen for the device."""
    job.put(name, {"precision": dtype, "precision.level": level if dtype in ("bf16", "fp16") else None})
    job.dismiss("bf16 fp16 bfloat16 float16", Outcome.UNNEEDED, "one key names the precision")
    if dtype == "fp32" or level == "O1":
        job.carry("tf32", "precision.tf32")
    job.dismiss("tf32", Outcome.UNNEEDED, "no product is in fp32")


def quantization(job: Job) -> None:
    for name, kind in (("load_in_8bit", "int8"), ("load_in_4bit", "nf4")):
        if job.get(name, bool):
            differs = "the weights are rounded as there, and the activations are not" if kind == "int8" else ""
            job.put(name, {"model.quantize": kind}, differs)


def lora_scale(job: Job, name: str, alpha: float, rank_stabilised: str) -> None:
    job.carry(name, "lora.alpha", alpha)
    if job.get(rank_stabilised, bool) and {"lora.alpha", "lora.rank"} <= job.values.keys():
        job.put(rank_stabilised, {"lora.alpha": job.values["lora.alpha"] * math.sqrt(job.values["lora.rank"])})
    ratio = job.get("loraplus_lr_ratio", float)
    if ratio and "optimizer.lr" in job.values:
        job.put(
            "loraplus_lr_ratio", {"optimizer.groups": [{"pattern": "lora_B", "lr": ratio * job.values["optimizer.lr"]}]}
        )


def model_path(job: Job, name: str, ours: str = "model.path") -> None:
    named = job.get(name, str)
    found = named and job.find(named)
    job.put(name, {"model": "hf" if ours == "model.path" else None, ours: str(found) if found else named})


def sharding(job: Job, name: str = "deepspeed") -> None:
    """Call it last: what their DeepSpeed file states outright wins."""
    if job.entries(name):
        job.dismiss(name, Outcome.REFUSED, "it needs its DeepSpeed config as a JSON file")
    elif job.has(name):
        _deepspeed(job, name)
    elif job.has("fsdp") or job.entries("fsdp_config"):
        _fsdp(job)


def _deepspeed(job: Job, name: str) -> None:
    named = job.get(name, str, "")
    switches = {f"{dtype}.enabled": job.groups.get("precision") == dtype for dtype in ("fp16", "bf16")}
    try:
        file = import_deepspeed(
            job.find(named) or job.path.parent / named, switches if "precision" in job.groups else {}
        )
    except Refused as error:
        job.refuse(name, str(error).rstrip("."))
        return
    of_the_layout = ("sharding.", "deepspeed.", "precision.loss_scale.")
    taken = {
        ours: value for ours, value in file.values.items() if ours in file.stated or ours.startswith(of_the_layout)
    }
    groups = {group: option for group, option in file.groups.items() if group in file.stated}
    if groups.get("schedule", job.groups.get("schedule")) == "constant":
        job.values.pop("schedule.final_fraction", None)
    if "schedule.warmup_steps" in taken:
        job.values.pop("schedule.warmup_fraction", None)
    job.values |= taken
    job.groups |= groups
    job.values.pop("precision.level", None)  # DeepSpeed keeps weights in half precision, and masters in fp32
    job.values.pop("precision.tf32", None)
    job.remarks = [replace(one, message=re.sub(" precision.level=O.", "", one.message)) for one in job.remarks]
    job.remark(name, Outcome.MAPPED, "its keys follow")
    for remark in file.remarks:
        is_ours = remark.outcome is not Outcome.ASSUMED or remark.message.startswith(of_the_layout)
        if remark.outcome is Outcome.AUTO:
            job.remark(f"{name}: {remark.key}", Outcome.UNNEEDED, "auto stands for the job's own value")
        elif is_ours:
            job.remark(f"{name}: {remark.key}", remark.outcome, remark.message)


def _fsdp(job: Job) -> None:
    def both(leaf: str) -> tuple[str, str]:
        return f"fsdp_config.{leaf}", f"fsdp_config.fsdp_{leaf}"

    words = f"{job.source.get('fsdp')} {job.get(both('sharding_strategy'), str | int)}".lower()
    keeps_weights = "shard_grad_op" in words or job.get(both("reshard_after_forward"), bool | str) is False
    job.put(
        ("fsdp", *both("sharding_strategy")),
        {"sharding.stage": 0 if "no_shard" in words else 2 if keeps_weights else 3},
    )
    if job.get(both("offload_params"), bool) or "offload" in words:
        offloads = {"sharding.offload_optimizer": True, "sharding.offload_param": job.values["sharding.stage"] == 3}
        job.put(both("offload_params"), offloads)
    if job.get(both("activation_checkpointing"), bool):
        job.put(both("activation_checkpointing"), {"train.recompute": True})
    job.dismiss(r"fsdp\w*", Outcome.UNNEEDED, "ZeRO shards each block, and checkpoints hold no layout")

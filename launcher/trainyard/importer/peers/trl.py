"""The YAML of `trl sft`, `trl dpo` and `trl reward`."""

from trainyard.importer.peers import sources, trainer
from trainyard.importer.peers.job import Job
from trainyard.importer.result import Outcome
from trainyard.plan.data_files import likely_kind
from trainyard.storage import cache_root

_RATES = {"sft": 2e-5, "dpo": 1e-6, "reward": 1e-4}
_OF_DPO = ("beta", "label_smoothing", "precompute_ref_log_probs", "max_prompt_length")
_LOSSES = ("sigmoid", "hinge", "ipo", "robust", "apo_zero")
_UNNEEDED = {
    "the reference's log-probabilities are computed once": r"precompute_ref_\w+",
    "the task says this": "lora_task_type",
    "that is how records are read": "dataset_streaming streaming",
    "weights in 4 bits are packed here": "bnb_4bit_quant_storage",
}
_CHANGED = {
    "set these in your shell, or in cluster.env": "env",
    "the samples come in another order": "shuffle_dataset data_seed",
}
_LACKING = {
    "rollouts, whose jobs are not imported. Write it with task=grpo": "reward_funcs reward_model_name_or_path "
    r"num_generations use_vllm vllm_\w+ max_completion_length",
    "another end token. Set it in a copy of the tokenizer": "eos_token",
    "another preference loss": r"loss_weights ld_alpha f_\w+ use_weighting sync_ref_model ref_model_\w+",
}


def translate(job: Job) -> None:
    task = _task(job)
    _data(job, task)
    trainer.optimizer(job, "optim", _RATES[task])
    trainer.schedule(job, "lr_scheduler_type", "linear")
    _model(job, task)
    trainer.training_arguments(job, sources.holds_out(job))
    if job.get("average_tokens_across_devices", bool) is False:
        job.refuse("average_tokens_across_devices", "it needs a mean of each device's own mean loss")
    job.finish(trainer.UNNEEDED | _UNNEEDED, trainer.CHANGED | _CHANGED, trainer.LACKING | _LACKING)


def _task(job: Job) -> str:
    losses = job.words("loss_type")
    is_dpo = any(map(job.has, _OF_DPO)) or not {*losses} <= {"nll", "chunked_nll", "dft"}
    task = job.task or ("dpo" if is_dpo else "reward" if job.has("center_rewards_coefficient") else "sft")
    if not job.task:
        job.remark("the command", Outcome.ASSUMED, f"`trl {task}`, going by its keys. --task names another")
    if losses[1:] or not {*losses} <= {*(_LOSSES if task == "dpo" else ("nll", "chunked_nll"))}:
        job.refuse("loss_type", f"it needs the loss {' + '.join(losses)}")
    if task == "dpo":
        job.put("loss_type", {"task": "dpo", "task.loss": losses[0] if losses and losses[0] in _LOSSES else None})
        job.carry("beta", "task.beta")
        job.carry("label_smoothing", "task.label_smoothing")
    elif task == "reward":
        job.put(
            "center_rewards_coefficient",
            {"task": "reward", "task.center_weight": job.get("center_rewards_coefficient", float)},
        )
    return task


def _data(job: Job, task: str) -> None:
    listed = [sources.listed_source(job, entry) for entry in job.entries("datasets")]
    if not listed:
        named = sources.Source(key="dataset_name", name=job.get("dataset_name", str, ""))
        named.subset, named.split = job.get("dataset_config", str), job.get("dataset_train_split", str)
        job.dismiss("dataset_config dataset_train_split", Outcome.MAPPED, "with its data set")
        listed = [named]
    sources.put_sources(job, listed, "dataset_name")
    sources.put_share(job, "test_split_size")
    if job.get("eval_strategy", str | bool, "no") not in ("no", False) and not sources.holds_out(job):
        job.carry("dataset_test_split", "data.eval_split", "test")
    job.dismiss("dataset_test_split", Outcome.UNNEEDED, "nothing is evaluated on it")
    if task == "sft":
        _records(job)
    else:
        job.put("the records", {"data": "preference", "data.packing": False})
    job.choose("truncation_mode", {"keep_start": {}}, "keep_start", "truncation by")
    if job.groups["data"] != "text":
        trainer.model_path(job, "chat_template_path", "data.chat_template")
    if job.source.get("max_length", 1) is not None:
        sources.put_length(
            job, job.named(("max_length", "max_seq_length")), 1024, "drop" if task == "reward" else "cut"
        )


def _records(job: Job) -> None:
    """TRL goes by the records, and those on the hub are not fetched here. If the kind is wrong, the check says so."""
    named = job.values.get("data.path") or job.values.get("data.dataset") or ""
    seen = likely_kind(named if isinstance(named, str) else named[0], cache_root())
    kind = "text" if job.has("dataset_text_field") or seen == "text" else "chat"
    packs, strategy = job.get("packing", bool, False), job.get("packing_strategy", str, "bfd")
    job.put("packing", {"data.packing": packs})
    job.choose(
        "packing_strategy", {"bfd": {}} | ({"wrapped": {}} if kind == "text" else {}), "bfd", "packing of chats by"
    )
    if kind == "text":
        changes = {"data": "text", "data.column": job.get("dataset_text_field", str)}
        job.put("dataset_text_field", changes | {"data.whole_texts": not (packs and strategy == "wrapped")})
        return
    only = "assistant_only_loss" if job.get("assistant_only_loss", bool) else "completion_only_loss"
    learn = "answers" if only == "assistant_only_loss" else "all" if job.get(only, bool) is False else "as_in_trl"
    job.put(only, {"data": "chat", "data.learn": learn})
    if not seen:
        job.remark("the records", Outcome.ASSUMED, "conversations. For plain text, add dataset_text_field: text")


def _model(job: Job, task: str) -> None:
    trainer.model_path(job, "model_name_or_path")
    job.carry("model_revision", "model.revision")
    has_dropout = task == "sft" or job.get("disable_dropout", bool) is False
    job.put("disable_dropout", {"model.dropout": None if has_dropout else 0})
    if job.get("use_peft", bool):
        job.put("use_peft", {})
        job.carry("lora_r", "lora.rank", 16)
        trainer.lora_scale(job, "lora_alpha", 32, "use_rslora")
        job.put("lora_dropout", {"lora.dropout": job.get("lora_dropout", float, 0.05) if has_dropout else 0})
        targets = job.words("lora_target_modules") or ["q_proj", "v_proj"]  # PEFT's, for Llama and its kin
        job.put("lora_target_modules", {"lora.targets": None if targets == ["all-linear"] else targets})
        job.put("lora_modules_to_save", {"lora.modules": job.words("lora_modules_to_save") or None})
        job.put("lora_target_parameters", {"lora.experts": job.has("lora_target_parameters") or None})
    job.dismiss(r"lora_\w+ use_rslora", Outcome.UNNEEDED, "there is no adapter")
    trainer.quantization(job)
    job.choose("bnb_4bit_quant_type", {"nf4": {}}, "nf4", "4-bit format")
    if job.values.get("model.quantize") == "nf4":
        is_nested = job.get("use_bnb_nested_quant", bool)
        job.put("use_bnb_nested_quant", {}, differs="" if is_nested else "the weights' scales are quantised too")
    weights = job.get(("dtype", "torch_dtype"), str, "float32")
    half = job.get("fp16", bool)
    dtype = "fp16" if half else "bf16" if job.get("bf16", bool, True) or weights == "bfloat16" else "fp32"
    trainer.precision(job, "fp16" if half else "bf16", dtype, "O1" if weights == "float32" else "O2")
    job.dismiss("dtype torch_dtype", Outcome.MAPPED, "precision.level")
    job.put("gradient_checkpointing", {"train.recompute": job.get("gradient_checkpointing", bool) or None})
    job.put("torch_compile", {"train.compile": job.get("torch_compile", bool) or None})
    job.put("use_cpu", {"cluster.device": "cpu" if job.get("use_cpu", bool) else None})

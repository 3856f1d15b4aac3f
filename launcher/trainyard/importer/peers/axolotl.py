"""Axolotl's YAML."""

import re
from typing import Any

from trainyard.importer.peers import sources, trainer
from trainyard.importer.peers.job import Job
from trainyard.importer.result import Outcome

_TASKS: dict[str | None, dict[str, Any]] = {
    None: {},
    "dpo": {"task": "dpo"},
    **{name: {"task": "dpo", "task.loss": name} for name in ("ipo", "orpo", "simpo")},
}
_FORMS: dict[str | None, dict[str, Any]] = {
    None: {"data": "tokens"},
    "alpaca": {"data": "chat", "data.chat_template": "alpaca"},
    "chat_template": {"data": "chat"},
    "completion": {"data": "text"},
    "pretrain": {"data": "text"},
}
_PAIRS = ("chat_template.default", "chat_template.argilla", "chat_template.argilla_chat", "bradley_terry.chat_template")
_FIELDS = {
    "text": {"field": "text", "text_column": "text"},
    "chat": {"field_messages": "messages", "field_tools": "tools", "field_system": "system"},
    "preference": {"field_messages": "prompt", "field_chosen": "chosen", "field_rejected": "rejected"},
}
# What these say is how records are read here anyway.
_USUAL = {
    "message_property_mappings.role message_field_role": ("role", "from"),
    "message_property_mappings.content message_field_content": ("content", "value"),
    "field_thinking template_thinking_key": ("thinking", "reasoning_content"),
    "roles.system": (["system"],),
    "roles.user": (["user"], ["human"], ["human", "user"]),
    "roles.assistant": (["assistant"], ["gpt"], ["gpt", "assistant"]),
    "roles_to_train": (["assistant"],),
    "train_on_eos train_on_eot": ("turn",),
    "ds_type": ("json", "csv", "parquet", "arrow", "text"),
}
_USUAL_ENDS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>")
_FAST_PLUGINS = ("CutCrossEntropyPlugin", "LigerPlugin", "KernelsPlugin", "ExpertParallelPlugin", "SwanLabPlugin")
_OF_THE_TEXT_SIDE = re.compile(r"(model\\?\.)?(language_model|text_model)([^|()]|\([^()]*\))*")
_UNNEEDED = {
    "the model's files say this": r"model_type tokenizer_(type|use_fast|legacy) cls_model_config torch_dtype "
    r"num_labels lora_fan_in_fan_out base_model_ignore_patterns",
    "the kernels are chosen for you": r"lora_\w+_kernel use_(\w+_)?kernels use_\w+moe experts_implementation tiled_mlp "
    r"cut_cross_entropy chunked_cross_entropy\w* fused_attn_kernel \w+_hybrid_attn_impl flash_optimum unsloth_\w+",
    "tokens are cached by themselves": r"dataset_prepared_path dataset_processes streaming\w* sample_packing_\w+_size "
    "skip_prepare_dataset",
    "the layout follows from the ranks": r"dp_(shard|replicate)_size expert_parallel_(num_nvl_bytes|token_capacity) "
    r"experimental_skip_move_to_device fp8_enable_fsdp\w+",
    "the template says where a turn ends": "eot_tokens",
    "stacked experts are quantised with the rest": "quantize_moe_experts bnb_config_kwargs.bnb_4bit_use_double_quant",
    "such weights are dequantised as they are read": r"model_quantization_config\w*",
    "Axolotl does not read it": "strict eta_min adam_eps max_packed_sequence_len full_finetune",
    "samples are always shuffled, and documents kept apart": "shuffle_merged_datasets pretrain_multipack_attn",
}
_CHANGED = {
    "train.on_spike watches the loss, against its own recent values": r"loss_watchdog_\w+",
    "the embedding keeps its size": "resize_token_embeddings_to_32x",
    "the model's Hugging Face tokenizer and template are taken": "tokenizer_use_mistral_common",
    "train.sample_prompts shows answers at each evaluation": "eval_table_size eval_max_new_tokens "
    "eval_causal_lm_metrics do_causal_lm_eval",
    "set it in tracker.args": r"wandb_\w+",
}
_LACKING = {
    "images stretched or padded to one size. Take it out, and bound their area with data.max_pixels": r"image_\w+",
    "quantisation-aware training": r"qat nvfp4_\w+ dsv4_fp4_\w+ use_onebitllms",
    "rollouts, whose jobs are not imported. Write it with task=grpo": "trl vllm ebft",
    "a base in GPTQ's format": r"gptq\w*",
    "Axolotl's own form of Llama 4's experts": "llama4_linearized_experts",
    "a changed config.json. Change it in a copy of the model": r"model_config overrides_of_model_config",
    "duplicates or short records taken out. Do so in the data": "dataset_exact_deduplication min_sample_len",
    "the records in their own order": "curriculum_sampling sample_packing_sequentially",
    "another way to train": r"diffusion llmcompressor relora\w* jagged_\w+ lisa_\w+ (use_)?eaft\w* peft "
    r"process_reward_model kto_\w+",
    "frozen and trained weights beside adapters. lora_modules_to_save names such modules": "unfrozen_parameters",
    "another schedule": "lr_quadratic_warmup cosine_constant_lr_ratio",
}


def translate(job: Job) -> None:
    job.has_images = job.has("processor_type")
    _task(job)
    _data(job)
    trainer.optimizer(job, "optimizer", None)
    trainer.schedule(job, "lr_scheduler", "cosine", warmup_share=0.03)
    if not (job.has("warmup_steps") or job.has("warmup_ratio")):
        job.put("the warm-up", {}, differs="Axolotl's own is at most 100 steps long")
    if job.groups.get("schedule") == "cosine":
        job.carry("cosine_min_lr_ratio", "schedule.final_fraction")
    _model(job)
    _vision(job)
    _tokens(job)
    _layout(job)
    trainer.length(job, "num_epochs", 1)
    trainer.intervals(job, sources.holds_out(job))
    job.carry("saves_per_epoch", "checkpoint.per_epoch")
    if sources.holds_out(job):
        job.carry("evals_per_epoch", "train.evals_per_epoch")
    _tracker(job)
    trainer.sharding(job)
    job.finish(trainer.UNNEEDED | _UNNEEDED, trainer.CHANGED | _CHANGED, trainer.LACKING | _LACKING)


def _task(job: Job) -> None:
    if job.choose("rl", _TASKS, None, "training by"):
        job.carry(("rl_beta", "dpo_beta", "orpo_alpha"), "task.beta")
        job.carry("dpo_label_smoothing", "task.label_smoothing")
        job.carry("simpo_gamma", "task.gamma")
    elif job.get("reward_model", bool):
        job.put("reward_model", {"task": "reward"})
        job.carry("center_rewards_coefficient", "task.center_weight")
    if "task" in job.groups:
        job.put("dropout", {"model.dropout": 0})
    others = [name for name in job.words("plugins") if not name.endswith(_FAST_PLUGINS)]
    if others:
        job.refuse("plugins", f"it needs the plugin {others[0].rpartition('.')[2]}")
    job.dismiss("plugins", Outcome.UNNEEDED, "they change nothing that is learned")


def _source(job: Job, entry: str) -> sources.Source:
    source, form = sources.listed_source(job, entry), job.source.get(f"{entry}.type")
    if "task" in job.groups and form in _PAIRS:
        source.reading = {"data": "preference", "data.as_chat": True}
    elif (
        "task" not in job.groups
        and isinstance(form, str | None)
        and form in _FORMS
        and not job.entries(f"{entry}.type")
    ):
        source.reading = dict(_FORMS[form or ("pretrain" if entry.startswith("pretraining") else None)])
    else:
        job.dismiss(f"{entry}.type", Outcome.REFUSED, f"it needs the prompt format {form or 'of your own'}")
    job.dismiss(f"{entry}.type", Outcome.MAPPED, "with its data set")
    for leaf, role in _FIELDS.get(source.reading.get("data", ""), {}).items():
        if named := job.get(f"{entry}.{leaf}", str):
            source.reading[f"data.fields.{role}"] = named
            job.remark(f"{entry}.{leaf}", Outcome.MAPPED, f"data.fields.{role}")
    for leaves, usual in _USUAL.items():
        for name in (f"{entry}.{leaf}" for leaf in leaves.split()):
            if job.source.get(name) in usual:
                job.remark(name, Outcome.UNNEEDED, "records are read so anyway")
    if job.get(f"{entry}.drop_system_message", bool):
        if source.reading.get("data") == "chat":
            source.reading["data.keep_system"] = False
            job.remark(f"{entry}.drop_system_message", Outcome.MAPPED, "data.keep_system=false")
        else:
            job.refuse(f"{entry}.drop_system_message", "it needs system messages taken out. Do so in the data")
    return source


def _data(job: Job) -> None:
    key = "pretraining_dataset" if job.entries("pretraining_dataset") else "datasets"
    sources.put_sources(job, [_source(job, entry) for entry in job.entries(key)], key)
    sources.put_held_out(job, [_source(job, entry) for entry in job.entries("test_datasets")])
    sources.put_share(job, "val_set_size")
    kind = job.groups.get("data")
    if job.values.get("data.chat_template") or kind not in ("chat", "preference"):
        job.dismiss(r"chat_template\w*", Outcome.UNNEEDED, "these records do not go through it")
    elif job.has("chat_template_jinja"):
        _own_template(job)
    else:
        sources.put_template(job, "chat_template")
    if kind == "chat" and job.get("train_on_inputs", bool):
        job.put("train_on_inputs", {"data.learn": "all"})
    job.dismiss("train_on_inputs", Outcome.UNNEEDED, "it changes nothing for these records")
    packs = kind != "preference" and job.get("sample_packing", bool, key != "datasets")
    job.put("sample_packing", {"data.packing": packs})
    overlong = {"drop": "drop", "truncate": "cut", "raise": "refuse"}.get(
        job.get("excess_length_strategy", str, "drop")
    )
    job.put("excess_length_strategy", {"data.overlong": overlong} if job.has("excess_length_strategy") else {})
    is_prepared = not job.get("skip_prepare_dataset", bool)
    sources.put_length(job, "sequence_len", 512, overlong or "refuse", applies=is_prepared)


def _own_template(job: Job) -> None:
    if file := job.find(job.get("chat_template_jinja", str, "")):
        job.put("chat_template_jinja", {"data.chat_template": str(file)})
    else:
        job.refuse("chat_template_jinja", "it needs its template in a file. Save it, and name that file here")
    job.dismiss("chat_template", Outcome.UNNEEDED, "chat_template_jinja has it")


def _model(job: Job) -> None:
    trainer.model_path(job, "base_model")
    job.carry("revision_of_model", "model.revision")
    if job.get("tokenizer_config", str) not in (None, job.source.get("base_model")):
        trainer.model_path(job, "tokenizer_config", "data.tokenizer")
    if job.get("reinit_weights", bool):
        job.put("reinit_weights", {"model.pretrained": False})
    trainer.quantization(job)
    if job.choose("adapter", {None: {}, "lora": {}, "qlora": {}}, None, "adapter"):
        _adapters(job)
    else:
        job.dismiss(r"lora_\w+", Outcome.UNNEEDED, "there is no adapter")
        patterns = [f"(?:{pattern}).*" for pattern in job.get("unfrozen_parameters", tuple[str, ...], ())]
        job.put("unfrozen_parameters", {"model.train_only": patterns or None})  # they match at a name's start
    job.carry(
        ("model_config.output_router_logits", "overrides_of_model_config.output_router_logits"), "model.balancing_loss"
    )


def _vision(job: Job) -> None:
    """Axolotl trains the whole model, or adapts every layer that a target names, unless it is told otherwise."""
    if not job.has_images:
        job.dismiss("freeze_mm_modules", Outcome.UNNEEDED, "the text alone is trained")
        return
    if job.values.get("data.learn") == "all":
        job.refuse("train_on_inputs", "it needs the questions learned beside images")
    job.put("processor_type", {}, differs="only answers are learned. In some families Axolotl fails to mask the rest")
    targets = job.values.get("lora.targets")
    is_frozen = job.get("freeze_mm_modules", bool) or (targets and all(map(_OF_THE_TEXT_SIDE.fullmatch, targets)))
    job.put("freeze_mm_modules", {"model.train_vision": [] if is_frozen else ["tower", "projector"]})


def _adapters(job: Job) -> None:
    job.carry("lora_r", "lora.rank", 8)
    trainer.lora_scale(job, "lora_alpha", 8, "peft_use_rslora")
    job.put("lora_dropout", {"lora.dropout": 0 if "task" in job.groups else job.get("lora_dropout", float)})
    targets = job.get("lora_target_modules", str | tuple[str, ...], ())
    if job.get("lora_target_linear", bool) or targets == "all-linear":
        job.dismiss("lora_target_(linear|modules)", Outcome.UNNEEDED, "every linear layer is adapted")
    elif targets:
        job.put("lora_target_modules", {"lora.targets": [targets] if isinstance(targets, str) else targets})
    else:
        job.refuse("lora_target_modules", "it needs the layers to adapt. Name them, or set lora_target_linear")
    if job.has("lora_target_parameters"):
        job.put("lora_target_parameters", {"lora.experts": True})
    job.carry("lora_modules_to_save", "lora.modules")
    trainer.model_path(job, "lora_model_dir", "lora.init_from")


def _tokens(job: Job) -> None:
    added = [] if job.entries("tokens") else job.words("tokens")
    job.dismiss(r"tokens\.\w+", Outcome.REFUSED, "tokens is a list. These belong under special_tokens")
    end, template = job.get("special_tokens.eos_token", str), job.values.get("data.chat_template")
    if end and template == "chatml":
        job.put("special_tokens.eos_token", {"data.added_tokens": (added := [*added, end])})
    elif end and end not in _USUAL_ENDS and (template == "alpaca" or job.groups.get("data") == "text"):
        job.refuse("special_tokens.eos_token", "it needs another end token. Set it in a copy of the tokenizer")
    job.put("tokens", {"data.added_tokens": added or None})
    job.dismiss(
        "special_tokens.(bos|eos|unk)_token", Outcome.ASSUMED, "that it is the tokenizer's or the template's own"
    )


def _layout(job: Job) -> None:
    job.carry("tensor_parallel_size", "parallel.tp")
    job.carry(("context_parallel_size", "sequence_parallel_degree"), "parallel.cp")
    job.carry("expert_parallel_size", "parallel.ep")
    trainer.batch(job, "micro_batch_size", 1)
    if job.has("batch_size") and not job.has("gradient_accumulation_steps"):
        passes = job.get("batch_size", int, 1) // job.values.get("batch.micro_size", 1)
        job.remarks = [remark for remark in job.remarks if remark.key != "gradient_accumulation_steps"]
        job.put("batch_size", {"batch.accumulation": passes})
    half, bf16 = job.get(("fp16", "float16"), bool), job.get(("bf16", "bfloat16"), bool | str, "auto")
    dtype = "bf16" if bf16 is True else "fp16" if half else None if bf16 == "auto" else "fp32"
    trainer.precision(job, "fp16" if dtype == "fp16" else "bf16", dtype, "O2")
    if job.get("fp8", bool):
        job.put("fp8", {"precision": "bf16", "precision.fp8": "tensorwise"})
    job.put(
        "gradient_checkpointing", {"train.recompute": True if job.get("gradient_checkpointing", bool | str) else None}
    )
    job.put("torch_compile", {"train.compile": True if job.get("torch_compile", bool | str) is True else None})


def _tracker(job: Job) -> None:
    if job.has("wandb_project") and job.get("use_wandb", bool) is not False:
        job.put("wandb_project", {"tracker": "wandb", "tracker.project": job.get("wandb_project", str)})
    elif job.get("use_mlflow", bool):
        job.put("use_mlflow", {"tracker": "mlflow"})
        job.carry("mlflow_tracking_uri", "tracker.uri")
        job.carry("mlflow_experiment_name", "tracker.project")
    elif job.get("use_tensorboard", bool):
        job.put("use_tensorboard", {"tracker": "tensorboard"})
    job.dismiss(r"use_(tensorboard|mlflow) mlflow_\w+", Outcome.CHANGED, "a run has one tracker")
    trainer.tracker(job)

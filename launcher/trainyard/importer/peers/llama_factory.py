"""LLaMA-Factory's YAML, with the dataset_info.json that describes its data sets."""

import json
from pathlib import Path
from typing import Any

from trainyard.config.yaml_file import read_text
from trainyard.errors import Refused
from trainyard.importer.peers import sources, trainer
from trainyard.importer.peers.job import Job
from trainyard.importer.result import Outcome

_STAGES: dict[str, dict[str, Any]] = {
    "sft": {"data": "chat"},
    "pt": {"data": "text"},
    "dpo": {"data": "preference", "data.as_chat": True, "task": "dpo", "model.dropout": 0},
    "rm": {"data": "preference", "data.as_chat": True, "task": "reward"},
}
_ROLES = {
    "text": {"prompt": "text"},
    "chat": {"prompt": "prompt", "query": "input", "response": "answer", "messages": "messages"},
    "preference": {
        "prompt": "prompt",
        "query": "input",
        "messages": "prompt",
        "chosen": "chosen",
        "rejected": "rejected",
    },
}
_USUAL_NAMES = ("instruction", "input", "output", "text", "messages", "conversations", "chosen", "rejected")
_USUAL_TAGS = (
    "from",
    "role",
    "value",
    "content",
    "human",
    "user",
    "gpt",
    "assistant",
    "system",
    "observation",
    "function_call",
    "tool",
)
MOST_COUNTED_BYTES = 1 << 30
_UNNEEDED = {
    "tokens are cached by themselves": r"preprocessing_\w+ overwrite_cache cache_dir dataset_dir streaming buffer_size",
    "the kernels are chosen for you": r"use_v1_kernels use_reentrant_gc fp8_backend fp8_enable_\w+",
    "no data set has videos": r"video_\w+",
    "documents never see each other": "neat_packing",
    "it tunes Megatron's engine, and the job is the same under ours": r"sequence_parallel use_distributed_optimizer "
    r"overlap_\w+ \w+_fusion moe_(grouped_gemm|token_dispatcher_type)",
}
_CHANGED = {
    "the experts compute on the GPUs, and the check says whether they fit": r"use_kt kt_(cpu_activation|config)"
}
_DEGREES = {"tensor_model": "tp", "pipeline_model": "pp", "expert_model": "ep", "context": "cp"}
_LACKING = {
    "another optimizer": r"(use_)?(galore|apollo|badam|adam_mini)\w*",
    "another loss": r"use_\w+_loss asft_alpha ld_alpha",
    "another kind of adapter or model": r"oft_\w+ pissa_\w+ use_llama_pro mixture_of_depths rope_scaling shift_attn",
    "KTransformers' quantised experts": r"kt_\w*weight_path",
    "generation, which is no training": "do_predict predict_with_generate",
    "only the last turn learned": "mask_history",
    "other sizes or tiles for images than data.max_pixels gives": r"image_\w+ crop_to_patches",
    "a frozen text side. Name the rest in model.train_only": "freeze_language_model",
    "LLaMA-Factory's own tokens. Name the data sets": "tokenized_path",
}


def translate(job: Job) -> None:
    stage = job.choose("stage", _STAGES, "sft", "stage")
    if stage == "dpo":
        preference(job)
    _data(job, stage)
    trainer.optimizer(job, "optim", 5e-5)
    if job.get("use_muon", bool):
        job.put("use_muon", {"optimizer": "muon"})
    trainer.schedule(job, "lr_scheduler_type", "linear")
    _model(job, stage)
    _vision(job, stage)
    for name, axis in _DEGREES.items():
        job.carry(f"{name}_parallel_size", f"parallel.{axis}")
    trainer.training_arguments(job, sources.holds_out(job))
    job.finish(trainer.UNNEEDED | _UNNEEDED, trainer.CHANGED | _CHANGED, trainer.LACKING | _LACKING)


def preference(job: Job) -> None:
    losses = {name: {"task.loss": name} for name in ("sigmoid", "hinge", "ipo", "orpo", "simpo")}
    job.choose("pref_loss", losses, "sigmoid", "loss")
    for name, ours in (
        ("pref_beta", "beta"),
        ("pref_ftx", "sft_weight"),
        ("simpo_gamma", "gamma"),
        ("dpo_label_smoothing", "label_smoothing"),
    ):
        job.put(name, {f"task.{ours}": job.get(name, float) or None})


def _described(job: Job) -> tuple[Path, dict[str, Any]]:
    named = str(Path(job.get("dataset_dir", str, "data"), "dataset_info.json"))
    file = job.find(named)
    if file is None:
        job.refuse(job.named(("dataset_dir", "dataset")), f"it needs {named}, which is not here or above this file")
        return Path(), {}
    try:
        return file.parent, dict(json.loads(read_text(file)))
    except (ValueError, TypeError) as error:
        raise Refused(f"{file} does not describe data sets: {error}. Mend it.") from error


def _sources(job: Job, key: str, folder: Path, described: dict[str, Any]) -> list[sources.Source]:
    found, roles = (
        [],
        _ROLES.get(job.groups.get("data", ""), {}) | {role: role for role in ("system", "history", "tools", "images")},
    )
    for name in job.words(key):
        entry = described.get(name)
        if not (isinstance(entry, dict) and all(isinstance(entry.get(part, {}), dict) for part in ("columns", "tags"))):
            job.refuse(key, f"it needs {name} described in dataset_info.json")
            continue
        columns, where = (
            entry.get("columns", {}),
            entry.get("hf_hub_url") or (entry.get("file_name") and folder / str(entry["file_name"])),
        )
        job.has_images |= "images" in columns
        if not columns.keys().isdisjoint(("videos", "audios")):
            job.refuse(key, "it needs video or sound")
        elif not where or entry.keys() & {"folder", "num_samples", "script_url"} or not columns.keys() <= roles.keys():
            job.refuse(key, f"it needs {name} to be a whole file or data set on the hub, with the usual columns")
        elif not all(tag in _USUAL_TAGS for tag in entry.get("tags", {}).values()):
            job.refuse(key, f"it needs other names for the speakers of {name}. Rename them in the data")
        reading = {
            f"data.fields.{roles[column]}": field
            for column, field in columns.items()
            if column in roles and field not in (*_USUAL_NAMES, column)
        }
        found.append(
            sources.Source(
                key=key, name=str(where), subset=entry.get("subset"), split=entry.get("split"), reading=reading
            )
        )
    return found


def records_in(path: str) -> int | None:
    try:
        if Path(path).suffix not in (".json", ".jsonl") or Path(path).stat().st_size > MOST_COUNTED_BYTES:
            return None
        content = Path(path).read_bytes()
        return (
            len(json.loads(content))
            if path.endswith(".json")
            else sum(map(bool, map(bytes.strip, content.splitlines())))
        )
    except (OSError, ValueError, TypeError):
        return None


def put_limit(job: Job, name: str, limit: int) -> None:
    """It holds for each data set. A list of files is one source here, unless it has weights."""
    paths = job.values.get("data.path")
    counts = [records_in(path) for path in paths] if isinstance(paths, tuple) else []
    if None in counts:
        job.refuse(name, "it needs a limit for each of several files that cannot be counted. Shorten the files")
    elif counts and all(count and count <= limit for count in counts):
        job.remark(name, Outcome.UNNEEDED, "no file has more records")
    else:
        job.put(name, {"data.max_records": limit, "data.weights": [min(count or 0, limit) for count in counts] or None})


def _data(job: Job, stage: str | None) -> None:
    folder, described = _described(job)
    sources.put_sources(job, _sources(job, "dataset", folder, described), "dataset")
    sources.put_held_out(job, _sources(job, "eval_dataset", folder, described))
    sources.put_share(job, "val_size")
    job.choose("mix_strategy", {"concat": {}}, "concat", "mixing by")
    if limit := job.get("max_samples", int):
        put_limit(job, "max_samples", limit)
    if stage != "pt":
        sources.put_template(job, "template")
    job.dismiss("template", Outcome.UNNEEDED, "text goes through none")
    if stage == "sft":
        job.put("a record's input", {"data.input_separator": "newline"})
        job.put("train_on_prompt", {"data.learn": "all" if job.get("train_on_prompt", bool) else None})
    packs = job.get("neat_packing", bool) or job.get("packing", bool, stage == "pt")
    job.put("packing", {"data.packing": packs, "data.whole_texts": True if stage == "pt" and not packs else None})
    sources.put_length(job, "cutoff_len", 2048, "cut")


def _model(job: Job, stage: str | None) -> None:
    trainer.model_path(job, "model_name_or_path")
    job.carry("model_revision", "model.revision")
    kind = job.choose("finetuning_type", {"lora": {}, "full": {}}, "lora", "fine-tuning by")
    if kind == "lora":
        trainer.lora_scale(job, "lora_alpha", 2 * job.carry("lora_rank", "lora.rank", 8), "use_rslora")
        job.put("lora_dropout", {"lora.dropout": None if stage == "dpo" else job.get("lora_dropout", float)})
        targets = job.words("lora_target")
        job.put("lora_target", {"lora.targets": targets if targets not in ([], ["all"]) else None})
        job.put("additional_target", {"lora.modules": job.words("additional_target") or None})
        trainer.model_path(job, "adapter_name_or_path", "lora.init_from")
    job.dismiss(r"lora_\w+ freeze_trainable_\w+", Outcome.UNNEEDED, "it is of another kind of fine-tuning")
    bits = {None: {}, 4: {"model.quantize": "nf4"}, 8: {"model.quantize": "int8"}}
    if job.choose("quantization_bit", bits, None, "quantisation to bits:"):
        job.choose("quantization_method", {"bnb": {}, "bitsandbytes": {}}, "bnb", "quantisation by")
        is_double = job.get("double_quantization", bool, True)
        job.put("double_quantization", {}, differs="" if is_double else "the weights' scales are quantised too")
    name = next((name for name in ("pure_bf16", "bf16", "fp16") if job.get(name, bool)), None)
    has_half_weights = kind == "lora" or name == "pure_bf16" or job.get("fp8", bool)
    trainer.precision(job, name or "bf16", name[-4:] if name else "fp32", "O2" if has_half_weights else "O1")
    if job.source.get("mixed_precision") == f"{job.groups.get('precision')}_mixed":  # Megatron's name for the same
        job.dismiss("mixed_precision", Outcome.UNNEEDED, "one key names the precision")
    job.put("fp8", {"precision.fp8": "rowwise" if job.get("fp8", bool) else None})
    recomputes = not job.get("disable_gradient_checkpointing", bool)
    job.put(("recompute_granularity", "disable_gradient_checkpointing"), {"train.recompute": recomputes})
    job.dismiss("gradient_checkpointing", Outcome.UNNEEDED, "disable_gradient_checkpointing decides")


def _vision(job: Job, stage: str | None) -> None:
    if not job.has_images:
        of_images = r"image_\w+ media_dir crop_to_patches freeze_(vision_tower|multi_modal_projector)"
        job.dismiss(of_images, Outcome.UNNEEDED, "the text alone is trained")
        return
    if stage not in ("sft", "dpo") or job.values.get("data.learn") == "all":
        job.refuse("the images", "it needs images with another loss than that of answers or of DPO")
    job.put(
        "image_max_pixels",
        {"data.max_pixels": job.get("image_max_pixels", int, 768 * 768)},
        differs="it also bounds a processor that would enlarge an image",
    )
    if "data.path" in job.values:
        folder = job.get(("media_dir", "dataset_dir"), str, "data")
        job.put("media_dir", {"data.image_folder": str(job.find(folder) or folder)})
    names = {"tower": "freeze_vision_tower", "projector": "freeze_multi_modal_projector"}
    trained = [part for part, name in names.items() if not job.get(name, bool, True)]
    if "lora.rank" in job.values and "lora.targets" not in job.values:  # their `all` leaves out the projector
        trained = [part for part in trained if part != "projector"]
    job.put(tuple(names.values()), {"model.train_vision": trained})
    job.dismiss(" ".join(names.values()), Outcome.MAPPED, "model.train_vision")

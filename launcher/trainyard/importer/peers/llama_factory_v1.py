"""The YAML of LLaMA-Factory's v1 trainer, with the one that lists its data sets."""

from trainyard.config.yaml_file import read_yaml
from trainyard.importer.peers import sources, trainer
from trainyard.importer.peers.job import Job
from trainyard.importer.peers.llama_factory import preference, records_in
from trainyard.importer.result import Outcome

_UNNEEDED = {
    "the kernels are chosen for you": r"kernel_config cp_mode dist_config\.ep_dispatcher",
    "each rank reads its own part of the weights": r"init_config dist_config\.dcp_path",
    "it is for sampling, and not for training": "sample_backend max_new_tokens",
    "the model's files say this": "model_class",
    "a checkpoint is whole, and `trainyard export` writes the model": "save_ckpt_as_hf",
}


def translate(job: Job) -> None:
    _data(job)
    trainer.model_path(job, "model")
    if job.choose("peft_config.name", {None: {}, "lora": {}}, None, "fine-tuning by"):
        job.carry("peft_config.r", "lora.rank", 8)
        job.carry("peft_config.lora_alpha", "lora.alpha", 16)
        job.carry("peft_config.lora_dropout", "lora.dropout", 0.05)
        targets = job.words("peft_config.target_modules")
        job.put("peft_config.target_modules", {"lora.targets": targets if targets not in ([], ["all"]) else None})
    if job.choose("quant_config.name", {None: {}, "bnb": {}}, None, "quantisation by"):
        job.choose(
            "quant_config.quantization_bit",
            {4: {"model.quantize": "nf4"}, 8: {"model.quantize": "int8"}},
            4,
            "quantisation to bits:",
        )
    job.choose("optim_config.name", {None: {"optimizer": "adamw"}, "muon": {"optimizer": "muon"}}, None, "optimizer")
    job.carry("learning_rate", "optimizer.lr", 1e-4)
    job.carry("optim_config.wd", "optimizer.weight_decay", 0.01)
    job.carry("optim_config.momentum", "optimizer.momentum")
    job.carry("optim_config.adamw_betas", "optimizer.betas", (0.9, 0.999))
    job.carry("optim_config.adamw_eps", "optimizer.eps")
    job.choose("optim_config.nesterov", {True: {}}, True, "Muon with nesterov:")
    job.choose("optim_config.ns_steps", {5: {}}, 5, "Muon with ns_steps:")
    job.carry("max_grad_norm", "clipping.max_norm", 1.0)
    job.put("the schedule", {"schedule": "constant", "schedule.warmup_steps": 0})
    trainer.precision(job, "bf16", "bf16" if job.get("bf16", bool, True) else "fp32", "O2")
    job.carry("enable_activation_checkpointing", "train.recompute", True)
    job.carry("cp_size", "parallel.cp")
    trainer.batch(job, "micro_batch_size", 1)
    if job.carry("global_batch_size", "batch.global_size"):
        del job.values["batch.accumulation"]
    trainer.length(job, "num_train_epochs", 3)
    trainer.intervals(job, holds_out=False)
    engines = {None: {}, "fsdp2": {"sharding.stage": 3}, "deepspeed": {}}
    engines["fsdpturbo"] = engines["fsdp2"]
    job.carry("dist_config.ep_size", "parallel.ep")
    if job.choose("dist_config.name", engines, None, "engine") == "deepspeed":
        trainer.sharding(job, "dist_config.config_file")
    job.finish(trainer.UNNEEDED | _UNNEEDED, trainer.CHANGED, trainer.LACKING)


def _data(job: Job) -> None:
    named = job.get("train_dataset", str, "")
    file, listed = job.find(named), [sources.Source(key="train_dataset", name=named)]
    if named.endswith((".yaml", ".yml")):
        if file is None:
            job.refuse("train_dataset", f"it needs {named}, which is not here or above this file")
            return
        job.remark("train_dataset", Outcome.MAPPED, "its keys follow")
        job.add("data sets", read_yaml(file).content)
        listed = [sources.listed_source(job, entry) for entry in job.entries("data sets")]
    forms = {job.get(f"{entry}.converter", str) for entry in job.entries("data sets")}
    is_pairs = "pair" in forms
    if not forms <= {"alpaca", "sharegpt", "pair"} or (is_pairs and len(forms) > 1):
        job.refuse("the records", "it needs records in LLaMA-Factory's own form, which may have images")
    job.dismiss(r"data.sets\..*\.(converter|source)", Outcome.UNNEEDED, "the records and their path show this")
    sources.put_sources(job, listed, "train_dataset")
    _sizes(job, listed)
    if is_pairs:
        job.put("the records", {"data": "preference", "data.as_chat": True, "task": "dpo"})
        preference(job)
    else:
        job.put("a record's input", {"data": "chat", "data.input_separator": "none"})
    strategies = {name: {"data.packing": False} for name in ("normal", "padding_free")}
    strategies |= {name: {"data.packing": True} for name in ("dynamic_batching", "dynamic_padding_free")}  # by tokens
    job.choose("batching_strategy", strategies, "normal", "batching by")
    sources.put_length(job, "cutoff_len", 2048, "cut")


def _sizes(job: Job, listed: list[sources.Source]) -> None:
    """A size draws so many records of a data set for each epoch, which a weight does here."""
    names = [source.key.removesuffix(".path") + ".size" for source in listed]
    if not any(map(job.has, names)):
        return
    counts = [records_in(str(job.find(source.name))) for source in listed]
    if None in counts or len(listed) == 1:
        job.refuse(job.named(tuple(names)), "it needs a draw of records from one data set. Shorten it")
        return
    weights = [job.get(name, int, count) for name, count in zip(names, counts, strict=True)]
    for name in filter(job.has, names):
        job.put(name, {"data.weights": weights}, differs="each epoch draws anew, and lasts until all records were seen")

"""The YAML of Axolotl, LLaMA-Factory and TRL. The result is the same job, or a refusal that names what it needs."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from trainyard.importer.peers.job import Job

_MODULES = {
    "Axolotl": "axolotl",
    "LLaMA-Factory": "llama_factory",
    "LLaMA-Factory v1": "llama_factory_v1",
    "TRL": "trl",
}


def tool_of(content: Mapping[str, Any]) -> str | None:
    if "base_model" in content:
        return "Axolotl"
    if isinstance(content.get("model"), str) and "train_dataset" in content:
        return "LLaMA-Factory v1"
    if "model_name_or_path" not in content:
        return None
    if not content.keys().isdisjoint(("dataset", "stage", "tokenized_path")):
        return "LLaMA-Factory"
    return None if content.keys().isdisjoint(("dataset_name", "datasets")) else "TRL"


def import_job(path: Path, content: Mapping[str, Any], tool: str, task: str | None) -> Job:
    job = Job(path, tool, content, task)
    import_module(f"{__name__}.{_MODULES[tool]}").translate(job)
    if (
        job.values.get("data.packing") is False
        and job.values.get("parallel.pp") == 1
        and not job.values.get("train.compile")
    ):
        changes = {"batch.trim_padding": True, "train.compile": False}
        job.put("the padding", changes, why="so that it reaches only to a micro-batch's longest record")
    if "model.quantize" in job.values and "lora.rank" not in job.values:
        job.refuse("the quantisation", "it needs adapters, as quantised weights do not train")
    if job.has_images and any(job.values.get(f"parallel.{axis}", 1) > 1 for axis in ("tp", "pp", "cp")):
        job.refuse("the layout", "it needs tp, pp or cp with images. Take those degrees out")
    if "model.path" not in job.values:
        job.refuse("the model", "it needs a name or a folder")
    return job

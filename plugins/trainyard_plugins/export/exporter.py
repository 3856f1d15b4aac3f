"""Fills a new folder with a run's weights, config and tokenizer."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import GenerationConfig

from trainyard.errors import Refused, RunFailed
from trainyard.resolver.facts.hub import tokenizer_name
from trainyard.resolver.plan import Plan
from trainyard_plugins.checkpoints.reader import BUFFER, Checkpoint, stored_key
from trainyard_plugins.engines.adapters.base import DTYPES
from trainyard_plugins.engines.holdings import WEIGHT
from trainyard_plugins.export.shards import write_file, write_shards
from trainyard_plugins.export.tokenizer import run_tokenizer
from trainyard_plugins.export.weights import RunWeights, model_shapes, open_checkpoint
from trainyard_plugins.models.architecture import decoder_config, experts_options, read_config, skeleton
from trainyard_plugins.models.lora import peft_config
from trainyard_plugins.models.pretrained import fetch, locate

GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class Exported:
    step: int
    parameters: int
    load_with: str


class _Converter:
    """Gives tensors the format and the memory of their own that a file needs, and counts their elements."""

    def __init__(self, dtype: str) -> None:
        self.dtype, self.elements = dtype, 0

    def __call__(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            dtype = DTYPES[self.dtype] if tensor.is_floating_point() else tensor.dtype
            converted = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
            if dtype == torch.float16 and (converted.isinf() & tensor.isfinite()).any():
                raise Refused(f"{name} holds values that are too large for fp16. Use --dtype bf16.")
            self.elements += tensor.numel()
            yield name, converted


def export(plan: Plan, source: Path, out: Path, dtype: str, adapter: bool, shard_bytes: int) -> Exported:
    """`source` and `out` are absolute: the Plan's own paths start where the run was started."""
    converted = _Converter(dtype)
    load_with = f"transformers.AutoModelForCausalLM.from_pretrained({str(out)!r})"
    try:
        with chdir(plan.working_dir if Path(plan.working_dir).is_dir() else "."), _filling(out) as draft:
            checkpoint = open_checkpoint(source)
            if plan.config.model.is_custom:
                write_shards(draft, converted(_own_tensors(checkpoint)), shard_bytes)
                load_with = f"safetensors.torch.load_file on each file in {out}, then your model's load_state_dict"
            else:
                _write_model(plan, checkpoint, draft, converted, adapter, shard_bytes)
    except (OSError, SafetensorError) as error:
        raise RunFailed(f"The export to {out} failed, and was removed: {error}.") from error
    return Exported(checkpoint.progress["step"], converted.elements, load_with)


@contextmanager
def _filling(out: Path) -> Iterator[Path]:
    """The files appear in `out` once all are whole, and the config that marks a model comes last."""
    is_new, draft = not out.exists(), out / ".unfinished-export"
    draft.mkdir(parents=True)
    try:
        yield draft
        if others := [path.name for path in out.iterdir() if path != draft]:
            raise Refused(f"{others[0]} appeared in {out} during the export. Name a new or empty folder.")
        for file in sorted(draft.iterdir(), key=lambda path: path.name in ("config.json", "adapter_config.json")):
            file.rename(out / file.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new:
            with suppress(OSError):  # it holds the export
                out.rmdir()


def _own_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    for name in model_shapes(checkpoint):
        file, box = checkpoint.boxes[name][0]
        with safe_open(checkpoint.path / file, "pt") as reader:
            kind = WEIGHT if stored_key(WEIGHT, name, box) in reader.offset_keys() else BUFFER
        yield name, checkpoint.read_whole(kind, name)


def _write_model(
    plan: Plan, checkpoint: Checkpoint, folder: Path, converted: _Converter, adapter: bool, shard_bytes: int
) -> None:
    asked = plan.config.model
    if asked.path:
        model = skeleton(read_config(asked.path))
    else:
        assert plan.shape is not None
        model = skeleton(decoder_config(plan.shape, asked.aux_loss_weight))
    weights, tokenizer = RunWeights(plan, checkpoint, model), run_tokenizer(plan.config)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if adapter:
        _write_adapter(plan, weights, folder, converted)
        return
    buffers = [(name, buffer.clone()) for name, buffer in weights.saved_buffers()]
    write_shards(folder, chain(converted(weights.merged()), buffers), shard_bytes)
    if converted.elements != (expected := sum(parameter.numel() for parameter in model.parameters())):
        raise RunFailed(f"The export holds {converted.elements:,} parameters, and the model has {expected:,}.")
    model.config.architectures, model.config.dtype = [type(model).__name__], DTYPES[converted.dtype]
    _write_configs(plan, model.config, tokenizer, folder)


def _write_configs(plan: Plan, config: Any, tokenizer: Any, folder: Path) -> None:
    path = plan.config.model.path
    has_own_tokenizer = path == tokenizer_name(plan.config)
    for name in () if has_own_tokenizer else ("bos_token_id", "eos_token_id", "pad_token_id"):
        setattr(config, name, getattr(tokenizer, name, None))
    config.update(experts_options(config))
    config.save_pretrained(folder)
    if path and has_own_tokenizer and (published := fetch(path, GENERATION_CONFIG)):
        shutil.copyfile(published, folder / GENERATION_CONFIG)
    else:
        GenerationConfig.from_model_config(config).save_pretrained(folder)


def _write_adapter(plan: Plan, weights: RunWeights, folder: Path, converted: _Converter) -> None:
    if not weights.base_is_published:
        raise Refused(
            "These adapters were trained on other weights than those at model.path, and would be loaded onto the "
            "wrong model. Leave out --adapter, to merge them into the right one."
        )
    write_file(folder / "adapter_model.safetensors", dict(converted(weights.adapters())))
    config, base = peft_config(weights.model, plan.config.lora), locate(plan.config.model.path or "")
    config.base_model_name_or_path = str(Path(base).resolve()) if Path(base).is_dir() else base
    config.inference_mode = True
    config.save_pretrained(folder)

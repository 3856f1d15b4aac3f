"""The files that go beside the weights."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from trainyard.config.yaml_file import read_text
from trainyard.host.downloads import SERVING_FILES
from trainyard.host.hub import tokenizer_name
from trainyard.plan import Plan
from trainyard.plan.survey import TRAINED_VISION
from trainyard_plugins.data.images.processor import Processor
from trainyard_plugins.export.sources import Sources
from trainyard_plugins.export.tokenizer import stop_token_ids
from trainyard_plugins.models.hf.architecture import experts_options

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def _write(path: Path, settings: dict[str, Any], published: Path | None) -> None:
    if published and settings == json.loads(read_text(published)):
        shutil.copyfile(published, path)
    else:
        path.write_text(json.dumps(settings, indent=2) + "\n")


def _in_earlier_form(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys in which transformers 4 and llama.cpp look for the rotary settings."""
    rope = dict(settings.get("rope_parameters") or {})
    if "rope_theta" not in rope:
        return {}
    earlier = {"rope_theta": rope.pop("rope_theta")}
    return earlier | ({} if rope.get("rope_type", "default") == "default" else {"rope_scaling": rope})


def _has_own_tokenizer(plan: Plan) -> bool:
    return plan.config.model.repository == tokenizer_name(plan.config)


def _token_ids(plan: Plan, tokenizer: Any) -> dict[str, int | None]:
    if _has_own_tokenizer(plan):
        return {}
    ids = {name: getattr(tokenizer, name, None) for name in _TOKEN_IDS}
    if plan.config.model.is_hugging_face and ids["bos_token_id"] is None:  # some families refuse a config without
        ids["bos_token_id"] = ids["eos_token_id"]
    return ids


def write_config(
    plan: Plan, sources: Sources, model: Any, keeps_file: bool, tokenizer: Any, dtype: str, folder: Path
) -> None:
    """The published file is kept where it can be, as a server may read what transformers does not."""
    published = sources.model_file(CONFIG) if keeps_file else None
    if published:
        settings = json.loads(read_text(published))
        settings.pop("auto_map", None)  # the model's own code is not exported
        settings.pop("quantization_config", None)
    else:
        settings = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
        settings |= _in_earlier_form(settings)
    settings.pop(TRAINED_VISION, None)
    text_config = model.config.get_text_config()
    text = settings.get("text_config") or settings
    for part in (settings, text):
        part |= {name: dtype for name in ("dtype", "torch_dtype") if name in part}
        if "tie_word_embeddings" in part and not getattr(text_config, "tie_word_embeddings", True):
            part["tie_word_embeddings"] = getattr(model.config, "tie_word_embeddings", False)
        if plan.least_vocab and (part is text or "vocab_size" in part):
            part["vocab_size"] = text_config.vocab_size
    if getattr(model.config, "tie_word_embeddings", None) is False:
        settings["tie_word_embeddings"] = False
    token_ids = _token_ids(plan, tokenizer)
    if plan.config.model.is_hugging_face:  # some families count their positions from it
        token_ids.pop("pad_token_id", None)
    text |= token_ids
    if plan.config.task.has_score_head:
        settings |= {"architectures": [type(model).__name__], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        settings.pop("num_labels", None)
        text["pad_token_id"] = text_config.pad_token_id
    if settings.keys().isdisjoint(("dtype", "torch_dtype")) and dtype != "float32":
        settings["dtype"] = dtype
    _write(folder / CONFIG, settings | experts_options(model.config), published)


def write_generation_config(plan: Plan, sources: Sources, config: Any, tokenizer: Any, folder: Path) -> None:
    """Generation stops where it did, and also at each token that ended an answer in the run."""
    published = sources.model_file(GENERATION_CONFIG) if _has_own_tokenizer(plan) else None
    if published:
        settings = json.loads(read_text(published))
    else:
        settings = GenerationConfig.from_model_config(config).to_diff_dict() | _token_ids(plan, tokenizer)
        settings.pop("_from_model_config", None)  # or transformers would take the config's tokens again
    stated = settings.get("eos_token_id", getattr(config.get_text_config(), "eos_token_id", None))
    ends = [token for token in (stated if isinstance(stated, list) else [stated]) if token is not None]
    learned = [token for token in stop_token_ids(plan, tokenizer) if token not in ends]
    if learned:
        settings["eos_token_id"] = [*ends, *learned]
    _write(folder / GENERATION_CONFIG, settings, published)


def copy_serving_files(plan: Plan, sources: Sources, folder: Path) -> None:
    for name in SERVING_FILES:
        if published := sources.model_file(name):
            shutil.copyfile(published, folder / name)
    if plan.data and plan.data.images and plan.config.data.max_pixels:
        _bound_images(folder, plan.config.data.max_pixels)


def _bound_images(folder: Path, max_pixels: int) -> None:
    """The export sees images as the run did, where its processor has a setting for that."""
    changes = Processor(str(folder), max_pixels).changes
    for file in filter(Path.is_file, (folder / "preprocessor_config.json", folder / "processor_config.json")):
        settings = json.loads(read_text(file))
        own = settings if file.name.startswith("pre") else settings.get("image_processor", {})
        own |= changes | {name: min(own[name], max_pixels) for name in ("min_pixels", "max_pixels") if own.get(name)}
        _write(file, settings, None)

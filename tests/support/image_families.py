"""Takes a tiny model of a type with a tower through check and a step on images, beside plain transformers."""

import inspect
import json
import re
from copy import deepcopy
from importlib.util import find_spec
from unittest.mock import patch

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from tests.support import plans, vision
from tests.support.families import FAILS, LOSS_TOLERANCE, NORM_TOLERANCE, NOT_BUILT, REFUSED, TRAINS, assert_close
from trainyard.errors import first_line
from trainyard.launch.start import check_and_prepare
from trainyard.plan.survey import TRAINED_VISION
from trainyard.resolver.checker import Checker
from trainyard.resolver.facts import survey
from trainyard_plugins.data.images.processor import _loaded, _without_video
from trainyard_plugins.models.hf.survey.images import with_own_tokens
from trainyard_plugins.training.trainer import Trainer

RUN = ["model=hf", "train.steps=1", "precision=fp32", "model.train_vision=[tower,projector]", "batch.micro_size=1"]
_CHECKER = Checker(launching=True)


def tower_of(size, patch=14, **more):
    return {"vision_config": {"image_size": size, "patch_size": patch, **more}}


# transformers' default configs and processors often disagree. These settings are like those of published models.
CLIP = {"model_type": "clip_vision_model", "hidden_size": 1024, "num_attention_heads": 16}
CROP = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}
GLM_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [8, 12, 12]}
CONFIGS = {
    "aya_vision": tower_of(364, model_type="siglip_vision_model", hidden_size=1152, num_attention_heads=16),
    "deepseek_vl": tower_of(384, 16),
    "gemma3": tower_of(224),
    "gemma4": {"vision_config": {}},
    "gemma4_unified": {"vision_config": {}},
    "glm4v_moe": {"text_config": {"head_dim": 128, "rope_parameters": GLM_ROPE}},
    "glm46v": {"text_config": {"rope_parameters": GLM_ROPE}},
    "glm4v": {"text_config": {"rope_parameters": GLM_ROPE}},
    "idefics3": tower_of(364),
    "llama4": tower_of(336, hidden_size=1408, vision_output_dim=4096),
    "mllama": tower_of(224),
    "qwen2_vl": {"vision_config": {"hidden_size": 8192}},
    "smolvlm": tower_of(364),
    "vipllava": {"vision_feature_layers": [-2, -1]},
}
IMAGES = {
    "aya_vision": {"size": {"height": 364, "width": 364}},
    "internvl": {"size": {"height": 448, "width": 448}},
    "llava": CROP,
    "llava_next": CROP,
    "llava_next_video": CROP,
    "paligemma": {"image_seq_length": 256},
    "vipllava": CROP,
}
PROCESSORS = {
    "aya_vision": {"patch_size": 28},
    "llava_onevision": {"num_image_tokens": 729},
    "mistral3": {"spatial_merge_size": 2},
    "mistral_large4": {"spatial_merge_size": 2},
}
LIKE = {"glm4v_moe": "glm4v", "glm_ocr": "glm4v", "qwen3_vl_moe": "qwen3_vl"}  # for a type with no processor of its own


def tokenizer_for(kind):
    """No published tokenizer is at hand, so it gets every special token that the processor's source speaks of."""
    source = inspect.getsource(inspect.getmodule(kind))
    names = set(re.findall(r"""tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b""", source))
    names = {name for name in names if not name.startswith(("eos_", "pad_", "add_", "convert_"))}
    tokenizer = vision.tokenizer_with({name: f"<{name}>" for name in sorted(names)})
    tokenizer.add_tokens(sorted(set(re.findall(r'"(<[\w|/-]+>|\[[A-Z_]+\])"', source))), special_tokens=True)
    return tokenizer


def default_processor(family, config):
    like, tower = LIKE.get(family, family), config.vision_config
    kind = getattr(transformers, PROCESSOR_MAPPING_NAMES[like])
    backends, takes = IMAGE_PROCESSOR_MAPPING_NAMES[like], inspect.signature(kind.__init__).parameters
    images = getattr(transformers, backends.get("pil") or backends["torchvision"])(**IMAGES.get(family, {}))
    if type(getattr(images, "patch_size", None)) is int and hasattr(tower, "patch_size"):
        images.patch_size = tower.patch_size
    known = {
        "image_processor": images,
        "tokenizer": tokenizer_for(kind),
        "patch_size": getattr(tower, "patch_size", None),
        "num_additional_image_tokens": int("clip" in tower.model_type),
        "vision_feature_select_strategy": getattr(config, "vision_feature_select_strategy", "default"),
    }
    others = {"feature_extractor": FEATURE_EXTRACTOR_MAPPING_NAMES, "video_processor": VIDEO_PROCESSOR_MAPPING_NAMES}
    for part, names in others.items():
        if part in takes and (name := names.get(like)) and find_spec("torchvision"):
            known[part] = getattr(transformers, name["torchvision"] if isinstance(name, dict) else name)()
    given = {name: value for name, value in known.items() if name in takes} | PROCESSORS.get(family, {})
    processor = (kind if "video_processor" in given else _without_video(kind))(**given)
    processor.chat_template = vision.template(f"({processor.image_token})")
    return processor


def take_tokens(config, processor):
    tokenizer = processor.tokenizer
    for part in {id(one): one for one in (config, config.get_text_config())}.values():
        for name, value in part.to_dict().items():
            if found := re.fullmatch(r"(\w+_token)_(id|index)", name):
                own = getattr(tokenizer, f"{found[1]}_id", None) or getattr(processor, f"{found[1]}_id", None)
                token = getattr(processor, found[1], None)
                own = own or (token and tokenizer.convert_tokens_to_ids(str(token)))
                setattr(part, name, own or (value and len(tokenizer)))
    if hasattr(processor, "img_patch_token"):  # Llama 4's stands for the features
        config.image_token_index = tokenizer.convert_tokens_to_ids(processor.img_patch_token)
    config.get_text_config().vocab_size = len(tokenizer) + 1


def save_models(family, folder, records):
    """Saves a miniature that runs, and beside it the type's default config, which is as large as a published model."""
    config = AutoConfig.for_model(family, **deepcopy(CONFIGS.get(family, {})))
    config.get_text_config().max_position_embeddings = 1 << 15
    if hasattr(tower := getattr(config, "vision_config", None), "out_hidden_size"):
        tower.out_hidden_size = config.get_text_config().hidden_size
    take_tokens(config, processor := default_processor(family, config))
    cause = "its sizes could not be made small"
    for small in with_own_tokens(config):
        torch.manual_seed(0)
        try:
            model = AutoModelForImageTextToText.from_config(
                small, dtype=torch.float32, experts_implementation="eager"
            ).eval()
            with torch.no_grad():
                vision.loss_in_transformers(model, processor, records, folder)
        except Exception as error:
            cause = first_line(error)
            continue
        for saved, name in ((vision.shaken(model), "small"), (config, "large")):
            saved.save_pretrained(folder / name)
            processor.save_pretrained(folder / name)
        return folder / "small", folder / "large"
    raise ValueError(cause)


def check(source, *overrides):
    _CHECKER.forget_facts()
    with (
        patch.object(survey, "ask_transformers", plans.ask_in_this_process),
        patch.object(survey, "ask_about_images", plans.ask_about_images_in_this_process),
    ):
        return check_and_prepare(_CHECKER, [*RUN, f"model.path={source}", *overrides])


def train_family(source, records, data):
    """Returns the result, and the cause of a refusal. All chats share a row."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    plain, processor = AutoModelForImageTextToText.from_pretrained(source, **options), _loaded(str(source))
    data = [*data, f"run.dir={source.parent / 'run'}", "batch.global_size=1"]
    report = check(source, *data)
    if any(error.rule == "vision-parts" for error in report.errors):
        report = check(source, *(data := [*data, "model.train_vision=[projector]"]))
    if report.ok:
        report = check(source, *data, f"data.seq_len={len(records) * report.plan.config.data.seq_len}")
    if not report.ok:
        return REFUSED, report.errors[0].message
    trainer = Trainer(report.plan)
    record = trainer.step()
    trainer.close()
    loss = vision.loss_in_transformers(plain, processor, records, source.parent)
    loss.backward()
    assert_close(record["loss"], loss.item(), LOSS_TOLERANCE, "the first loss")
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item()
    assert_close(record["grad_norm"], norm, NORM_TOLERANCE, "the gradient's norm")
    return TRAINS, ""


def try_images(family, folder):
    records, data = vision.write_chats(folder, (1, 0, 2))
    try:
        source, large = save_models(family, folder, records)
    except Exception as error:
        return NOT_BUILT, first_line(error)[:120]
    try:
        result = train_family(source, records, data)
        if result[0] == TRAINS:
            config = json.loads((large / "config.json").read_text()) | {TRAINED_VISION: []}
            found = plans.ask_about_images_in_this_process(json.dumps(config), str(large), None)
            assert not found["problem"], f"at its default size it is refused: {found['problem']}"
    except Exception as error:
        return FAILS, f"{type(error).__name__}: {first_line(error)}"
    return result

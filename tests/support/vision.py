"""Tiny random vision-language models with their real processors, and chats with images."""

import json
import re

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.hf_models import COMMON, DELTA, LLAMA
from trainyard_plugins.data.images.processor import _without_video
from trainyard_plugins.export.tokenizer import byte_tokenizer

TEXT = LLAMA | COMMON | {"vocab_size": 272, "initializer_range": 0.1, "max_position_embeddings": 512}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
SQUARE = TOWER | {"image_size": 32, "patch_size": 8}
QWEN = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32, "patch_size": 8}
QWEN_MARK = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_TOKENS = {"vision_start_token": "<|vision_start|>", "image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
QWEN_TOKENS["vision_end_token"] = "<|vision_end|>"


def template(mark):
    return (
        "{% for m in messages %}{{ m.role }}:\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ '" + mark + "' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
        "{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
    )


def tokenizer_with(tokens):
    plain = byte_tokenizer()
    return type(plain)(
        tokenizer_object=plain.backend_tokenizer,
        eos_token=plain.eos_token,
        pad_token=plain.eos_token,
        extra_special_tokens=tokens,
    )


def _image_processor(name, **settings):
    return getattr(transformers, f"{name}Pil")(**settings)


def _llava():
    tokenizer = tokenizer_with({"image_token": "<image>"})
    images = _image_processor("CLIPImageProcessor", size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    settings = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    config = {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": SQUARE | {"model_type": "clip_vision_model"},
    }
    processor = transformers.LlavaProcessor(images, tokenizer, chat_template=template("<image>"), **settings)
    return processor, config | {"image_token_index": tokenizer.image_token_id}


def _gemma3():
    tokenizer = tokenizer_with(
        {"boi_token": "<start_of_image>", "image_token": "<image_soft>", "eoi_token": "<end_of_image>"}
    )
    images = _image_processor("Gemma3ImageProcessor", size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, tokenizer, template("<start_of_image>"), image_seq_length=4)
    text = TEXT | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
    ids = {f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")}
    return processor, {
        "text_config": text,
        "vision_config": SQUARE | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
        **ids,
    }


def _qwen(kind, text, vision, sections):
    tokenizer = tokenizer_with(QWEN_TOKENS)
    images = _image_processor(
        "Qwen2VLImageProcessor", patch_size=8, size={"shortest_edge": 256, "longest_edge": 1 << 15}
    )
    processor = _without_video(kind)(images, tokenizer, chat_template=template(QWEN_MARK))
    rope = text.get("rope_parameters", {"rope_type": "default", "rope_theta": 1e4}) | {"mrope_section": sections}
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in QWEN_TOKENS.items()}
    return processor, {"text_config": TEXT | text | {"rope_parameters": rope}, "vision_config": QWEN | vision, **ids}


DEEP = {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
FAMILIES = {
    "llava": _llava,
    "gemma3": _gemma3,
    "qwen2_5_vl": lambda: _qwen(
        transformers.Qwen2_5_VLProcessor, {}, {"fullatt_block_indexes": [1], "window_size": 32}, [2, 1, 1]
    ),
    "qwen3_vl": lambda: _qwen(transformers.Qwen3VLProcessor, {}, DEEP, [2, 1, 1]),
    "qwen3_vl_moe": lambda: _qwen(
        transformers.Qwen3VLProcessor,
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        DEEP,
        [2, 1, 1],
    ),
    "qwen3_5": lambda: _qwen(
        transformers.Qwen3VLProcessor, DELTA | {"head_dim": 16}, {"num_position_embeddings": 16}, [2, 1, 1]
    ),
}


def with_a_large_tower(processor, settings):
    """Many patches and layers, and an MLP of the usual proportion. The tower then takes most of the memory."""
    vision = settings["vision_config"]
    vision |= {"hidden_size": 32, "intermediate_size": 128, "patch_size": 2}
    vision["depth" if "depth" in vision else "num_hidden_layers"] = 12
    processor.patch_size = processor.image_processor.patch_size = 2
    if "depth" in vision:
        processor.image_processor.size = {"shortest_edge": 256, "longest_edge": 1024}


@torch.no_grad()
def shaken(model):
    """Gains of 1, and weights of 0 or near it, would hide a mix-up."""
    for parameter in filter(torch.is_floating_point, model.parameters()):
        parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def save_vision_model(folder, family, change=None):
    processor, settings = FAMILIES[family]()
    if change:
        change(processor, settings)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings))
    shaken(model).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def picture(number):
    random = np.random.RandomState(number)
    return Image.fromarray(random.randint(0, 256, (5, 5, 3), np.uint8)).resize(random.randint(24, 70, 2).tolist())


def chat(number, images):
    """The second image comes with a later question."""
    said = [("user", "<image>" * min(images, 1) + f"Q{number}?"), ("assistant", "yes" * (1 + number % 2))]
    said += [("user", "And <image>?"), ("assistant", "yes")] * (images > 1)
    record = {"messages": [{"role": role, "content": text} for role, text in said]}
    return record | ({"images": [f"{number}-{place}.png" for place in range(images)]} if images else {})


def write_chats(folder, counts=(1, 0, 2, 1, 1, 0, 1, 2)):
    """`counts` has the number of images of each."""
    records = [chat(number, images) for number, images in enumerate(counts)]
    for number, name in enumerate(name for record in records for name in record.get("images", ())):
        picture(number).save(folder / name)
    (folder / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return records, ["data=chat", f"data.path={folder / 'chats.jsonl'}"]


def loss_in_transformers(model, processor, records, folder):
    total = count = 0
    for record in records:
        messages = [
            {
                "role": message["role"],
                "content": [
                    {"type": "image"} if text == "<image>" else {"type": "text", "text": text}
                    for text in re.split("(<image>)", message["content"])
                ],
            }
            for message in record["messages"]
        ]
        images = [Image.open(folder / name) for name in record.get("images", ())]
        text = processor.apply_chat_template(messages, tokenize=False)
        if images:
            inputs = processor(text=[text], images=[images], return_tensors="pt").to(torch.float32)
        else:
            inputs = processor.tokenizer([text], return_tensors="pt")
        inputs.pop("labels", None)
        tokens = inputs["input_ids"][0]
        spelt = "".join(map(chr, tokens.tolist()))
        answers = re.finditer(f"assistant:\n([a-z]+{chr(256)})", spelt)
        places = torch.tensor([place for answer in answers for place in range(*answer.span(1))])
        total += F.cross_entropy(
            model(**inputs, use_cache=False).logits[0, places - 1], tokens[places], reduction="sum"
        )
        count += len(places)
    return total / count

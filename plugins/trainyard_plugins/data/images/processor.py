"""A model's own processor, which makes the tokens and the pixels of a text with images."""

import copy
import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from trainyard.errors import Refused, first_line
from trainyard.host.hub import pretrained_arguments
from trainyard_plugins.base.batch import MARKED, PIXELS, Batch
from trainyard_plugins.data.tokenizers import add_tokens

LONGEST_EDGE = 1 << 14  # a larger "edge" in a processor's settings is an area
_OF_TOKENS = ("input_ids", "attention_mask", "labels")


def bounded(settings: Mapping[str, Any], max_pixels: int | None) -> dict[str, Any]:
    """Returns the settings of an image processor that must change. Several enlarge an image, or cut it into tiles."""
    size = settings.get("size")
    if not max_pixels or not isinstance(size, dict):
        return {}
    longest = size.get("longest_edge") or 0
    if longest > LONGEST_EDGE:
        limits = {name: min(value, max_pixels) for name, value in size.items() if value}
        earlier = {name: min(settings[name], max_pixels) for name in ("min_pixels", "max_pixels") if settings.get(name)}
        return {"size": limits, **earlier}
    if longest and not size.get("shortest_edge"):
        return {"size": {"longest_edge": min(longest, math.isqrt(max_pixels))}}
    if settings.get("max_patches") and size.get("height"):
        return {"max_patches": max(1, min(settings["max_patches"], max_pixels // (size["height"] * size["width"])))}
    return {}


def _without_video(kind: Any) -> Any:
    """Only the part for videos needs torchvision."""
    parts = [name for name in kind.get_attributes() if "video" not in name]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts)})


def _loaded(name: str) -> Any:
    from transformers import PROCESSOR_MAPPING, AutoConfig, AutoProcessor

    named = pretrained_arguments(name)
    try:
        return AutoProcessor.from_pretrained(**named)
    except (ImportError, OSError, ValueError, TypeError):
        with suppress(Exception):  # the first error says more
            kind = PROCESSOR_MAPPING[type(AutoConfig.from_pretrained(**named))]
            return _without_video(kind).from_pretrained(**named)
        raise


class Processor:
    """Threads may share it."""

    def __init__(self, name: str, max_pixels: int | None, added_tokens: Sequence[str] = ()) -> None:
        no_processor = (
            f"{name} has no processor for images. Name a vision-language model, with model=hf, in model.path."
        )
        if name == "bytes":
            raise Refused(no_processor.replace("bytes", "This model", 1))
        try:
            self._shared = loaded = _loaded(name)
        except Exception as error:  # these libraries raise the plain Exception too
            hint = "" if find_spec("torchvision") else " Some processors need torchvision."
            raise Refused(f"The processor of {name} cannot be loaded: {first_line(error)}.{hint}") from error
        if not (getattr(loaded, "image_processor", None) and hasattr(loaded, "tokenizer")):
            raise Refused(no_processor)
        if not getattr(loaded, "image_token", None):
            raise Refused(f"{type(loaded).__name__} gives images no place among a chat's tokens. Name another model.")
        add_tokens(loaded.tokenizer, added_tokens)
        loaded.tokenizer.pad_token = loaded.tokenizer.pad_token or loaded.tokenizer.eos_token
        self.settings = loaded.image_processor.to_dict()
        self.changes = bounded(self.settings, max_pixels)
        if self.changes:
            loaded.image_processor = type(loaded.image_processor).from_dict(self.settings | self.changes)
        self.max_pixels = None if self.changes else max_pixels
        self.mark = str(loaded.image_token)
        templates = loaded.chat_template
        self.template: str | None = templates.get("default") if isinstance(templates, dict) else templates
        self._own = threading.local()

    @property
    def loaded(self) -> Any:
        """A tokenizer that pads changes itself, so each thread has its own."""
        if not hasattr(self._own, "processor"):
            self._own.processor = copy.copy(self._shared)
            self._own.processor.tokenizer = copy.deepcopy(self._shared.tokenizer)
        return self._own.processor

    def __call__(self, texts: Sequence[str], images: Sequence[Sequence[Any]]) -> dict[str, Any]:
        """The texts have their special tokens already."""
        shrunk = [list(map(self._shrunk, some)) for some in images]
        options = {"padding": len(texts) > 1, "add_special_tokens": False, "return_tensors": "pt"}
        return dict(self.loaded(text=list(texts), images=shrunk, **options))

    def _shrunk(self, image: Any) -> Any:
        scale = math.sqrt((self.max_pixels or math.inf) / (image.width * image.height))
        return image if scale >= 1 else image.resize([max(1, int(side * scale)) for side in image.size])

    def fields(self, images: Sequence[Sequence[Any]], dtype: torch.dtype) -> tuple[Batch, Tensor]:
        """Returns the fields of a batch whose documents have these images, and the tokens of those alone."""
        made = self([self.mark * len(some) for some in images], images)
        tokens, fields = made["input_ids"], {}
        for name, value in made.items():
            if name.endswith("token_type_ids"):  # which go by the token
                fields[MARKED + name] = tokens[value == 1].unique()
            elif name not in _OF_TOKENS and isinstance(value, Tensor):
                fields[PIXELS + name] = value.to(dtype) if value.is_floating_point() else value
        return fields, tokens.flatten()

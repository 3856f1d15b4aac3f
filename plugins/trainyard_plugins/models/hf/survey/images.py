"""Answers the launcher's question of whether a model can train on images."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from trainyard.config.sections.data import Data
from trainyard.errors import Refused, first_line
from trainyard.plan.survey import TRAINED_VISION, WHOLE_LOGITS, ImageSurvey
from trainyard_plugins.data.images.processor import Processor
from trainyard_plugins.data.prepare.chat.template import chosen_template
from trainyard_plugins.models.hf.architecture import from_config, read_config
from trainyard_plugins.models.hf.survey.image_probe import TRIAL_PIXELS, ImageProbe
from trainyard_plugins.models.hf.survey.miniature import SMALL_PARAMETERS, miniatures, parameter_count, with_vocabulary
from trainyard_plugins.models.hf.survey.probe import quietly

TOWER, _OF_DEPTH = "vision_config", re.compile("layer|depth|blocks|indexes")


def answer(config_json: str, processor: str, template: str | None) -> dict[str, Any]:
    with TemporaryDirectory() as folder, quietly(), torch.random.fork_rng(devices=[]):
        Path(folder, "config.json").write_text(config_json)
        try:
            source = chosen_template(Data(kind="chat", chat_template=template), opens_texts=False)
            found = _survey(read_config(folder), Processor(processor, TRIAL_PIXELS), source)
        except Refused as error:
            found = ImageSurvey(problem=str(error))
    return json.loads(json.dumps(asdict(found), default=str))


def _survey(config: Any, processor: Processor, template: str | None) -> ImageSurvey:
    cause = "no small model of its build could be made"
    for small in [config] if parameter_count(config) <= SMALL_PARAMETERS else with_own_tokens(config):

        def build(small: Any = small, **options: str) -> Any:
            torch.manual_seed(0)
            return _with_no_zeros(from_config(small, **options))

        probe = ImageProbe(build, processor, template, torch.device("cpu"))
        try:
            logits = probe.own_logits()
        except Exception as error:  # a miniature whose sizes do not fit may fail in any way
            cause = first_line(error)
            continue
        if problem := probe.problem(WHOLE_LOGITS, logits):
            return ImageSurvey(problem=f"{problem} Name another model.")
        settings = {name: value for name, value in small.to_dict().items() if name != TRAINED_VISION}
        return ImageSurvey(same_path=probe.has_one_path(), miniature=settings)
    fix = "If the model itself does, add check.waive=[sees-images]: it is then tried before step 1."
    return ImageSurvey(
        problem=f"A miniature of it does not run on them in transformers: {cause}. {fix}", same_path=False
    )


@torch.no_grad()
def _with_no_zeros(model: Any) -> Any:
    """A projector or a gate that starts at zero would hide the images."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.any():
            parameter.normal_(std=0.02)
    return model


def with_own_tokens(config: Any) -> Iterator[Any]:
    """Yields miniatures that take the real processor's tokens, and whose tower ends at their text side's width."""
    large, width = config.to_dict(), config.get_text_config().hidden_size
    for number, small in enumerate(miniatures(config)):
        candidates = [with_vocabulary(small.to_dict(), large)]
        if not number and large.get(TOWER):  # a tower's widths may be tied in any way, so it is also tried with its own
            depths = {name: value for name, value in candidates[0][TOWER].items() if _OF_DEPTH.search(name)}
            candidates.append(candidates[0] | {TOWER: large[TOWER] | depths})
        for settings in candidates:
            yield type(config).from_dict(_restored(settings, large, width, small.get_text_config().hidden_size))


def _restored(small: dict[str, Any], large: dict[str, Any], width: int, small_width: int) -> dict[str, Any]:
    settings = dict(small)
    for name in small.keys() & large.keys():
        is_output = any(word in str(name) for word in ("out_", "output_", "proj", "text_")) and large[name] == width
        if isinstance(small[name], dict) and isinstance(large[name], dict):
            settings[name] = _restored(small[name], large[name], width, small_width)
        elif "token" in str(name) and str(name).endswith(("_id", "_ids", "_index")):
            settings[name] = large[name]
        elif is_output or (name == "hidden_size" and "embed_dim" in large and large[name] == width):
            settings[name] = small_width
    return settings

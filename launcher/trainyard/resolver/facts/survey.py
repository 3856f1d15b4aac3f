"""Asks transformers about a model in another process, once for each config and set of versions."""

import sys
from pathlib import Path
from typing import Any

from trainyard.errors import Refused
from trainyard.host.asking import ask
from trainyard.host.hub import cached_config
from trainyard.plan.data_files import file_stamps
from trainyard.plan.shape import Shape
from trainyard.plan.splitting import Splitting
from trainyard.plan.survey import ImageSurvey, Survey
from trainyard.storage import content_checksum, memo_path, read_json_if_intact, remember
from trainyard.versions import installed, recorded_versions

FORMAT = 8  # raise it when the same config would get another answer
SURVEYOR = "trainyard_plugins.models.hf.survey.answer:answer"
IMAGE_SURVEYOR = "trainyard_plugins.models.hf.survey.images:answer"
MOST_SECONDS = 600


def gather_survey(config_json: str, least_vocab: int, weights: Path | None) -> Survey | None:
    """Returns None without transformers. `least_vocab` is what added tokens need, and `weights` a folder to look at."""
    if not installed("transformers"):
        return None
    path = memo_path("models", (FORMAT, config_json, least_vocab, _stamps(weights), recorded_versions()))
    answer = read_json_if_intact(path) or {}
    checksum = answer.pop("checksum", None)
    if checksum != content_checksum(answer):
        try:
            answer = ask_transformers(config_json, least_vocab, weights)
        except Refused as error:
            return Survey(untried=f"transformers could not be asked: {error}")
        remember(path, answer | {"checksum": content_checksum(answer)})
    shape, splitting = answer.pop("shape"), answer.pop("splitting")
    return Survey(**answer, shape=shape and Shape(**shape), splitting=splitting and Splitting.from_json(splitting))


def gather_image_survey(config_json: str, processor: str, template: str | None) -> ImageSurvey | None:
    """`processor` names the folder or the model that has it."""
    if not installed("transformers"):
        return None
    folder = Path(processor).expanduser()
    stamps = _stamps(folder) if folder.is_dir() else str(cached_config(processor))
    versions = (recorded_versions(), installed("pillow"), installed("torchvision"))
    path = memo_path("images", (FORMAT, config_json, processor, template, stamps, versions))
    if not (answer := read_json_if_intact(path)):
        try:
            answer = ask_about_images(config_json, processor, template)
        except Refused as error:
            return ImageSurvey(problem=f"transformers could not be asked: {error}.")
        if not answer["problem"]:  # which an installation or the hub may yet mend
            remember(path, answer)
    return ImageSurvey(problem=answer["problem"], same_path=answer["same_path"], miniature=answer["miniature"])


def ask_about_images(*question: str | None) -> dict[str, Any]:
    return ask(IMAGE_SURVEYOR, *question, environment={"CUDA_VISIBLE_DEVICES": ""}, seconds=MOST_SECONDS)


def _stamps(folder: Path | None) -> object:
    files = sorted(file for file in folder.iterdir() if file.is_file()) if folder else []
    return file_stamps(files)


def ask_transformers(config_json: str, least_vocab: int, weights: Path | None) -> dict[str, Any]:
    if sys.stderr.isatty():
        print("Asking transformers about this model. The next check will know.", file=sys.stderr, flush=True)
    offline = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    return ask(SURVEYOR, config_json, least_vocab, weights and str(weights), environment=offline, seconds=MOST_SECONDS)

"""The models that a run asks and does not train: a teacher, and a reward model."""

import json
from dataclasses import dataclass
from pathlib import Path

from trainyard.config.sections.model import Model
from trainyard.errors import Refused
from trainyard.host.asking import ask
from trainyard.host.digests import digests
from trainyard.host.downloads import tokenizer_files
from trainyard.host.hub import Repository, cached_config, gather_repository
from trainyard.host.weight_files import leading_file, weights_in
from trainyard.plan.data_files import file_stamps
from trainyard.plan.families import model_shape
from trainyard.plan.shape import Shape
from trainyard.plan.survey import Survey
from trainyard.resolver.facts.survey import gather_survey
from trainyard.storage import memo_path, read_json_if_intact, remember
from trainyard.versions import installed

OTHER_MODEL_KEYS = ("task.teacher", "task.reward_model")


@dataclass(frozen=True)
class OtherModel:
    repository: Repository
    survey: Survey | None = None
    shape: Shape | None = None
    pin: str | None = None  # its commit, or the digests of its files


def gather_other_model(name: str, pins: bool) -> OtherModel:
    """A digest takes a reading of all weights, so a dry-run of a new run does without."""
    found = gather_repository(name)
    if "model_type" not in found.config:
        return OtherModel(found)
    weights = found.folder if leading_file(found.files) else None
    survey, pin = gather_survey(json.dumps(found.config), 0, weights), found.commit
    if weights and pins:
        files = [weights / "config.json", *filter(Path.is_file, weights_in(weights))]
        pin = json.dumps(digests({file.name: file for file in files}), sort_keys=True)
    return OtherModel(found, survey, model_shape(Model(kind="hf"), found.config, 0, survey), pin)


def gather_tokenizer_difference(student: str, added: tuple[str, ...], teacher: str) -> str | None:
    """Says how the teacher would misread the student's tokens. The ranks ask again, should this find no answer."""
    if not installed("transformers") or (student == teacher and not added):
        return None
    memo = memo_path("tokenizers", (student, added, teacher, _stamps(student), _stamps(teacher)))
    if not (answer := read_json_if_intact(memo)):
        function = "trainyard_plugins.data.vocabularies:difference"
        try:
            answer = {"difference": ask(function, student, added, teacher, environment={})}
        except Refused:
            return None
        remember(memo, answer)
    return answer["difference"]


def _stamps(name: str) -> object:
    folder = Path(name).expanduser()
    return file_stamps(tokenizer_files(folder).values()) if folder.is_dir() else str(cached_config(name))

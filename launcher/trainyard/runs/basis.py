"""What a run rests on. Its folder has a copy of each small part, and a digest of the weights that it reads again."""

import json
import os
import shutil
from pathlib import Path
from typing import Any, Literal, NamedTuple

from trainyard.config.schema import Config
from trainyard.errors import Refused
from trainyard.host.digests import digests
from trainyard.host.downloads import MODEL_FILES, VOCABULARIES, tokenizer_files
from trainyard.host.hub import cached_snapshot, hub_cache, tokenizer_name
from trainyard.host.weight_files import weights_in
from trainyard.plan import Plan, adapter
from trainyard.plan.data import BUILT_IN_TEMPLATES, names_a_model
from trainyard.plan.trainable import has_frozen_weights
from trainyard.runs.checkpoints import find_checkpoint, newest_step
from trainyard.runs.folder import RunFolder
from trainyard.runs.starts import kept_starts, link_starts, starting_layers
from trainyard.runs.store.fetching import local_path, run_url
from trainyard.storage import content_checksum, drafting, is_url, read_json_if_intact, remove_drafts, write_json

Part = Literal["model", "weights", "tokenizer", "template", "adapter"]
COPIED: tuple[Part, ...] = ("model", "tokenizer", "template", "adapter")
CONFIG, TEMPLATE_FILE, RECORD = "config.json", "template.jinja", "basis.json"
_SAY_NOTHING_OF_THE_MODEL = ("_name_or_path", "transformers_version", "dtype", "torch_dtype")


class Named(NamedTuple):
    """The names under which a config finds the parts."""

    model: str | None
    tokenizer: str | None
    template: str | None
    adapter: str | None  # if it is a part of the reference
    caches: tuple[Path, ...]  # of the hub

    @classmethod
    def of(cls, config: Config) -> "Named":
        tokenizer, template = tokenizer_name(config), config.data.chat_template
        return cls(
            config.model.repository,
            None if tokenizer == "bytes" else tokenizer,
            template if config.data.has_messages and template not in BUILT_IN_TEMPLATES else None,
            config.lora.init_from if config.task.requires.reference else None,
            (hub_cache(os.environ), hub_cache({**os.environ, **config.cluster.env})),
        )

    def name_of(self, part: Part) -> str | None:
        return self.model if part == "weights" else getattr(self, part)

    def files(self, part: Part) -> dict[str, Path]:
        """Returns those that are here. Weights on the hub have none, as their commit pins them."""
        name = self.name_of(part)
        if not name:
            return {}
        named = Path(os.path.expanduser(name))  # noqa: PTH111 - Path raises for an unknown user
        if part == "template" and not names_a_model(name):
            files = {TEMPLATE_FILE: named}
        elif part == "adapter":
            files = {file: named / file for file in (adapter.CONFIG, adapter.WEIGHTS)}
        elif part == "weights":
            files = {file.name: file for file in weights_in(named)}
        else:
            snapshots = (cached_snapshot(name, cache) for cache in self.caches)
            folder = named if named.is_dir() else next(filter(None, snapshots), named)
            beside = MODEL_FILES if part == "model" else (CONFIG,)
            files = {file: folder / file for file in beside} | ({} if part == "model" else tokenizer_files(folder))
        return {name: file for name, file in files.items() if file.is_file()}


def needs_start(config: Config) -> bool:
    """Says whether a run may read train.init_from again once it has a checkpoint of its own."""
    return has_frozen_weights(config) or config.task.requires.reference or config.model.is_custom


def keep_basis(plan: Plan, folder: RunFolder) -> None:
    """A run that has a checkpoint keeps the basis that it has."""
    has_begun = newest_step(folder.checkpoints) is not None
    if folder.basis.is_dir() and has_begun:
        return
    config, named = plan.config, Named.of(plan.config)
    record: dict[str, Any] = {"weights": digests(named.files("weights")) if plan.reads_weights_again else {}}
    remove_drafts(folder.basis)
    with drafting(folder.basis) as draft:
        draft.mkdir()
        for part in COPIED:
            files = named.files(part)
            copies = {name: draft / part / name for name in files}
            for name, file in files.items():
                copies[name].parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copies[name])
            record[part] = digests(copies)
        record["starts"] = link_starts(_layers(config, has_begun) if needs_start(config) else [], draft)
        if config.train.init_from and not has_begun:
            record["start"] = _start(config.train.init_from)
        write_json(draft / RECORD, record | {"checksum": content_checksum(record)})


def _start(named: str) -> str:
    """Names the checkpoint itself, as the newest one of a run may soon be another."""
    found = find_checkpoint(local_path(named)).resolve()
    return f"{run_url(named)}/checkpoints/{found.name}" if is_url(named) else str(found)


def _layers(config: Config, has_begun: bool) -> list[Path]:
    """A run from before there was a basis may have outlived its start, and need it no more."""
    try:
        return starting_layers(config.train.init_from, None)
    except Refused:
        if has_begun:
            return []
        raise


class Basis:
    """That of a run which has none is empty, and finds no change."""

    def __init__(self, run: str | Path) -> None:
        self.run = RunFolder(run)
        self.record = read_json_if_intact(self.run.basis / RECORD) or {}
        if self.run.basis.is_dir() and self.record.pop("checksum", None) != content_checksum(self.record):
            raise Refused(f"{self.run.basis / RECORD} is missing or damaged. Restore it from a copy of the run.")
        if len(kept_starts(self.run.path)) < self.record.get("starts", 0):
            raise Refused(f"{self.run.basis} lacks a start-N, a checkpoint from train.init_from. Restore it.")

    def copy_of(self, part: Part) -> Path | None:
        """Returns the run's own folder, or its template's file, if that is as it was."""
        folder, stated = self.run.basis / part, self.record.get(part)
        files = {name: folder / name for name in stated or ()}
        if not stated or not all(map(Path.is_file, files.values())) or digests(files) != stated:
            return None
        return files.get(TEMPLATE_FILE, folder)

    def change(self, part: Part, named: Named) -> str | None:
        """Names the first file that is not what the run had."""
        stated, files = self.record.get(part), named.files(part)
        is_pinned = part == "model" and not files and not Path(named.model or "").is_dir() and "@" in str(named.model)
        if not stated or is_pinned:
            return None
        if part == "model":
            stated, files = {CONFIG: stated.get(CONFIG)}, {name: files[name] for name in files.keys() & {CONFIG}}
        elif part != "weights":  # for which config.json only names the class
            stated, files = ({name: some[name] for name in some if name != CONFIG} for some in (stated, files))
        found, name_in_use = digests(files), named.name_of(part)
        for name in sorted(stated.keys() | found.keys(), key=lambda name: (name not in VOCABULARIES, name)):
            if name not in found:
                return f"{name_in_use} is gone" if name == TEMPLATE_FILE else f"{name_in_use} has no {name} now"
            if found[name] != stated.get(name) and not (part == "model" and self._has_settings_of(files[name])):
                return f"{files[name]} is not the file that the run had"
        return None

    def _has_settings_of(self, config: Path) -> bool:
        copy = self.copy_of("model")
        return copy is not None and _settings(copy / CONFIG) == _settings(config)

    def model_change(self, named: Named) -> str | None:
        return self.change("model", named) or self.change("weights", named)

    def trusted(self, part: Part, named: Named) -> str | None:
        """Returns the name under which a part is as the run had it."""
        if copy := self.copy_of(part):
            return str(copy)
        if change := self.change(part, named):
            raise Refused(f"The run's {part} is lost: {change}, and its copy in {self.run.basis / part} is damaged.")
        return named.name_of(part)


def _settings(config: Path) -> object:
    try:
        return {
            name: value
            for name, value in json.loads(config.read_bytes()).items()
            if name not in _SAY_NOTHING_OF_THE_MODEL
        }
    except (ValueError, AttributeError):
        return None


def other_model(change: str, way: str = "name the place where they are in model.path") -> str:
    return f"This is not the model that the run was trained on: {change}. Put the run's files back, or {way}."

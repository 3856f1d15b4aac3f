"""A check for a job on Kubernetes. What this machine cannot see or tell is left to the job's own check."""

import glob
import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from trainyard.config.schema import Config
from trainyard.config.sections.cluster import REMOTE_KIND
from trainyard.config.yaml_file import read_yaml
from trainyard.errors import Refused
from trainyard.host.cluster import SUBMISSION_VARIABLE
from trainyard.host.hub import needs_token
from trainyard.host.objects import SCHEMES, VARIABLES, store_urls
from trainyard.plan.data import BUILT_IN_TEMPLATES, has_form_of_hub_model
from trainyard.resolver.draft import Draft
from trainyard.resolver.facts import Facts

# For each key that names files to read, the rule that misses them.
_READ_BY = {
    "data.path": "data-path",
    "data.dataset": "data-path",
    "data.eval_path": "held-out-data",
    "data.chat_template": "chat-template",
    "data.tokenizer": "tokenizer-path",
    "model.path": "model-path",
    "train.init_from": "init-from",
    "train.branch_from": "branch-from",
    "lora.init_from": "lora-init-from",
    "task.teacher": "teacher",
    "task.reward_model": "scoring-model",
}
_MAY_BE_ON_THE_HUB = ("model.path", "data.tokenizer", "data.dataset", "task.teacher", "task.reward_model")
_WRITTEN = ("run.dir", "data.cache_dir")
_ABOUT_THIS_MACHINE = frozenset({"run-folder", "data-cache", "hf-extra", "tracker-installed", "torch-build"})


def is_remote(draft: Draft) -> bool:
    return draft.facts.cluster.is_remote


def as_submitter(facts: Facts, config: Config) -> Facts:
    """Returns the facts as they count for a job that is yet to be submitted. In its pod they count as they are."""
    if config.cluster.kind != REMOTE_KIND or SUBMISSION_VARIABLE in os.environ:
        return facts
    patch, problem = _read_patch(config.cluster.pod_patch)
    unseen = [name for name, path in named_paths(config) if name in _READ_BY and not _exists(path)]
    problems = {"train.init_from": facts.init_from.problem, "train.branch_from": facts.run.branch_problem}
    problems |= {"data.path": facts.data.problem, "data.eval_path": facts.data.held_out_problem}
    unseen += [name for name in store_urls(config) if problems.get(name)]  # the pods may have other credentials
    if facts.run.store_problem and str(config.checkpoint.store).partition(":")[0] in SCHEMES:
        unseen.append("checkpoint.store")
    on_hub = {name: config[name] for name in _MAY_BE_ON_THE_HUB if config.has_effect(name) and config[name]}
    on_hub = {
        name: [one for one in _as_list(value) if one != "bytes" and not _is_path(name, one)]
        for name, value in on_hub.items()
    }
    for name, found in (("model.path", facts.model), ("data.tokenizer", facts.tokenizer)):
        if found and found.problem:  # a name that is misspelt looks private too
            on_hub.pop(name, None)
    cluster = replace(
        facts.cluster,
        is_remote=True,
        needs_memory_request=True,
        pod_patch=patch,
        problem=problem,
        unseen=tuple(dict.fromkeys(unseen)),
        gated=tuple(
            name for name, value in on_hub.items() if any(_needs_token(one, name == "data.dataset") for one in value)
        ),
        store_variables=tuple(sorted(name for name in os.environ if name.startswith(VARIABLES))),
    )
    return replace(facts, launching=False, cluster=cluster)


@cache
def _needs_token(name: str, is_dataset: bool) -> bool:
    return needs_token(name, "dataset" if is_dataset else "model")


def _read_patch(name: str | None) -> tuple[dict[str, Any], str | None]:
    try:
        return read_yaml(Path(os.path.expanduser(name))).content if name else {}, None  # noqa: PTH111 - Path may raise
    except Refused as error:
        return {}, str(error)


def _exists(path: str) -> bool:
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))  # noqa: PTH110, PTH207 - Path may raise


def named_paths(config: Config) -> Iterator[tuple[str, str]]:
    """Gives each path that the pods will open, with its key."""
    for name in (*_WRITTEN, *_READ_BY):
        value = config[name] if config.has_effect(name) else None
        for path in _as_list(value):
            if _is_path(name, path):
                yield name, path


def _as_list(value: str | Sequence[str] | None) -> Sequence[str]:
    return [value] if isinstance(value, str) else value or []


def _is_path(name: str, value: str) -> bool:
    may_be_on_hub = name in _MAY_BE_ON_THE_HUB or (name == "data.chat_template" and has_form_of_hub_model(value))
    if may_be_on_hub:
        return value.startswith(("/", ".", "~")) or value.count("/") > 1 or os.path.isdir(value)  # noqa: PTH112
    return "://" not in value and not (name == "data.chat_template" and value in BUILT_IN_TEMPLATES)


def rules_left_to_the_job(facts: Facts) -> frozenset[str]:
    if not facts.cluster.is_remote:
        return frozenset()
    missed_by = _READ_BY | {"checkpoint.store": "checkpoint-store"}
    return _ABOUT_THIS_MACHINE | {missed_by[name] for name in facts.cluster.unseen}


def lies_in(path: str, mount: str) -> bool:
    return PurePosixPath(posixpath.normpath(path)).is_relative_to(posixpath.normpath(mount))

"""A Hugging Face model or tokenizer: a folder, the local cache, or the hub's config.json."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainyard.config.schema import Config
from trainyard.config.yaml_file import read_text
from trainyard.errors import Refused
from trainyard.storage import memo_path, read_json_if_intact, remember

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json")
HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_REVISION = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95}){0,4}", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class Repository:
    folder: Path | None = None  # only for a folder of the user's
    config: dict[str, Any] = field(default_factory=dict)
    files: frozenset[str] = frozenset()  # of that folder
    problem: str | None = None
    unreachable: bool = False
    commit: str | None = None  # that a revision on the hub stands for


def split_revision(name: str) -> tuple[str, str | None]:
    """Splits NAME@REVISION. Any other name, and a folder with such a name, has no revision."""
    repository, _, revision = name.partition("@")
    if HUB_NAME.fullmatch(repository) and _REVISION.fullmatch(revision) and not Path(name).exists():
        return repository, revision
    return name, None


def pretrained_arguments(name: str) -> dict[str, Any]:
    """Returns those of transformers' from_pretrained. A revision stays at the commit that the cache has for it."""
    repository, revision = split_revision(name)
    snapshot = cached_snapshot(name, hub_cache(os.environ)) if revision else None
    return {
        "pretrained_model_name_or_path": os.path.expanduser(repository),  # noqa: PTH111 - Path raises for an unknown user
        "revision": snapshot.name if snapshot else revision,
        "trust_remote_code": False,
    }


def tokenizer_name(config: Config) -> str:
    if config.data.tokenizer or not config.model.path or config.model.is_custom:
        return config.data.tokenizer or "bytes"
    folder = os.path.expanduser(config.model.path)  # noqa: PTH111 - Path raises for an unknown user
    if os.path.isdir(folder) and not config.model.pretrained:  # noqa: PTH112 - Path raises for a long name
        return config.model.path if any(Path(folder, name).exists() for name in TOKENIZER_FILES) else "bytes"
    return config.model.repository or config.model.path


def gather_repository(name: str) -> Repository:
    try:
        folder = Path(name).expanduser()
        if folder.is_dir():
            files = frozenset(entry.name for entry in folder.iterdir())
            config = _read(folder / "config.json") if "config.json" in files else {}
            return Repository(folder=folder.absolute(), config=config, files=files)
        if folder.exists():
            return Repository(problem=f"{name} is a file. Name the folder that holds it.")
        if "@" in name and Path(name.rpartition("@")[0] or name).expanduser().is_dir():
            return Repository(
                problem=f"{name.rpartition('@')[0]} is a folder, which has no revisions. Unset model.revision."
            )
        if not HUB_NAME.fullmatch(split_revision(name)[0]):
            return Repository(problem=f"There is no folder {name}, and it is not a name on the hub.")
        return _from_hub(name)
    except (OSError, RuntimeError) as error:
        return Repository(problem=f"{name[:200]} cannot be read: {getattr(error, 'strerror', error)}.")
    except Refused as error:
        return Repository(problem=str(error))


def _read(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise Refused(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}.") from error
    if not isinstance(config, dict):
        raise Refused(f"{path}:1: a model config is a JSON object.")
    return config


def hub_cache(environment: Mapping[str, str]) -> Path:
    """Finds the cache as the hub's client does. Importing that takes longer than the whole check."""
    home = environment.get("HF_HOME") or f"{environment.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = environment.get("HF_HUB_CACHE") or environment.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(os.path.expanduser(cache)))  # noqa: PTH111 - Path raises for an unknown user


def cached_snapshot(name: str, cache: Path) -> Path | None:
    """Returns the folder of the revision that the cache knows by this name. It may hold only some of the files."""
    name, revision = split_revision(name)
    repository = cache / ("models--" + name.replace("/", "--"))
    if re.fullmatch("[0-9a-f]{40}", revision or ""):
        snapshot = repository / "snapshots" / str(revision)
        return snapshot if snapshot.is_dir() else None
    reference = repository / "refs" / (revision or "main")
    return repository / "snapshots" / reference.read_text().strip() if reference.is_file() else None


def cached_config(name: str) -> Path | None:
    snapshot = cached_snapshot(name, hub_cache(os.environ))
    return snapshot / "config.json" if snapshot and (snapshot / "config.json").is_file() else None


def _from_hub(name: str) -> Repository:
    if cached := cached_config(name):
        return Repository(config=_read(cached), commit=cached.parent.name)
    name, revision = split_revision(name)
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        return Repository(unreachable=True)
    try:
        file = Path(hf_hub_download(name, "config.json", revision=revision, etag_timeout=5))
        return Repository(config=_read(file), commit=file.parent.name)
    except errors.RevisionNotFoundError:
        return Repository(problem=f"{name} has no revision {revision}. Name a commit, tag or branch of it.")
    except errors.GatedRepoError:
        return Repository(problem=f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.")
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        return Repository(
            problem=f"There is no folder {name}, and the hub has no such model that you may read. "
            "Check the name, or run `hf auth login`."
        )
    except errors.RemoteEntryNotFoundError:
        return Repository()
    except Refused:
        raise
    except Exception:  # offline, or the client's own transport errors
        return Repository(unreachable=True)


def needs_token(name: str, kind: str) -> bool:
    """Says whether the hub refuses a "model" or a "dataset" to whoever has no token. False if it does not answer."""
    try:
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url
    except ImportError:
        return False
    file = "config.json" if kind == "model" else ".gitattributes"  # a gate lets the README through
    try:
        get_hf_file_metadata(hf_hub_url(split_revision(name)[0], file, repo_type=kind), token=False, timeout=5)
    except errors.RepositoryNotFoundError:  # which is what it says of a private one, and the base of a gate's error
        return True
    except Exception:  # offline, or the client's own transport errors
        return False
    return False


def dataset_commit(name: str, revision: str | None) -> str | None:
    """Returns the commit that the hub has for a data set now or, if it does not answer, the one that it last had."""
    if re.fullmatch("[0-9a-f]{40}", revision or ""):
        return revision
    memo = memo_path("commits", (name, revision))
    try:
        from huggingface_hub import HfApi

        commit = HfApi().dataset_info(name, revision=revision, timeout=5).sha
    except Exception:  # offline, or the client's own errors, which reading the data set explains
        return (read_json_if_intact(memo) or {}).get("commit")
    remember(memo, {"commit": commit})
    return commit

"""Brings models and tokenizers from the hub into its cache. What is there already needs no network."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainyard.errors import Refused
from trainyard.host.hub import cached_snapshot, split_revision
from trainyard.host.weight_files import holds_model, leading_file, no_weights, weights_in

# What an export copies as it is.
SERVING_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "LICENSE",
    "LICENSE.txt",
    "LICENSE.md",
    "NOTICE",
)
MODEL_FILES = ("config.json", "generation_config.json", *SERVING_FILES)
# What an export needs comes along with the tokenizer.
_TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
    "chat_template.json",
    *SERVING_FILES,
)
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
_MORE_VOCABULARIES = ("*.model", "tokenizer.model.v*", "*.tiktoken", "tekken.json")


def tokenizer_files(folder: Path) -> dict[str, Path]:
    """Returns those that transformers or a server may read the tokenizer from, by their names within the folder."""
    patterns = [name for name in (*_TOKENIZER_SETTINGS, *VOCABULARIES, *_MORE_VOCABULARIES) if name not in MODEL_FILES]
    files = sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {str(file.relative_to(folder)): file for file in files}


def download_model(name: str, cache: Path, with_weights: bool = True) -> Path:
    """Returns the model's folder in the cache. Of several formats of the weights, only one is fetched."""
    snapshot = cached_snapshot(name, cache)
    if snapshot and holds_model(snapshot, with_weights):
        return snapshot
    with _on_the_hub(name, cache) as published:
        leader = leading_file(published)
        if with_weights and leader is None:
            raise no_weights(name)
        folder = _fetch(name, cache, [*MODEL_FILES, leader] if leader and with_weights else MODEL_FILES)
        if with_weights:
            _fetch(name, cache, [str(file.relative_to(folder)) for file in weights_in(folder)])
    if not holds_model(folder, with_weights):
        raise Refused(f"{name} lacks a shard that its index names. Name a whole model in model.path.")
    return folder


def download_tokenizer(name: str, cache: Path) -> None:
    snapshot = cached_snapshot(name, cache)
    if snapshot and any((snapshot / file).is_file() for file in VOCABULARIES):
        return
    with _on_the_hub(name, cache):
        _fetch(name, cache, _TOKENIZER_SETTINGS)
        _fetch(name, cache, VOCABULARIES)  # last, so that a download that was cut short is not taken for a whole one


def _fetch(name: str, cache: Path, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(**_pinned(name, cache), cache_dir=cache, allow_patterns=list(patterns)))


def _pinned(name: str, cache: Path) -> dict[str, Any]:
    """All files must be of the commit whose config was checked, which is the one in the cache."""
    (repository, revision), snapshot = split_revision(name), cached_snapshot(name, cache)
    return {"repo_id": repository, "revision": snapshot.name if snapshot else revision}


@contextmanager
def _on_the_hub(name: str, cache: Path) -> Iterator[list[str]]:
    """Gives the names of the repository's files, and explains a failure of the hub."""
    try:
        from huggingface_hub import list_repo_files

        yield list_repo_files(**_pinned(name, cache))
    except Refused:
        raise
    except Exception as error:  # the client's own transport errors have no common base
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise Refused(
            f"The hub's cache in {cache} lacks files of {name}, and they could not be downloaded: {cause}. "
            f"Run `hf download {name}` where there is a network and room, or name a folder in model.path."
        ) from error

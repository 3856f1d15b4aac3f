"""Uploads an export to the hub."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from trainyard.errors import Refused, RunFailed, TrainyardError

# An earlier export's weights would be loaded in place of these, or beside them.
_REPLACED = ["model*.safetensors", "model.safetensors.index.json", "adapter_*", "config.json"]


@contextmanager
def _explained(kind: type[TrainyardError], doing: str, fix: str) -> Iterator[None]:
    try:
        yield
    except TrainyardError:
        raise
    except Exception as error:  # the library and its client have no common base for their errors
        raise kind(f"{doing}: {' '.join(str(error).split())[:400].rstrip('.')}. {fix}") from error


def open_repository(name: str, public: bool) -> str:
    """Makes it, before the export takes its time. Returns its whole name."""
    fix = "Check the name in --push, and log in with `hf auth login` and a token that may write."
    with _explained(Refused, f"{name} cannot be made on the hub", fix):
        api = HfApi()
        whole = api.create_repo(name, private=not public, exist_ok=True).repo_id
        is_private = api.model_info(whole).private
    if not (public or is_private):
        raise Refused(f"{whole} exists and is public. Add --public to publish there, or name another in --push.")
    if public and is_private:
        raise Refused(f"{whole} exists and is private. Leave out --public, or make it public on the hub.")
    return whole


def push(folder: Path, repository: str, step: int) -> str:
    """Returns the model's address."""
    api, again = HfApi(), shlex.join(["hf", "upload", repository, str(folder), "."])
    with _explained(RunFailed, f"The export in {folder} is whole, and its upload failed", f"To try again: {again}"):
        api.upload_folder(
            repo_id=repository, folder_path=folder, commit_message=f"Step {step}", delete_patterns=_REPLACED
        )
    return f"{api.endpoint}/{repository}"

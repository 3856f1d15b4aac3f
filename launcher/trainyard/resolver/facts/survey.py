"""Asks transformers about a model in another process, once for each config and set of versions."""

import hashlib
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainyard.plan.data_files import file_stamps
from trainyard.plan.shape import Shape
from trainyard.plan.splitting import Splitting
from trainyard.plan.survey import Survey
from trainyard.storage import cache_root, content_checksum, read_json_if_intact, write_json
from trainyard.versions import installed, recorded_versions

FORMAT = 4  # raise it when the same config would get another answer
SURVEYOR = (sys.executable, "-P", "-m", "trainyard_plugins.models.hf.survey")
MOST_SECONDS = 600


def gather_survey(config_json: str, least_vocab: int, weights: Path | None) -> Survey | None:
    """Returns None without transformers. `least_vocab` is what added tokens need, and `weights` a folder to look at."""
    if not installed("transformers"):
        return None
    asked = repr((FORMAT, config_json, least_vocab, _stamps(weights), recorded_versions()))
    path = cache_root() / "models" / f"{hashlib.sha256(asked.encode()).hexdigest()[:24]}.json"
    answer = read_json_if_intact(path) or {}
    checksum = answer.pop("checksum", None)
    if checksum != content_checksum(answer):
        try:
            answer = ask_transformers(config_json, least_vocab, weights)
        except (OSError, subprocess.SubprocessError, ValueError) as error:
            last_words = (getattr(error, "stderr", None) or str(error)).strip().rpartition("\n")[2]
            return Survey(untried=f"transformers could not be asked: {last_words[:200]}")
        with suppress(OSError):  # the cache only saves time
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, answer | {"checksum": content_checksum(answer)})
    shape, splitting = answer.pop("shape"), answer.pop("splitting")
    return Survey(**answer, shape=shape and Shape(**shape), splitting=splitting and Splitting.from_json(splitting))


def _stamps(folder: Path | None) -> object:
    files = sorted(file for file in folder.iterdir() if file.is_file()) if folder else []
    return file_stamps(files)


def ask_transformers(config_json: str, least_vocab: int, weights: Path | None) -> dict[str, Any]:
    if sys.stderr.isatty():
        print("Asking transformers about this model. The next check will know.", file=sys.stderr, flush=True)
    done = subprocess.run(
        [*SURVEYOR, str(least_vocab), str(weights or "")],
        input=config_json,
        capture_output=True,
        text=True,
        check=True,
        timeout=MOST_SECONDS,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"},
    )
    return json.loads(done.stdout.strip().rpartition("\n")[2])

"""Counts how many of a peer's example configs import, and what the others need.

python -m tools.count_imports axolotl/examples LLaMA-Factory/examples
"""

import re
import sys
from collections import Counter
from pathlib import Path

from trainyard.errors import Refused
from trainyard.importer import import_config

# Their config imports, and the check then refuses the model or the data.
_QUANTISED = re.compile(r"awq|gptq|aqlm|nvfp4", re.IGNORECASE)
_OF_SOUND = re.compile("audio", re.IGNORECASE)
_SEES_NO_IMAGES = re.compile(r"llama-3\.2|llama-4|gemma-3n", re.IGNORECASE)  # see docs/families.md


def need_of(path: Path) -> str | None:
    try:
        job = import_config(path)
    except Refused as error:
        return str(error).removeprefix(str(path))
    if _QUANTISED.search(job.values.get("model.path", "")):
        return "it needs a base that is quantised already"
    if job.values.get("model.train_vision") is not None:
        if _OF_SOUND.search(str(job.values.get("data.dataset"))):
            return "it needs sound"
        if _SEES_NO_IMAGES.search(job.values.get("model.path", "")):
            return "it needs a family that is not known to train on images"
    needs = [remark.message for remark in job.refusals]
    return min(needs, key=lambda need: need.startswith("nothing"), default=None)


def main() -> None:
    for folder in map(Path, sys.argv[1:]):
        jobs = [path for path in sorted(folder.rglob("*.y*ml")) if "learning_rate:" in path.read_text()]
        needs = Counter(map(need_of, jobs))
        print(f"{folder}: {needs.pop(None, 0)} of {len(jobs)} import")
        print(*(f"{count:5}  {need}" for need, count in needs.most_common()), sep="\n")


if __name__ == "__main__":
    main()

"""Counts how many of a peer's example configs import, and what the others need.

python -m tools.count_imports axolotl/examples LLaMA-Factory/examples
"""

import re
import sys
from collections import Counter
from pathlib import Path

from trainyard.errors import Refused
from trainyard.importer import import_config

# Their config imports, and the check then refuses the model.
_QUANTISED = re.compile(r"awq|gptq|aqlm|nvfp4", re.IGNORECASE)


def need_of(path: Path) -> str | None:
    try:
        job = import_config(path)
    except Refused as error:
        return str(error).removeprefix(str(path))
    if _QUANTISED.search(job.values.get("model.path", "")):
        return "it needs a base that is quantised already"
    needs = [remark.message for remark in job.refusals]
    return min(needs, key=lambda need: ("images" not in need, need.startswith("nothing")), default=None)


def main() -> None:
    for folder in map(Path, sys.argv[1:]):
        jobs = [path for path in sorted(folder.rglob("*.y*ml")) if "learning_rate:" in path.read_text()]
        needs = Counter(map(need_of, jobs))
        print(f"{folder}: {needs.pop(None, 0)} of {len(jobs)} import")
        print(*(f"{count:5}  {need}" for need, count in needs.most_common()), sep="\n")


if __name__ == "__main__":
    main()

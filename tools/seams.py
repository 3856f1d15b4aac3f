"""Holds what import-linter cannot: the words that some folders must not know, and no cycle among the modules."""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]
TASKS = r"dpo|grpo|distill\w*|teacher|rollouts?|rewards?|preferences?|pairs?|causal_lm|classification"
TASKS += r"|task\.(kind|has_score_head)"
SCHEDULERS = r"slurm|sbatch|squeue|kubernetes|kubectl|pods?"
UNKNOWN_TO = {
    TASKS: [f"plugins/trainyard_plugins/{name}" for name in ("training", "step", "engines")],
    SCHEDULERS: [f"launcher/trainyard/{name}" for name in ("cli", "launch", "sweeps", "jobs")],
}


def forbidden_words(root: Path) -> Iterator[str]:
    for words, folders in UNKNOWN_TO.items():
        pattern = re.compile(rf"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)
        for file in sorted(file for folder in folders for file in (root / folder).rglob("*.py")):
            for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1):
                if found := pattern.search(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", line)):
                    yield f"{file.relative_to(root)}:{number}: names {found[0]}. Reach it through its seam."


def import_cycles(*packages: str) -> Iterator[str]:
    """Imports inside functions count, and those for type checking do not."""
    graph = grimp.build_graph(*packages, exclude_type_checking_imports=True, cache_dir=None)
    try:
        TopologicalSorter({name: graph.find_modules_directly_imported_by(name) for name in graph.modules}).prepare()
    except CycleError as error:
        yield f"These modules import each other: {' <- '.join(error.args[1])}"


if __name__ == "__main__":
    sys.exit("\n".join([*forbidden_words(ROOT), *import_cycles("trainyard", "trainyard_plugins")]) or 0)

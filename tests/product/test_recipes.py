"""Every recipe passes the check, and trains in shrunken form."""

from pathlib import Path

import pytest

from tests.support.commands import succeeded, trainyard
from tests.support.vision import write_chats
from trainyard import check
from trainyard.config.tree import BUILT_IN
from trainyard.plan.data import SAMPLE

RECIPES = sorted(path.stem for path in (BUILT_IN / "experiment").glob("*.yaml"))
NEEDS_THE_HUB = {"laptop_finetune", "dpo", "qlora_24gb", "grpo", "distill", "images"}
# verify keeps tp as it is, and each rank is a process.
FEWER_RANKS = {
    "llama3_70b_64gpu": ["parallel.tp=2", "parallel.pp=2", "check.waive=[device-memory]"],
    "llama3_8b_128k": ["parallel.cp=2", "check.waive=[device-memory]"],
}
# The recipe's own model is a download of 15 GB.
SMALLER_MODEL = {"qlora_24gb": ["model.path=HuggingFaceTB/SmolLM2-135M-Instruct"]}


def own_data(name, folder):
    """The sample text has no pairs, and does not fill one long sequence."""
    if name == "dpo":
        return [f"data.path={Path(__file__).parents[1] / 'support/pairs.jsonl'}"]
    if name in ("grpo", "distill"):
        (folder / "sums.jsonl").write_text(
            "".join(f'{{"question": "{n}+1?", "answer": "{n + 1}"}}\n' for n in range(8))
        )
        return [f"data.path={folder / 'sums.jsonl'}"]
    if name == "images":
        return write_chats(folder, (1, 0))[1]
    if name != "llama3_8b_128k":
        return []
    (folder / "long.txt").write_text(SAMPLE.read_text() * 20)
    return ["data=text", f"data.path={folder / 'long.txt'}"]


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n in NEEDS_THE_HUB)) for n in RECIPES])
def test_it_passes_the_check(name, machine, tmp_path):
    report = check([f"experiment={name}", *own_data(name, tmp_path)])

    assert report.errors == []
    assert {finding.rule for finding in report.warnings} <= {"enough-data"}  # a real run brings its own data


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_it_trains_the_model_of_one_plain_process(name, tmp_path):
    one_sequence = ["batch.global_size=1", "data.seq_len=16"] * (name == "laptop_finetune")
    more = [*FEWER_RANKS.get(name, []), *SMALLER_MODEL.get(name, []), *own_data(name, tmp_path), *one_sequence]

    result = succeeded(trainyard("verify", f"experiment={name}", *more, cwd=tmp_path))

    assert "Yes: this trains" in result.stdout

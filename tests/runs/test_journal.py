"""The metrics of a long run are read from the end, or in parts, and never held whole."""

import json
import shutil
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.resolver.test_properties import seeded
from tests.sweeps.stored import FOLDER
from trainyard.launch.supervisor import loss_at
from trainyard.runs import journal
from trainyard.runs.folder import RunFolder

LINES = st.sampled_from(
    ['{"step": %d, "loss": 1}', '{"step": %d, "eval_loss": 2, "loss": null}', '{"step": %d, "lo', "%d"]
)


@settings(seeded, max_examples=100)
@given(st.lists(LINES, max_size=12), st.sampled_from(["", '{"step": 99}']), st.integers(1, 90), st.integers(0, 13))
def test_reading_from_the_end_agrees_with_reading_it_all(tmp_path, monkeypatch, lines, unfinished, block, step):
    monkeypatch.setattr(journal, "BLOCK_BYTES", block)
    path = tmp_path / "metrics.jsonl"
    path.write_text("".join(line % number + "\n" for number, line in enumerate(lines, 1)) + unfinished)
    records = journal.Tail(path).read()
    evaluated = [record for record in records if "eval_loss" in record]

    assert journal.last_with(path, "eval_loss") == (evaluated[-1] if evaluated else None)
    assert journal.record_of(path, step) == {record["step"]: record for record in records}.get(step)
    assert [record for part in journal.sample(path, "eval_loss", block, 12) for record in part] == evaluated
    journal.drop_after(path, step)
    journal.append(path, {"step": step + 1})
    assert journal.Tail(path).read() == [*(record for record in records if record["step"] <= step), {"step": step + 1}]


def test_status_and_a_resume_take_far_less_memory_than_the_metrics_have_bytes(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("trainyard.pages.document._library", str)  # which has one size for any run
    sweep, steps = shutil.copytree(FOLDER, tmp_path / "sweep"), 100_000
    run = RunFolder(sweep / "points/0d9f179a32")
    assert cli("status", sweep)[0] == 0  # its imports are not measured
    with run.metrics.open("w") as file:
        file.writelines(f'{{"step": {n}, "loss": {1 / n}, "note": "{"-" * 200}"}}\n' for n in range(1, steps + 1))

    tracemalloc.start()
    try:
        ranked = json.loads(cli("status", sweep, "--json")[1])
        alone = json.loads(cli("status", run.path, "--json")[1])
        saved_loss = loss_at(run, steps - 500)
        journal.drop_after(run.metrics, steps - 500)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < journal.size_of(run.metrics) / 10
    assert ranked["points"][0]["value"] == pytest.approx(sum(1 / (steps - back) for back in range(1000)) / 1000)
    assert alone["loss"] == pytest.approx(1 / steps)
    assert saved_loss == journal.last_with(run.metrics, "loss")["loss"] == 1 / (steps - 500)

"""Data prepared as `trainyard train` prepares it, and read back as a rank reads it."""

import json

import pytest

from trainyard.errors import Refused
from trainyard.launch.start import check_and_prepare
from trainyard.resolver.checker import Checker
from trainyard_plugins.data.corpus import Corpus
from trainyard_plugins.data.preview import preview

END = 256
IGNORED = -100
_CHECKER = Checker(launching=True)  # composing the config tree anew would be most of each test's time


def report_for(kind, path, *overrides, seq_len=16):
    _CHECKER.forget_facts()
    listed = f"[{','.join(map(str, path))}]" if isinstance(path, list) else f"'{path}'"
    return check_and_prepare(_CHECKER, [f"data={kind}", f"data.path={listed}", f"data.seq_len={seq_len}", *overrides])


def plan_of(kind, path, *overrides, seq_len=16):
    report = report_for(kind, path, *overrides, seq_len=seq_len)
    assert report.plan, [finding.message for finding in report.errors]
    return report.plan


def corpus_of(kind, path, *overrides, seq_len=16):
    return Corpus(plan_of(kind, path, *overrides, seq_len=seq_len))


def refusal(kind, path, *overrides, seq_len=16):
    """The one message that the user gets, from the check or from preparing."""
    try:
        report = report_for(kind, path, *overrides, seq_len=seq_len)
    except Refused as error:
        return str(error)
    if len(report.errors) != 1:
        pytest.fail(f"expected one error, got {[finding.message for finding in report.errors]}")
    return report.errors[0].message


def shown(kind, path, *overrides):
    """Returns each document with its learned text in [brackets], and the messages of the findings on the records."""
    report = report_for(kind, path, "data.packing=false", "batch.global_size=1", *overrides, seq_len=400)
    assert report.plan, [finding.message for finding in report.errors]
    documents = [runs for row in preview(report.plan, 99, False)["preview"] for runs in row["documents"]]
    texts = ["".join(f"[{run['text']}]" if run["counted"] else run["text"] for run in runs) for runs in documents]
    said = [finding.message for finding in report.findings if finding.keys[0].startswith("data.")]
    return [text.replace("<|endoftext|>", "$") for text in texts], "\n".join(said)


def everything(samples):
    return {name: tensor.numpy() for name, tensor in samples.batch(range(len(samples))).items()}


def learned(samples):
    labels = everything(samples)["labels"]
    return labels[labels != IGNORED].tolist()


def spelt(tokens):
    return b"".join(b"$" if token == END else bytes([token]) for token in tokens).decode()


def write_lines(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def chat(*turns):
    roles = ("user", "assistant") * len(turns)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]}


def each_in_a_file(folder, records):
    """A file has one form, and these have several."""
    return [write_lines(folder / f"form-{number}.jsonl", [record]) for number, record in enumerate(records)]

"""Describes prepared data in plain values: its counts, and some samples as text."""

import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from trainyard.host.hub import tokenizer_name
from trainyard.plan import Plan
from trainyard.plan.course import Phase
from trainyard.plan.data import SUMMARY, RecordCounts, shown_schemas
from trainyard.runs.skips import batch_number
from trainyard.storage import read_json
from trainyard_plugins.data.corpus import Corpus
from trainyard_plugins.data.notes import WHERE
from trainyard_plugins.data.order import Order
from trainyard_plugins.data.rows import COUNTED, PADDING, STARTS, TOKEN, Rows
from trainyard_plugins.data.tokenizers import Tokenizer, load_tokenizer

_REPEATED = re.compile(r"([<\[][^<>\[\]]+[>\]])\1{2,}")  # the tokens of an image


def preview(plan: Plan, samples: int, held_out: bool) -> dict[str, Any]:
    assert plan.data is not None
    folder, seq_len = Path(plan.data.folder), plan.config.data.seq_len
    summary = read_json(folder / SUMMARY)
    corpus = Corpus(plan)
    rows = corpus.held_out if held_out else corpus
    assert isinstance(rows, Rows)
    tokenizer = load_tokenizer(tokenizer_name(plan.config), plan.config.data.added_tokens)
    shown = min(samples, len(rows))
    indices = [rows.row_of(number * len(rows) // shown) for number in range(shown)]
    in_epoch = [samples_ for _, samples_ in summary["shares"]]
    if plan.course.phases:
        first = plan.course.phases[0]
        in_epoch = Phase(0, first.weights, [0] * len(first.weights)).places_at(plan.course.epoch or 0)
    sources = [
        {**counts, "rows": rows_, "samples": samples_}
        for counts, (rows_, _), samples_ in zip(summary["counts"], summary["shares"], in_epoch, strict=False)
    ]
    splits = {}
    for name in ("train", "held_out"):
        counts = summary[name]
        if counts["rows"]:
            splits[name] = {**counts, "packing_efficiency": counts["tokens"] / (counts["rows"] * seq_len)}
    return {
        "folder": str(folder),
        "digest": plan.data.digest,
        "seq_len": seq_len,
        "samples": sum(in_epoch),
        "is_sampled": bool(plan.data.stamps),
        "train": splits["train"],
        "held_out": splits.get("held_out"),
        "sources": sources,
        "schemas": shown_schemas(RecordCounts(**counts) for counts in summary["counts"]),
        "preview": [{"row": index, **_sample(rows, index, tokenizer, plan)} for index in indices],
    }


def preview_step(plan: Plan, step: int, skipped: Sequence[int]) -> dict[str, Any]:
    """Describes the samples that a step learns from, and those that rollbacks took out in its place."""
    corpus = Corpus(plan)
    order = Order(plan, len(corpus))
    tokenizer = load_tokenizer(tokenizer_name(plan.config), plan.config.data.added_tokens)

    def described(numbers: range) -> list[dict[str, Any]]:
        samples = []
        for index in (index for number in numbers for index in order.batch(number)):
            row = corpus.row_of(index)
            place = {"sample": index, "row": row, "source": corpus.source_of(index) + 1}
            samples.append(place | _sample(corpus, row, tokenizer, plan))
        return samples

    number = batch_number(step - 1, skipped)
    after_previous = batch_number(step - 2, skipped) + 1 if step > 1 else 0
    return {
        "step": step,
        "preview": described(range(number, number + 1)),
        "skipped": described(range(after_previous, number)),
    }


def _sample(rows: Rows, row: int, tokenizer: Tokenizer, plan: Plan) -> dict[str, Any]:
    words = rows.read([row])[0]
    real = words[(words & PADDING) == 0]
    documents = [part for part in np.split(real, np.flatnonzero(real & STARTS)) if len(part)]
    shown: dict[str, Any] = {
        "documents": [_runs(part, tokenizer) for part in documents],
        "padding": len(words) - len(real),
    }
    if plan.data and plan.data.images and (note := rows.parts[0].note(row)):
        shown["images"] = [[one.get("path", f"in {one['place']}") for one in some] for some in note[WHERE]]
        for run in (run for runs in shown["documents"] for run in runs if not run["counted"]):
            run["text"] = _REPEATED.sub(lambda found: f"{found[1]}*{len(found[0]) // len(found[1])}", run["text"])
    return shown | {"has_pairs": True} if plan.config.data.kind == "preference" else shown


def _runs(words: np.ndarray, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    runs = []
    for counted, run in groupby(words, lambda word: bool(word & COUNTED)):
        tokens = [int(word & TOKEN) for word in run]
        runs.append({"text": tokenizer.decode(tokens), "tokens": len(tokens), "counted": counted})
    return runs

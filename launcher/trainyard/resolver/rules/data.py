"""The data files."""

from collections.abc import Iterator

from trainyard.resolver.draft import Draft
from trainyard.resolver.facts.hub import TOKENIZER_FILES
from trainyard.resolver.findings import WARNING, Problem
from trainyard.resolver.rules.rule import rule


@rule("data-path", keys=("data.kind", "data.path"))
def data_path(draft: Draft) -> Iterator[Problem]:
    """The data must exist, be readable and hold something."""
    data, found = draft.config.data, draft.facts.data
    if data.kind == "sample" and data.path:
        yield Problem(
            "data=sample is the embedded text, and would ignore data.path.",
            [{"data": "text"}, {"~data.path": None}],
        )
    elif data.kind == "text" and data.path is None:
        yield Problem(f"data={data.kind} needs data.path: a file, or a folder of them.")
    elif found.problem:
        yield Problem(found.problem)
    elif data.path and found.total_bytes == 0:
        yield Problem(f"{draft.validated.shown('data.path')} is empty. Name a file or folder that holds text.")


@rule("tokenizer-path", keys=("data.tokenizer",))
def tokenizer_path(draft: Draft) -> Iterator[Problem]:
    """A tokenizer is `bytes`, a folder with tokenizer files, or a name that the hub knows."""
    found = draft.facts.tokenizer
    if found and found.problem and draft.config.data.tokenizer:
        yield Problem(found.problem)
    elif (
        found
        and found.folder
        and found.files.isdisjoint(TOKENIZER_FILES)
        and (draft.config.data.tokenizer or found.config)
    ):
        yield Problem(f"{found.folder} holds no tokenizer. Name one in data.tokenizer.", [{"data.tokenizer": "bytes"}])


@rule("enough-data", keys=("data.path", "data.seq_len", "batch.global_size"))
def enough_data(draft: Draft) -> Iterator[Problem]:
    """The data must fill one sequence. With less than one global batch, a step sees samples twice."""
    found, seq_len = draft.facts.data, draft.config.data.seq_len
    if found.total_bytes == 0:
        return
    # No tokenizer gives more tokens than bytes, plus one to end each file.
    tokens = found.total_bytes + len(found.files)
    samples = found.prepared.samples if found.prepared else (tokens - 1) // seq_len
    if samples == 0:
        yield Problem(f"The data does not fill one sequence of {seq_len} tokens. Add text, or lower data.seq_len.")
    elif samples < draft.global_size:
        yield Problem(
            f"The data gives {'' if found.prepared else 'at most '}{samples} sequence(s), "
            f"less than one global batch of {draft.global_size}.",
            severity=WARNING,
        )

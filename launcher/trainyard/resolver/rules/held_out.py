"""The data that is kept out of training."""

from collections.abc import Iterator

from trainyard.config.sections.data import Data
from trainyard.plan.data import Notice
from trainyard.plan.splits import TRAIN, named_splits
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import NOTE, WARNING, Problem
from trainyard.resolver.rules.data import has_overlong, why_no_sample
from trainyard.resolver.rules.records import noticed
from trainyard.resolver.rules.rule import rule


def _has_split_twice(data: Data) -> bool:
    return any(one.split == one.eval_split for one in map(data.of_source, range(data.source_count)))


@rule("held-out-data", keys=("data.eval_path", "data.eval_fraction"))
def held_out_data(draft: Draft) -> Iterator[Problem]:
    """Held-out data comes from files of its own or from a share of the training data, and fills a sequence."""
    data, found = draft.config.data, draft.facts.data
    prepared = found.prepared
    if found.held_out_problem:
        yield Problem(found.held_out_problem, keys=("data.eval_path",))
    elif data.dataset and data.eval_split and (data.eval_paths or data.eval_fraction or _has_split_twice(data)):
        yield Problem(
            "data.eval_split must differ from data.split, and be the only key that names held-out data.",
            [{"data.eval_fraction": 0}],
            ("data.eval_split", "data.split", "data.eval_path", "data.eval_fraction"),
        )
    elif found.held_out_files and data.eval_fraction:
        yield Problem("data.eval_path and data.eval_fraction both name held-out data.", [{"data.eval_fraction": 0}])
    elif data.holds_out and prepared and prepared.samples and not (prepared.held_out_samples or has_overlong(draft)):
        if data.eval_fraction:
            by_records = data.has_messages and data.isolate_held_out
            count = sum(counts.records for counts in found.counts) if by_records else prepared.samples
            yield Problem(
                f"A share of {data.eval_fraction:g} of {count} {'record' if by_records else 'sequence'}(s) "
                "leaves nothing to evaluate. "
                "Raise data.eval_fraction, or add data.",
                [{"data.eval_fraction": round(1 / count, 4)}] if count > 1 else [],
            )
        else:
            name = "data.eval_path" if data.eval_paths else "data.eval_split"
            yield Problem(f"{name} gives no sample. {why_no_sample(draft, -1)}")


@rule("folder-splits", keys=("data.path", "data.isolate_held_out"))
def folder_splits(draft: Draft) -> Iterator[Problem]:
    """Files that are named for validation or a test are not trained on. Beside no training split, that is in doubt."""
    found = draft.facts.data
    if not found.other_splits:
        return
    start = f"{len(found.other_splits)} file(s) are named for validation or a test, such as {found.other_splits[0]}"
    splits = named_splits((*found.files, *found.other_splits)).values()
    if TRAIN in splits or draft.was_set("data.isolate_held_out"):
        yield Problem(f"{start}, and are not trained on. data.eval_path evaluates on them.", severity=NOTE)
    else:
        yield Problem(
            f"{start}, and none for training. To evaluate on them, name them in data.eval_path. To train on them, "
            "list them in data.path. To leave them out, set data.isolate_held_out=true."
        )


@rule("held-out-copies", keys=("data.path", "data.eval_path"), severity=NOTE)
def held_out_copies(draft: Draft) -> Iterator[Problem]:
    """A record that is held out is not trained on, wherever else it stands."""
    for count, first in noticed(draft, Notice.HELD_OUT_COPY):
        yield Problem(f"{count} record(s) are held out too, and so are not trained on; the first is {first}.")
    for _, first in noticed(draft, Notice.ALL_HELD_OUT):
        yield Problem(
            f"Every record to train on is in the held-out data too, from the one {first} on. So nothing is held out, "
            "and eval_loss is a training loss. Use data.eval_fraction to split one file.",
            severity=WARNING,
        )

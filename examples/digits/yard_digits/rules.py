"""The check imports this module, so it keeps clear of torch."""

from collections.abc import Iterator

from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import Problem
from trainyard.resolver.rules.rule import rule

IMAGES = 1797


@rule("batch-within-digits", keys=("batch.global_size",))
def batch_within_digits(draft: Draft) -> Iterator[Problem]:
    """A batch larger than the data set holds some images twice."""
    if draft.global_size > IMAGES:
        yield Problem(f"There are only {IMAGES} images.", fixes=[{"batch.global_size": 96}])

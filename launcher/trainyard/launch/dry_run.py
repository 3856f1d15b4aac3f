"""The check as a user asks for it, which also reads the data where that is quick or nothing else can tell."""

from collections.abc import Sequence
from dataclasses import replace

from trainyard.errors import Refused
from trainyard.resolver.checker import Checker
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import ERROR, Finding
from trainyard.resolver.report import Report

QUICK_BYTES = 4 << 20
UNREAD = "records-unread"


def dry_run(checker: Checker, overrides: Sequence[str]) -> Report:
    report = checker.check(overrides)
    if not (report.ok and report.draft and _is_worth_preparing(report.draft)):
        return report
    from trainyard.launch.start import check_and_prepare  # which takes as long to import as the rest of a check

    try:
        return check_and_prepare(checker, overrides)
    except Refused as error:
        refusal = Finding(UNREAD, ERROR, str(error))
        others = [finding for finding in report.findings if finding.rule != UNREAD]
        return replace(report, findings=[refusal, *others], plan=None, left_to_user=[refusal])


def _is_worth_preparing(draft: Draft) -> bool:
    """A resume compares the tokens themselves, so once the files have changed only preparing them can tell."""
    data = draft.facts.data
    if not data.cache_folder or data.prepared or draft.facts.cluster.is_remote:
        return False
    if draft.facts.run.learning or data.shards or data.is_tokenised:  # the last two are not read through
        return True
    return draft.config.data.kind != "sample" and draft.tokenizer == "bytes" and data.total_bytes <= QUICK_BYTES

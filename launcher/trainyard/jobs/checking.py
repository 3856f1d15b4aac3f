"""The whole dry run: the check and, for a remote job, the word of its scheduler."""

from collections.abc import Sequence
from dataclasses import replace

from trainyard.config.sections.cluster import REMOTE_KIND
from trainyard.errors import Refused
from trainyard.launch.dry_run import dry_run
from trainyard.resolver.checker import Checker
from trainyard.resolver.findings import ERROR, NOTE, Finding
from trainyard.resolver.report import NOT_CHECKED, Report
from trainyard.resolver.submitter import is_remote

RULE = f"{REMOTE_KIND}-needs"


def check_job(checker: Checker, overrides: Sequence[str]) -> Report:
    report = dry_run(checker, overrides)
    if not (report.ok and report.draft and is_remote(report.draft)):
        return report
    from trainyard.jobs.handle import remote_scheduler  # which takes as long to import as the rest of a check

    try:
        unanswered = remote_scheduler().try_run(report)
    except Refused as error:
        refusal = Finding(RULE, ERROR, str(error))
        return replace(report, findings=[refusal, *report.findings], plan=None, left_to_user=[refusal])
    if unanswered:
        report.findings.append(Finding(RULE, NOTE, f"{NOT_CHECKED} that the cluster takes the job. {unanswered}"))
    return report

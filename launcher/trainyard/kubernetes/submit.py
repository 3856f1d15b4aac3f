"""Submits a run or a sweep as one job."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from trainyard.config.overrides import run_dir_override
from trainyard.config.settings import flatten
from trainyard.config.typed_secrets import refuse_secrets
from trainyard.config.yaml_file import read_text, read_yaml
from trainyard.errors import Refused
from trainyard.kubernetes.admission import admitted
from trainyard.kubernetes.client import HASTY_SECONDS, Client
from trainyard.kubernetes.handle import KubernetesJob
from trainyard.kubernetes.job_records import JobRecord, plain_path, write_job_record
from trainyard.kubernetes.job_status import JobStatus
from trainyard.kubernetes.kubectl import Kubectl
from trainyard.kubernetes.manifest import describe, job_name
from trainyard.kubernetes.request import NAME, Request, default_directory, job_request
from trainyard.kubernetes.submission import Submission
from trainyard.redaction import redact
from trainyard.resolver.checker import Checker
from trainyard.resolver.draft import Draft
from trainyard.resolver.report import Report
from trainyard.runs.folder import DEFAULT_PARENT as RUNS
from trainyard.runs.folder import unique_name
from trainyard.runs.signals import on_stop_signals
from trainyard.runs.submitted import own_code
from trainyard.sweeps.arrays import DEFAULT_CONCURRENCY
from trainyard.sweeps.folder import DEFAULT_PARENT
from trainyard.sweeps.points import SweepCheck

# The keys of a pod that no point can have to itself.
_SAME_FOR_ALL = (
    *("image", "context", "namespace", "volume", "mount_path", "python", "setup"),
    *("node_selector", "tolerations", "labels", "secrets", "pod_patch", "user", "network_policy"),
)


def _drafts(check: SweepCheck, checker: Checker) -> list[Draft]:
    space, overrides = check.space, [point.overrides for point in check.to_run]
    if check.settings.trials:  # a sample of the corners may miss a value, and with it a config file
        first = [check.to_run[0].values[axis.name] for axis in space.axes]
        for at, axis in enumerate(space.axes):
            overrides += [space.overrides_for([*first[:at], value, *first[at + 1 :]]) for value in axis.values]
    drafts = []
    for words in overrides:
        try:
            resolution = checker.resolve(words)
        except Refused:
            continue
        if not resolution.errors:
            drafts.append(resolution.draft)
    return drafts


def _request(check: SweepCheck, drafts: Sequence[Draft], new_name: str) -> Request:
    """Any team may get any point, so each pod asks for as much as the point that needs most."""
    directory = check.directory or default_directory(drafts[0].config, DEFAULT_PARENT, new_name)
    requests = [job_request(draft, directory) for draft in drafts]
    first, clusters = requests[0], [request.cluster for request in requests]
    for name in _SAME_FOR_ALL:
        if len({getattr(cluster, name) for cluster in clusters}) > 1:
            raise Refused(f"All points run in the same pods, so cluster.{name} cannot vary. Give it one value.")
    largest: dict[str, Any] = {
        name: max(getattr(cluster, name) or 0 for cluster in clusters) or getattr(first.cluster, name)
        for name in ("nodes", "cpus_per_rank", "memory_gib", "max_restarts", "pod_wait_seconds")
    }
    shared = set(first.environment.items()).intersection(*(request.environment.items() for request in requests))
    return replace(
        first,
        cluster=replace(first.cluster, **largest),
        gpus=max(request.gpus for request in requests),
        ranks=max(request.ranks for request in requests),
        memory_gib=max(request.memory_gib or 0 for request in requests) or None,
        save_seconds=max(request.save_seconds for request in requests),
        environment={name: value for name, value in first.environment.items() if (name, value) in shared},
        variables=tuple(sorted({name for request in requests for name in request.variables})),
        teams=min(check.settings.concurrency or DEFAULT_CONCURRENCY, check.settings.trials or len(check.to_run)),
    )


def describe_sweep(check: SweepCheck, checker: Checker) -> str:
    return redact(describe(_request(check, _drafts(check, checker), "new")))


def submit_sweep(check: SweepCheck, checker: Checker, stream: TextIO) -> KubernetesJob:
    drafts = _drafts(check, checker)
    return _submit(_request(check, drafts, unique_name()), checker, drafts, check.space.overrides, True, stream)


def submit_run(report: Report, checker: Checker, stream: TextIO) -> KubernetesJob:
    assert report.draft
    config = report.draft.config
    directory = config.run.dir or default_directory(config, RUNS, unique_name())
    return _submit(
        job_request(report.draft, plain_path(directory)), checker, [report.draft], report.overrides, False, stream
    )


def try_run(report: Report) -> str | None:
    """Raises Refused if the server would not take the job or its pods. Returns what kept it from being asked."""
    assert report.draft
    config = report.draft.config
    kubectl = Kubectl(config.cluster.context, config.cluster.namespace, HASTY_SECONDS)
    request = job_request(report.draft, plain_path(config.run.dir or default_directory(config, RUNS, "new")))
    try:
        if not kubectl.knows_a_cluster():
            return None
        kubectl.run("get", "--raw=/version", "--request-timeout=5s")
    except Refused as error:
        return str(error)
    admitted(kubectl, request, f"{job_name(request.directory)}-new", lambda warning: None)
    return None


def _without_secrets(file: Path) -> str:
    """A file travels whole, with its comments and the values that an override replaces."""
    refuse_secrets((name, value, file) for name, value in flatten(read_yaml(file).content))
    text = read_text(file)
    refuse_secrets(("A comment", line, f"{file}:{number}") for number, line in enumerate(text.splitlines(), 1))
    return text


def _submit(
    request: Request, checker: Checker, drafts: Sequence[Draft], overrides: Sequence[str], is_sweep: bool, out: TextIO
) -> KubernetesJob:
    print(f"{'sweep' if is_sweep else 'run':10} {request.directory}\n", file=out, flush=True)
    config, tree = drafts[0].config, checker.composer.tree
    settled = [] if config.run.dir else [run_dir_override(request.directory)]
    if {(draft.config.cluster.device, draft.device) for draft in drafts} == {("auto", drafts[0].device)}:
        settled.append(f"cluster.device={drafts[0].device}")  # the pod must not decide otherwise than its request
    submission = Submission(
        launch=secrets.token_hex(6),
        directory=request.directory,
        is_sweep=is_sweep,
        nodes=request.cluster.nodes,
        overrides=[*overrides, *settled],
        config_dirs=[plain_path(folder) for folder in tree.folders[:-1]],
        config_name=tree.primary,
        files={plain_path(file): _without_secrets(file) for file in tree.users_files()},
        now=checker.composer.now.isoformat(),
        variables=list(request.variables),
        code=own_code(),
    )
    client = Client(config.cluster.context, config.cluster.namespace)
    with on_stop_signals(lambda _: None):  # a job that is half submitted would never start
        job = client.submit(request, submission, lambda line: print(f"warning: {redact(line)}", file=out))
        record = JobRecord(cluster=config.cluster.kind, context=client.context, namespace=client.namespace)
        with suppress(OSError):  # the job is then found in the current context, or with --context and --namespace
            write_job_record(request.directory, record)
        print(f"Submitted {NAME} job {job}.", file=out, flush=True)
    seen = JobStatus(job=job, launch=submission.launch, is_sweep=is_sweep, state="queued")
    return KubernetesJob(request.directory, record, client, seen, {})

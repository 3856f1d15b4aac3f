"""What each pod of a Kubernetes Job does. The first of each team leads, and the others run agents for it."""

import os
import tempfile
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path

from trainyard.config.sections.cluster import REMOTE_KIND
from trainyard.config.validate import validate
from trainyard.errors import Refused, TrainyardError
from trainyard.kubernetes.manifest import NAMESPACE_VARIABLE, POD_WAIT_VARIABLE, job_name
from trainyard.kubernetes.pod.run import Pod, lead_run
from trainyard.kubernetes.pod.sweep import lead_sweep
from trainyard.kubernetes.pod.team import Leader, TeamStore, serve
from trainyard.kubernetes.relay import Relay
from trainyard.kubernetes.request import EVICTED, NAME, is_written_out
from trainyard.kubernetes.submission import Submission, launch_folder
from trainyard.redaction import keep_secret
from trainyard.resolver.checker import Checker
from trainyard.runs.folder import QueuedJob
from trainyard.runs.submitted import own_code
from trainyard.storage import NO_ROOM
from trainyard.sweeps.grammar import read_space


def work(signals: list[int]) -> int:
    """Returns the pod's exit code."""
    try:
        submission = Submission.from_environment()
    except Refused as error:
        print(f"error: {error}", flush=True)
        return error.exit_code
    for variable in submission.variables:
        keep_secret(variable)
    index, shared = int(os.environ["JOB_COMPLETION_INDEX"]), launch_folder(submission.directory, submission.launch)
    team, node = divmod(index, submission.nodes)
    with Relay(shared / f"report-{index}.json") as relay:
        try:
            store = TeamStore(shared / f"team-{team}", float(os.environ.get(POD_WAIT_VARIABLE, "inf")))
            if node:
                return serve(store, node, signals, partial(relay.watch, node=node), is_needed=not submission.is_sweep)
            with store.lock(0):
                return _lead(submission, team, store, relay, signals)
        except OSError as error:
            advice = (
                f"The pods, as user {os.getuid()}, must be able to write to the volume. Name its owner in cluster.user."
            )
            advice = "Free some space on the volume." if error.errno in NO_ROOM else advice
            return _fail(Refused(f"{error.filename or submission.directory}: {error.strerror}. {advice}"), relay)
        except TrainyardError as error:
            return _fail(error, relay)


def _lead(submission: Submission, team: int, store: TeamStore, relay: Relay, signals: list[int]) -> int:
    if submission.code != own_code():
        relay.say("warning: the image holds another version of Trainyard than the machine that submitted this job.")
    with tempfile.TemporaryDirectory(prefix="conf-") as root:
        checker = Checker(submission.unpack(Path(root)), submission.config_name, launching=True)
        checker.composer.now = datetime.fromisoformat(submission.now)
        _export_references(submission, checker)
        job = QueuedJob(REMOTE_KIND, f"{os.environ[NAMESPACE_VARIABLE]}/{job_name(submission.directory)}")
        leader = Leader(NAME, store)
        pod = Pod(
            submission=submission, job=job, team=team, leader=leader, checker=checker, relay=relay, signals=signals
        )
        exit_code = lead_sweep(pod) if submission.is_sweep else lead_run(pod)
    if exit_code != EVICTED:
        with suppress(OSError):
            leader.dismiss()
    return exit_code


def _export_references(submission: Submission, checker: Checker) -> None:
    """Sets the variables of cluster.env that the manifest leaves out. The check of a gated model needs its token."""
    space = read_space(submission.overrides, checker.composer)
    validated = validate(checker.composer.compose(space.overrides_for(next(space.combinations())))[0])
    written = validated.references.get("cluster.env", {})
    for name, value in validated.config.cluster.env.items():
        # A variable that the config reads stays, or the config would read its own result.
        if not is_written_out(name, written) and name not in submission.variables:
            os.environ[name] = value


def _fail(error: TrainyardError, relay: Relay) -> int:
    """The exit code fails the Job, which ends the other pods."""
    relay.say(f"error: {error}")
    relay.reporter = lambda: {"error": str(error)}
    return error.exit_code

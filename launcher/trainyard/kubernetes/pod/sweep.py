"""A sweep in one remote job. Each team of pods takes the next point from the sweep's folder until none is left."""

import math
import time
from dataclasses import asdict, dataclass, replace

from trainyard.errors import Refused
from trainyard.kubernetes.pod.run import Pod, train_with_team
from trainyard.kubernetes.request import EVICTED
from trainyard.launch.batch_job import HANDOVER_SECONDS
from trainyard.launch.start import queue_in_folder
from trainyard.runs.arrivals import read_afresh
from trainyard.runs.folder import RunFolder
from trainyard.runs.lock import FolderLock
from trainyard.storage import write_json
from trainyard.sweeps.folder import SweepFolder
from trainyard.sweeps.points import check_sweep
from trainyard.sweeps.policy import Policy
from trainyard.sweeps.results import collect
from trainyard.sweeps.setting_up import prepare, record_of, refuse_if_in_use
from trainyard.sweeps.tables import check_text, write_results

POLL_SECONDS = 0.5


@dataclass
class _Work:
    waiting: list[str]
    taken: dict[str, str]  # by team; the pod that replaces its leader goes on with that point

    @property
    def is_empty(self) -> bool:
        return not (self.waiting or self.taken)


def lead_sweep(pod: Pod) -> int:
    """Returns the pod's exit code. A point's failure is not the pod's, which would end the other teams."""
    pool = _Pool(pod)
    with pod.leaving_on_signals(), FolderLock(pool.lock, math.inf):
        if not pool.file.exists():
            pool.set_up()
    folder = pool.folder
    pod.relay.reporter = lambda: {"sweep": collect(folder).to_json()}
    with FolderLock(folder.workers / f"team-{pod.team}", HANDOVER_SECONDS):
        has_ended = pool.work(Policy(folder, folder.read(), pod.checker))
    result = collect(folder)
    if not result.under_way:
        write_results(result, folder)
    return 0 if has_ended else EVICTED


class _Pool:
    def __init__(self, pod: Pod) -> None:
        self.pod, self.folder, self.team = pod, SweepFolder(pod.submission.directory), str(pod.team)
        self.file, self.lock = pod.shared / "work.json", pod.shared / "work.lock"

    def set_up(self) -> None:
        folder, checker = self.folder, self.pod.checker
        check = check_sweep(checker, self.pod.submission.overrides)
        text = check_text(check, checker)
        if not check.ok:
            raise Refused(f"The job's own check refused every point.\n\n{text}")
        self.pod.relay.say(f"{text}\n")
        record = replace(record_of(check, checker), config_dirs=self.pod.submission.config_dirs)
        prepare(check, checker, folder, record)
        with FolderLock(folder.lock):
            refuse_if_in_use(folder)
            names = Policy(folder, record, checker).begin(check.settings, [])
            self.pod.forget_earlier_jobs()
            RunFolder(folder.path).write_job(self.pod.job)
            (self.pod.shared / "begun").touch()
            self._write(_Work(names, {}))

    def _read(self) -> _Work:
        return _Work(**read_afresh(self.file))

    def _write(self, work: _Work) -> None:
        write_json(self.file, asdict(work))

    def work(self, policy: Policy) -> bool:
        """Returns False if this pod has to leave while it is still needed."""
        name = self._read().taken.get(self.team)
        if not name:
            # A team that is not whole takes no point: its last pod may find room only once the others have ended.
            self.pod.leader.assemble(
                self.pod.submission.nodes,
                lambda: bool(self.pod.signals) or self._read().is_empty,
                self._has_team_at_work,
            )
            name = self._next(policy)
        while name:
            if not self._train(policy, name):
                return False
            policy.point_ended(name, self.folder.point(name).read_status()["state"])
            name = self._next(policy)
        return not self.pod.signals

    def _train(self, policy: Policy, name: str) -> bool:
        run = self.folder.point(name)
        try:
            if run.read_status().get("state", "prepared") == "prepared":
                point, plan = policy.plan(name)
                self.pod.relay.say(f"{name}  started   {' '.join(point.changes)}")
                with FolderLock(run.lock):
                    queue_in_folder(plan, run)
            return train_with_team(self.pod, run)
        except Refused as error:
            run.path.mkdir(parents=True, exist_ok=True)
            run.write_status("failed", str(error), exit_code=error.exit_code)
            return True

    def _next(self, policy: Policy) -> str | None:
        """Gives up the team's point and takes another. Between rungs it waits, if the next has work for this team."""
        while True:
            with FolderLock(self.lock, math.inf):
                work, goes_on = self._read(), not self.pod.signals and policy.may_start()
                work.taken.pop(self.team, None)
                if goes_on and work.is_empty:
                    work.waiting = policy.next_rung()
                    policy.mark_as_waiting(work.waiting)
                if goes_on and work.waiting:
                    work.taken[self.team] = work.waiting.pop(0)
                self._write(work)
                halving = policy.halving
            if self.team in work.taken:
                return work.taken[self.team]
            if not (goes_on and work.taken and halving and self.pod.team < halving.places_at_next_rung):
                return None
            self._wait_for_others(work)

    def _is_at_work(self, team: str) -> bool:
        return FolderLock(self.folder.workers / f"team-{team}").owner(wait=False) is not None

    def _has_team_at_work(self) -> bool:
        return any(map(self._is_at_work, self._read().taken))

    def _wait_for_others(self, work: _Work) -> None:
        store, since = self.pod.leader.store, time.monotonic()
        while self._read() == work and not self.pod.signals:
            since = time.monotonic() if self._has_team_at_work() else since
            if time.monotonic() - since > store.wait_seconds:
                raise store.missing(f"The first pod of team {min(work.taken)}")
            time.sleep(POLL_SECONDS)

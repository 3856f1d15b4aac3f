"""The pods that train one run at a time. They outlast an attempt, and talk only through the shared volume.

The first is the leader. It posts a call for each attempt, and each member then runs one agent. A member that is
evicted asks the ranks to save and leaves, and the leader waits for its replacement. No pod waits for ever, as it holds
GPUs: Kubernetes does not replace one whose node has only gone silent.
"""

import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from trainyard.clusters import Job
from trainyard.clusters.agents import GRACE_SECONDS, Agents, Carrier, agent_command, run_agents
from trainyard.errors import RunFailed
from trainyard.kubernetes.request import EVICTED
from trainyard.plan import Plan
from trainyard.runs.arrivals import new_start, read_afresh
from trainyard.runs.failures import Blame, record_failure
from trainyard.runs.folder import RunFolder
from trainyard.runs.lock import FolderLock
from trainyard.storage import write_json

POLL_SECONDS = 0.25
HANDOVER_SECONDS = 120


def _run_agent(plan: Plan, run: RunFolder, start: str, node: int) -> AbstractContextManager[Agents]:
    agent = Carrier(
        name=f"The agent of node {node}",
        nodes=[node],
        command=agent_command(sys.executable, run, start),
        environment={**plan.config.cluster.env, "TRAINYARD_NODE": str(node)},
    )
    return run_agents(run, start, [agent])


class TeamStore:
    """A team's files: the leader's call, and each member's note and lock."""

    def __init__(self, path: Path, wait_seconds: float) -> None:
        self.path, self.wait_seconds = path, wait_seconds
        path.mkdir(parents=True, exist_ok=True)

    def call(self) -> dict[str, Any]:
        return read_afresh(self.path / "call.json")

    def post(self, **call: Any) -> None:
        write_json(self.path / "call.json", call)

    def note(self, node: int) -> dict[str, Any]:
        return read_afresh(self.path / f"member-{node}.json")

    def write_note(self, node: int, **note: Any) -> None:
        write_json(self.path / f"member-{node}.json", note)

    def lock(self, node: int) -> FolderLock:
        return FolderLock(self.path / f"member-{node}.lock", HANDOVER_SECONDS)

    def is_alive(self, node: int) -> bool:
        return self.lock(node).owner(wait=False) is not None

    def missing(self, which: str) -> RunFailed:
        return RunFailed(
            f"{which} has been missing for the {self.wait_seconds:g} s of cluster.pod_wait_seconds, so the job "
            "ends and frees its GPUs. Its node may be gone, or the cluster full. The same command again goes on from "
            "the last checkpoint."
        )


class Leader:
    def __init__(self, name: str, store: TeamStore) -> None:
        """`name` is the scheduler's."""
        self.name, self.store = name, store
        self.members: dict[int, str] = {}  # by node, the mark of the process that stands there

    def assemble(self, nodes: int, gives_up: Callable[[], bool], has_time: Callable[[], bool] = bool) -> None:
        """Waits until each member is there and idle. The wait does not count while `has_time`."""
        self.store.post()  # the agents of a leader that was killed end now
        since = time.monotonic()
        while not gives_up():
            notes = {node: self.store.note(node) for node in range(1, nodes)}
            absent = [node for node in notes if notes[node].get("state") != "idle" or not self.store.is_alive(node)]
            if not absent:
                self.members = {node: note["mark"] for node, note in notes.items()}
                return
            since = time.monotonic() if has_time() else since
            if time.monotonic() - since > self.store.wait_seconds:
                raise self.store.missing(f"The pod of node {absent[0]}")
            time.sleep(POLL_SECONDS)

    @contextmanager
    def start(self, plan: Plan, folder: RunFolder) -> Iterator[Job]:
        start = new_start(folder)
        self.store.post(folder=str(folder.path), start=start, nodes=plan.config.cluster.nodes)
        try:
            with _run_agent(plan, folder, start, 0) as own:
                yield _Attempt(self, own)
        finally:
            with suppress(OSError):
                self.store.post()

    def requeue(self) -> None:
        """The pods stay, and the leader calls them again."""

    def dismiss(self) -> None:
        self.store.post(dismissed=True)


class _Attempt:
    def __init__(self, leader: Leader, own: Agents) -> None:
        self.store, self.members, self.own = leader.store, leader.members, own
        self.codes: dict[int, int] = {}
        self._looked_at = 0.0
        self._failed_at: float | None = None

    def poll(self) -> int | None:
        own = self.own.poll()
        if time.monotonic() - self._looked_at > POLL_SECONDS:
            self._looked_at = time.monotonic()
            for node in self.members.keys() - self.codes.keys():
                self._look_at(node)
        if EVICTED in self.codes.values():  # before its agent began, so nothing is lost
            return 0
        have_ended = own is not None and len(self.codes) == len(self.members)
        failure = own or max(self.codes.values(), default=0)
        if failure:
            self._failed_at = self._failed_at or time.monotonic()
            return failure if have_ended or time.monotonic() - self._failed_at > GRACE_SECONDS else None
        return 0 if have_ended else None

    def _look_at(self, node: int) -> None:
        is_alive, note = self.store.is_alive(node), self.store.note(node)  # the note is written before the lock goes
        is_same = note.get("mark") == self.members[node]
        if is_same and note.get("ended") == self.own.start:
            self.codes[node] = note["code"]
        elif is_same and note["state"] == "left":
            self.codes[node] = EVICTED
        elif not (is_same and is_alive):
            self.codes[node] = 1
            record_failure(self.own.folder, f"start-{node}", Blame.DIED, f"The pod of node {node} was lost.")


def serve(
    store: TeamStore, node: int, signals: list[int], on_call: Callable[[RunFolder, Plan], None], is_needed: bool
) -> int:
    """Runs an agent for each call until the team is dismissed. Returns the member's exit code.

    A team that not `is_needed` does not fail the job if its leader never comes, as the others do its work.
    """
    mark, led_at = secrets.token_hex(8), time.monotonic()
    last: dict[str, Any] = {"ended": store.call().get("start"), "code": 1}  # that call was for the member before
    with store.lock(node):
        store.write_note(node, mark=mark, state="idle", **last)
        while not store.call().get("dismissed"):
            call = store.call()
            if signals:
                store.write_note(node, mark=mark, state="left", **last)
                return EVICTED
            if store.is_alive(0):
                led_at, is_needed = time.monotonic(), True
            elif time.monotonic() - led_at > store.wait_seconds:
                if is_needed:
                    raise store.missing("The pod of node 0")
                return 0
            if call.get("start") not in (None, last["ended"]) and node < call["nodes"]:
                store.write_note(node, mark=mark, state="busy")
                run = RunFolder(call["folder"])
                plan = Plan.load(run.plan)
                on_call(run, plan)
                last = {"ended": call["start"], "code": _answer(store, plan, run, call["start"], node, signals)}
                store.write_note(node, mark=mark, state="left" if signals else "idle", **last)
                led_at = time.monotonic()
            else:
                time.sleep(POLL_SECONDS)
    return 0


def _answer(store: TeamStore, plan: Plan, run: RunFolder, start: str, node: int, signals: list[int]) -> int:
    with _run_agent(plan, run, start, node) as agent:
        while store.call().get("start") == start and store.is_alive(0):
            code = agent.poll()
            if code is not None:
                return code and 1
            if signals:
                run.stop_request.touch()
            time.sleep(POLL_SECONDS)
    return 1

"""One owner for a folder, on file systems that have no working flock too.

Each owner creates the next numbered file, which only one contender can do, and touches it while
it lives. On its own machine a dead owner is recognised at once, and elsewhere by its silence.
"""

import json
import math
import os
import socket
import sys
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from trainyard.errors import Refused
from trainyard.timers import timer

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = timer("LOCK_SILENCE", 120)  # NFS repeats a request after 60 s, and its server may pause for 90
SLOW_DISK = 4  # an owner's touch may take so many times as long as one's own
MOST_PENDING_BEATS = 4


def _machine() -> str:
    """Identifies where process ids mean the same. A host name would not, as containers can share one."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()


def _started(pid: int) -> float | None:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return process.create_time() - psutil.boot_time()  # unlike either, it survives a clock step
    return None


def this_process() -> dict[str, Any]:
    return {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid(), "started": _started(os.getpid())}


def is_alive_here(owner: dict[str, Any]) -> bool | None:
    """Returns None for a process on another machine."""
    if owner["machine"] != _machine():
        return None
    started = _started(owner["pid"])
    return started is not None and abs(started - owner["started"]) < 2


def silence_notice(owner: dict[str, Any], owned: object, seconds: float) -> str:
    return f"Process {owner['pid']} on {owner['host']} has {owned}, but is silent. Waiting {seconds:.0f} s for it."


class FolderLock:
    def __init__(self, directory: Path, patience_seconds: float = 0) -> None:
        """`patience_seconds` is how long to wait for a live owner to leave."""
        self.directory, self.patience_seconds = directory, patience_seconds
        self._number = 0
        self._released = threading.Event()

    def _newest(self) -> int:
        return max((int(path.name) for path in self.directory.glob("[0-9]*") if path.name.isdigit()), default=0)

    def owner(self, wait: bool = True) -> dict[str, Any] | None:
        """Returns the live owner. Without `wait`, one on another machine counts as live until it is long silent."""
        return self._owner_of(self._newest(), wait)

    def _owner_of(self, number: int, wait: bool) -> dict[str, Any] | None:
        path = self.directory / str(number)
        try:
            owner = json.loads(path.read_text())
            is_alive = is_alive_here(owner)
            return owner if (self._beats(path, owner, wait) if is_alive is None else is_alive) else None
        except (FileNotFoundError, ValueError, KeyError):  # released, or never taken
            return None

    def _beats(self, path: Path, owner: dict[str, Any], wait: bool) -> bool:
        first_beat, allowed, tell_at = _modified(path), float(SILENCE_SECONDS), time.monotonic() + 5 * HEARTBEAT_SECONDS
        while path.stat().st_size:  # or it was released meanwhile
            asked = time.monotonic()
            now, beat = self._now(), _modified(path)
            allowed = max(allowed, SLOW_DISK * (time.monotonic() - asked))
            if now - beat >= allowed:
                return False
            if beat != first_beat or not wait:
                return True
            if asked > tell_at:
                tell_at = math.inf
                print(silence_notice(owner, self.directory.parent, allowed - (now - beat)), file=sys.stderr, flush=True)
            time.sleep(HEARTBEAT_SECONDS / 4)
        return False

    def _now(self) -> float:
        """Reads the file server's clock, which stamps the heartbeats too."""
        probe = self.directory / "clock"
        try:
            probe.write_bytes(b".")
            return _modified(probe)
        except OSError:
            return time.time()

    def __enter__(self) -> Self:
        self.directory.mkdir(parents=True, exist_ok=True)
        draft = self.directory / f"draft-{uuid.uuid4().hex}"
        deadline = time.monotonic() + self.patience_seconds
        try:
            while not self._number:
                newest = self._newest()
                if owner := self._owner_of(newest, wait=True):
                    if time.monotonic() < deadline:
                        time.sleep(HEARTBEAT_SECONDS / 4)
                        continue
                    raise Refused(
                        f"{self.directory.parent} is in use by process {owner['pid']} on {owner['host']}. "
                        "Wait for it, stop it with `trainyard cancel`, or name another folder in run.dir."
                    )
                draft.write_text(json.dumps({"version": 1, **this_process()}))
                with suppress(FileExistsError):
                    _create_whole(draft, self.directory / str(newest + 1))
                    self._number = newest + 1
        finally:
            draft.unlink(missing_ok=True)
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def _beat(self) -> None:
        """Each touch has a thread, so that one which the disk holds up does not hold up the next."""
        pending: list[threading.Thread] = []
        while not self._released.wait(HEARTBEAT_SECONDS):
            pending = list(filter(threading.Thread.is_alive, pending))
            if len(pending) < MOST_PENDING_BEATS:
                pending.append(threading.Thread(target=self._touch, daemon=True))
                with suppress(RuntimeError):  # Python is shutting down
                    pending[-1].start()

    def _touch(self) -> None:
        path = self.directory / str(self._number)
        try:
            os.utime(path)
        except OSError:  # some file systems set a time only when the file is written
            with suppress(OSError), path.open("r+b") as file:
                file.write(b"{")

    @property
    def lost(self) -> bool:
        """Says whether another launch took the folder over while this one was frozen."""
        return (self.directory / str(self._number + 1)).exists()

    def __exit__(self, *_: object) -> None:
        self._released.set()
        with suppress(OSError):  # emptied, not removed: numbers must never be used twice
            os.truncate(self.directory / str(self._number), 0)


def _modified(path: Path) -> float:
    with path.open("rb") as file:  # opening makes NFS ask the server
        return os.fstat(file.fileno()).st_mtime


def _create_whole(draft: Path, target: Path) -> None:
    try:
        os.link(draft, target)
    except FileExistsError:
        raise
    except OSError:  # no hard links here
        with target.open("x") as file:
            file.write(draft.read_text())

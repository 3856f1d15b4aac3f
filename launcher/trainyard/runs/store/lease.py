"""One writer for a store. Its lease is an object that changes only by conditional writes, and often while it lives."""

import json
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Self

from trainyard.errors import Refused, RunFailed
from trainyard.host.objects import ObjectStore, StoreError
from trainyard.runs.folder import RunFolder
from trainyard.runs.lock import SILENCE_SECONDS, is_alive_here, silence_notice, this_process
from trainyard.runs.store.contents import LEASE
from trainyard.storage import json_text, read_json_if_intact, write_json
from trainyard.timers import timer

BEAT_SECONDS = timer("STORE_BEAT", 5)
WATCHED_BEATS = 4  # after an outage every lease is old, also one whose owner lives


class _Seen(NamedTuple):
    owner: dict[str, Any]  # empty once it is released
    age: float
    version: Any


class Lease:
    def __init__(self, url: str, folder: RunFolder, say: Callable[[str], None] = print) -> None:
        """The caller owns `folder`, so whoever held the lease for it before is gone."""
        self.store, self.say = ObjectStore(url, in_haste=True), say
        self.name = uuid.uuid4().hex[:8]  # of this launch, in those of its files
        self.is_lost = False
        self._owner = {**this_process(), "folder": _mark_of(folder), "launch": self.name}
        self._version: Any = None
        self._turn, self._released = threading.Lock(), threading.Event()

    def _look(self) -> _Seen:
        found = self.store.read(LEASE)
        if found is None:
            return _Seen({}, 0, None)
        content, listed, version = found
        try:
            owner = json.loads(content)["owner"]
        except (ValueError, KeyError, TypeError) as error:
            raise StoreError(self.store.url, f"its {LEASE} is not ours", "Name another prefix.") from error
        return _Seen(owner, time.time() - listed.modified, version)

    def _is_free(self, seen: _Seen) -> bool:
        return not seen.owner or seen.owner["folder"] == self._owner["folder"] or is_alive_here(seen.owner) is False

    def _watch(self, seen: _Seen, seconds: float) -> _Seen:
        """Raises Refused as soon as the owner shows a sign of life."""
        deadline = time.monotonic() + seconds
        while not self._is_free(seen):
            latest = self._look()
            if is_alive_here(seen.owner) or (latest.version != seen.version and not self._is_free(latest)):
                owner = latest.owner or seen.owner
                raise Refused(
                    f"{self.store.url} is in use by process {owner['pid']} on {owner['host']}. "
                    "Wait for it, stop it with `trainyard cancel`, or name another checkpoint.store."
                )
            seen = latest
            if time.monotonic() > deadline:
                break
            time.sleep(BEAT_SECONDS / 5)
        return seen

    def refuse_if_held(self) -> None:
        """Does not wait for a silent owner's lease to run out."""
        seen = self._look()
        self._watch(seen, WATCHED_BEATS * BEAT_SECONDS - max(0, seen.age))

    def __enter__(self) -> Self:
        while not self._version:
            seen = self._look()
            seconds = max(WATCHED_BEATS * BEAT_SECONDS, SILENCE_SECONDS - max(0, seen.age))
            if not self._is_free(seen):
                self.say(silence_notice(seen.owner, self.store.url, seconds))
            self._version = self._write(self._owner, self._watch(seen, seconds).version)
        threading.Thread(target=self._beat, name="lease", daemon=True).start()
        return self

    def _write(self, owner: dict[str, Any], version: Any) -> Any:
        # S3 knows a version by its content, so no two are alike.
        return self.store.replace(LEASE, json_text({"owner": owner, "beat": uuid.uuid4().hex}, 1).encode(), version)

    def _renew(self, owner: dict[str, Any]) -> None:
        while not self.is_lost:
            if version := self._write(owner, self._version):
                self._version = version
                return
            seen = self._look()  # a write may have arrived whose answer did not
            self._version, self.is_lost = seen.version, seen.owner.get("launch") != self.name

    def confirm(self) -> None:
        """Returns only if nobody else can take the store for a while."""
        with self._turn:
            if not self._released.is_set():
                self._renew(self._owner)
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        if self.is_lost or self._released.is_set():
            raise RunFailed(
                f"Another launch has taken {self.store.url} over, or its {LEASE} was removed. This one has sent "
                "nothing since, and its checkpoints are in its folder."
            )

    def _beat(self) -> None:
        while not (self._released.wait(BEAT_SECONDS) or self.is_lost):
            with suppress(StoreError, RunFailed):
                self.confirm()

    def __exit__(self, *_: object) -> None:
        self._released.set()
        with self._turn, suppress(StoreError):
            self._renew({})


def _mark_of(folder: RunFolder) -> str:
    """Two machines may each have a folder of one path, and a copy of a folder is another."""
    path = folder.lock / "mark.json"
    stored = read_json_if_intact(path) or {}
    if stored.get("path") != str(folder.path):
        stored = {"path": str(folder.path), "mark": uuid.uuid4().hex}
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, stored)
    return stored["mark"]

import json
import os
import threading
import time

import pytest

from trainyard.errors import Refused
from trainyard.runs import lock as lock_module
from trainyard.runs.lock import SILENCE_SECONDS, FolderLock


@pytest.fixture
def foreign(tmp_path):
    """The lock as a process on another host leaves it. Its pid is a live one here, which must not count."""
    owner = {"version": 1, "host": "elsewhere", "machine": "another boot", "pid": os.getpid(), "started": 1.0}
    (tmp_path / "1").write_text(json.dumps(owner))
    return tmp_path / "1"


def test_a_long_dead_owner_on_another_host_does_not_block(foreign):
    os.utime(foreign, (past := time.time() - 2 * SILENCE_SECONDS, past))

    with FolderLock(foreign.parent) as lock:
        assert lock.owner()["host"] != "elsewhere"


def test_one_that_has_just_died_is_waited_out(foreign, monkeypatch):
    monkeypatch.setattr(lock_module, "SILENCE_SECONDS", 1.0)

    with FolderLock(foreign.parent) as lock:
        assert lock.owner()["host"] != "elsewhere"


def test_a_live_owner_on_another_host_is_named(foreign):
    done = threading.Event()

    def beat():
        while not done.wait(0.05):
            os.utime(foreign)

    threading.Thread(target=beat).start()
    try:
        with pytest.raises(Refused, match="on elsewhere"), FolderLock(foreign.parent):
            pass
    finally:
        done.set()


def test_of_many_contenders_one_wins(tmp_path):
    outcomes, everyone = [], threading.Barrier(8)

    def contend():
        everyone.wait()
        try:
            with FolderLock(tmp_path):
                outcomes.append("won")
                everyone.wait()
        except Refused:
            outcomes.append("refused")
            everyone.wait()

    threads = [threading.Thread(target=contend) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    assert sorted(outcomes) == ["refused"] * 7 + ["won"]


def test_an_owner_learns_that_it_was_replaced(tmp_path):
    with FolderLock(tmp_path) as lock:
        assert not lock.lost
        (tmp_path / "2").write_text("")
        assert lock.lost


@pytest.fixture
def from_afar(monkeypatch):
    monkeypatch.setattr(lock_module, "is_alive_here", lambda owner: None)
    monkeypatch.setattr(lock_module, "SILENCE_SECONDS", 0.6)
    monkeypatch.setattr(lock_module, "HEARTBEAT_SECONDS", 0.05)


@pytest.mark.parametrize("fault", ["one hangs", "all are refused"])
def test_an_owner_whose_touch_fails_is_not_taken_for_dead(tmp_path, monkeypatch, from_afar, fault):
    first, done, utime = threading.Lock(), threading.Event(), os.utime

    def touch(*arguments):
        if fault == "all are refused":
            raise PermissionError
        if first.acquire(blocking=False):
            done.wait()
        utime(*arguments)

    monkeypatch.setattr(os, "utime", touch)
    with FolderLock(tmp_path):
        time.sleep(0.8)
        with pytest.raises(Refused, match="in use"), FolderLock(tmp_path):
            pass
    done.set()


def test_a_disk_that_is_slow_for_everybody_is_not_taken_for_silence(foreign, monkeypatch, from_afar):
    monkeypatch.setattr(FolderLock, "_now", lambda lock: time.sleep(0.8) or time.time())

    assert FolderLock(foreign.parent).owner(wait=False)["host"] == "elsewhere"

"""Forks agents and commands from a process that has imported torch, DeepSpeed and transformers.

A test whose point is the processes themselves starts them cold: see the fixture `warm_starts`.
"""

import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from pathlib import Path

SITE = Path(__file__).with_name("site")
READ_AT_IMPORT = ("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "XDG_", "HOME", "LD_", "LC_", "LANG", "PYTHON")


@contextmanager
def running_server():
    """Yields its address. It imports once the first command has come, which waits for that."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen(64)
        command = [sys.executable, "-m", __name__, str(listener.fileno())]
        pipe, root = subprocess.PIPE, Path(__file__).parents[2]
        with subprocess.Popen(command, cwd=root, stdin=pipe, pass_fds=[listener.fileno()]) as server:
            yield f"{folder}/socket"
            server.kill()


def _settings(environment, words):
    """The survey reads no hub, so it may be offline or not."""
    harmless = ("PYTHONPATH", "HF_HUB_OFFLINE") if words[-1] == "trainyard_plugins.answer" else ("PYTHONPATH",)
    return {
        name: value for name, value in environment.items() if name.startswith(READ_AT_IMPORT) and name not in harmless
    }


def _become(asked, descriptors, own_path):
    """Runs the module as `python -m` would, with the client's files, folder and environment."""
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    os.chdir(asked["folder"])
    os.environ.clear()
    os.environ.update(asked["environment"])
    tempfile.tempdir = None
    words = asked["words"]
    added = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    sys.path[:] = [*([] if "-P" in words[:1] else [asked["folder"]]), *added, *own_path]
    importlib.invalidate_caches()
    module, *arguments = words[words.index("-m") + 1 :]
    sys.argv, code = [module, *arguments], 0
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except SystemExit as end:
        code = end.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _tend(link, own_path):
    """Starts one client's process, ends it if the client dies, and tells the client how it ended."""
    message, descriptors, _, _ = socket.recv_fds(link, 1 << 20, 3)
    asked = json.loads(message)
    is_alike = _settings(asked["environment"], asked["words"]) == _settings(STARTED_WITH, asked["words"])
    if asked["python"] != sys.executable or not is_alike:
        link.send(b"0")
        return
    pid = os.fork()
    if pid == 0:
        link.close()
        _become(asked, descriptors, own_path)
    for descriptor in descriptors:
        os.close(descriptor)
    link.send(str(pid).encode())
    if link in select.select([link, os.pidfd_open(pid)], [], [])[0]:
        os.kill(pid, signal.SIGKILL)
    link.send(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])).encode())


if __name__ == "__main__":
    STARTED_WITH, listener, own_path = dict(os.environ), socket.socket(fileno=int(sys.argv[1])), sys.path[1:]
    while listener in select.select([listener, sys.stdin], [], [])[0]:  # its input closes when the tests end
        importlib.import_module("tests.support.preload")
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with listener.accept()[0] as link:
            if os.fork() == 0:
                try:
                    listener.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _tend(link, own_path)
                finally:
                    os._exit(0)

"""On PYTHONPATH, hands a command that would import torch to tests/support/warm.py, which has imported it already."""

import os
import sys

AGENT, ANSWER = "trainyard_plugins.process.agent", "trainyard_plugins.answer"


def is_slow_to_start(words):
    if words[:2] == ["-m", "trainyard"]:  # these may load a tokenizer or a model
        return words[2:3] in (["export"], ["eval"], ["verify"]) or any("model.path=" in word for word in words)
    return words[:2] == ["-P", "-m"] and words[2] in (AGENT, ANSWER)


def hand_over(address):
    """Returns only if the server declines. This process then stands for the one that works, until that ends."""
    import json
    import signal
    import socket

    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    link.connect(address)
    asked = {"python": sys.executable, "words": sys.orig_argv[1:], "folder": os.getcwd(), "environment": {**os.environ}}  # noqa: PTH109
    socket.send_fds(link, [json.dumps(asked).encode()], [0, 1, 2])
    pid = int(link.recv(32))
    if pid:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
            signal.signal(number, lambda number, _: os.kill(pid, number))
        code = int(link.recv(32) or 1)
        os._exit(code if code >= 0 else 128 - code)


if os.environ.get("WARM_SERVER") and is_slow_to_start(sys.orig_argv[1:]):
    hand_over(os.environ["WARM_SERVER"])

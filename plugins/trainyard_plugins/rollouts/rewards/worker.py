"""The process of one reward. It gets lists of questions, each about one prompt, and answers them one by one."""

import asyncio
import ctypes
import inspect
import json
import math
import os
import pkgutil
import random
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib.util import module_from_spec, spec_from_file_location
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trainyard.errors import Refused, first_line
from trainyard.redaction import RedactedStream
from trainyard_plugins.rollouts.rewards import built_in

PR_SET_PDEATHSIG = 1


def load(path: str | None, arguments: list[str]) -> Callable[..., Any]:
    """With no path it is the reward model."""
    ours: dict[str, Callable[..., Any]] = {"exact_match": built_in.exact_match, "math": built_in.math}
    if path in (None, "pattern"):
        return built_in.looking_for(*arguments) if path else built_in.scored_by(*arguments)
    assert path is not None
    if path in ours:
        return ours[path]
    file, _, name = path.rpartition(":")
    if file.endswith(".py"):
        script = Path(file).expanduser().resolve(strict=True)
        sys.path.insert(0, str(script.parent))
        spec: Any = spec_from_file_location(script.stem, script)  # its name may be that of a module which is loaded
        module = module_from_spec(spec)
        sys.modules.setdefault(script.stem, module)
        spec.loader.exec_module(module)
        function: Any = getattr(module, name)
    else:
        sys.path.append(str(Path.cwd()))
        function = pkgutil.resolve_name(path)
    made: Any = function() if inspect.isclass(function) else function
    return made


def _called(function: Callable[..., Any], question: dict[str, Any], logged: dict[str, list[Any]]) -> Any:
    count = len(question["arguments"]["completions"])
    arguments = question["arguments"] | {
        "trainer_state": SimpleNamespace(**question["progress"]),
        "log_extra": lambda name, values: logged.update({f"extra_{name}": list(values)}),
        "log_metric": lambda name, value: logged.update({f"logged_{name}": [float(value)] * count}),
    }
    parameters = inspect.signature(function).parameters
    if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    random.seed(json.dumps([question["arguments"]["completion_ids"], question["progress"]["global_step"]]))
    return function(**arguments)


def _checked(result: Any, count: int) -> list[float | None]:
    if isinstance(result, str | dict) or not hasattr(result, "__iter__"):
        raise Refused(f"it returned {result!r:.60}, and must return a list with a number for each completion")
    values = list(result)
    if len(values) != count:
        raise Refused(f"it returned {len(values)} value(s) for {count} completion(s)")
    for number, value in enumerate(values, 1):
        if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
            raise Refused(f"it gave {value!r:.60} for completion {number}. Give a number, or None where none applies")
    return [value if value is None else float(value) for value in values]


def _failure(error: BaseException) -> dict[str, Any]:
    if isinstance(error, Refused):
        return {"problem": str(error)}
    traceback.print_exception(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = frame.filename == __file__ or frame.filename.startswith("<") or "pathlib" in frame.filename
    where = "" if is_ours else f", at {frame.filename}:{frame.lineno}"
    return {"problem": f"{type(error).__name__}: {first_line(error)}{where}"}  # type: ignore[arg-type]


def _answer(
    function: Callable[..., Any], questions: list[dict[str, Any]], loop: Any, send: Callable[..., None]
) -> None:
    """A function that is async works on all questions at once."""
    logs: list[dict[str, list[Any]]] = [{} for _ in questions]
    results: Any = (_called(function, question, logged) for question, logged in zip(questions, logs, strict=True))
    try:
        if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
            results = map(loop.run_until_complete, [loop.create_task(pending) for pending in results])
        for question, result, logged in zip(questions, results, logs, strict=True):
            send({"rewards": _checked(result, len(question["arguments"]["completions"])), "logged": logged})
    except (Exception, SystemExit) as error:
        send(_failure(error))


def main() -> None:
    with suppress(AttributeError):  # on Linux it dies with its rank, even inside a call that never returns
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):  # the rank ends its step first
        signal.signal(number, lambda *_: None)
    os.dup2(2, 1)
    sys.stdout = sys.stderr = RedactedStream(sys.stderr)
    connection, loop = Connection(int(sys.argv[1])), asyncio.new_event_loop()

    def send(answer: dict[str, Any]) -> None:
        sys.stderr.flush()
        connection.send_bytes(json.dumps(answer, default=str).encode())

    with suppress(EOFError, ConnectionError):
        try:
            function = load(*json.loads(connection.recv_bytes()))
        except Exception as error:
            send(_failure(error))
            return
        send({})
        while True:
            _answer(function, json.loads(connection.recv_bytes()), loop, send)


if __name__ == "__main__":
    main()

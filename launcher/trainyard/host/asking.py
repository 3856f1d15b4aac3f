"""Asks what only torch, transformers or the user's own code can tell, in a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from trainyard.errors import Refused

COMMAND = (sys.executable, "-P", "-m", "trainyard_plugins.answer")


def ask(function: str, *arguments: Any, environment: Mapping[str, str], seconds: float | None = None) -> Any:
    """Returns what "module:function" returns for these arguments, both as JSON. Raises Refused with its last words."""
    question = json.dumps([function, arguments])
    try:
        done = subprocess.run(
            COMMAND,
            input=question,
            capture_output=True,
            text=True,
            check=True,
            timeout=seconds,
            env={**os.environ, **environment},
        )
        return json.loads(done.stdout.strip().rpartition("\n")[2])
    except (OSError, subprocess.SubprocessError, ValueError) as error:
        raise Refused((getattr(error, "stderr", None) or str(error)).strip().rpartition("\n")[2][:300]) from error

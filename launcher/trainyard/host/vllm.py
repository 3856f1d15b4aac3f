"""Calls a vLLM server. Its key, if it wants one, comes from VLLM_API_KEY."""

import json
import os
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any

from trainyard.errors import RunFailed

FIRST_ANSWER_SECONDS = 10
_NEEDS = {
    "/v1/load_lora_adapter": "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora",
    "/collective_rpc": "VLLM_SERVER_DEV_MODE=1",
}


def call(url: str, path: str, body: dict[str, Any] | None = None, seconds: float | None = None) -> bytes:
    key = os.environ.get("VLLM_API_KEY")
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    content = None if body is None else json.dumps(body).encode()
    try:
        request = urllib.request.Request(url.rstrip("/").removesuffix("/v1") + path, content, headers)
        with urllib.request.urlopen(request, timeout=seconds) as response:
            return response.read()
    except urllib.error.HTTPError as error:
        said = " ".join(error.read().decode(errors="replace").split())[:400]
        fix = "Set VLLM_API_KEY to its key." if error.code == 401 else "Its log says more."
        if path in _NEEDS and error.code != 401:
            fix = f"It must run with {_NEEDS[path]}, and see the run's folder at the same path."
        raise RunFailed(f"rollout.server answered {path} with {error.code}: {said} {fix}") from error
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        raise RunFailed(f"rollout.server does not answer: {cause}. Start vLLM there, or unset the key.") from error


def base_model(url: str) -> dict[str, Any]:
    """Returns the server's description of its model, which has the name under `id`."""
    try:
        listed = json.loads(call(url, "/v1/models", seconds=FIRST_ANSWER_SECONDS))["data"]
        return next(model for model in listed if not model.get("parent"))
    except (ValueError, KeyError, TypeError, StopIteration) as error:
        raise RunFailed("What answers at rollout.server lists no model. Name the URL of a vLLM server.") from error

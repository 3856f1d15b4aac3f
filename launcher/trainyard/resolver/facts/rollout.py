"""What a launch tries before it queues a run that samples: each reward on one record, and the server."""

import json
from dataclasses import dataclass

from trainyard.errors import Refused, RunFailed
from trainyard.host import vllm
from trainyard.host.asking import ask


@dataclass(frozen=True)
class ServerFacts:
    problem: str | None = None
    context: int | None = None  # the most tokens of a prompt with its completion


def gather_reward_problem(task_json: str, cache_folder: str, environment_json: str) -> str | None:
    function = "trainyard_plugins.rollouts.rewards.trial:first_problem"
    try:
        return ask(function, json.loads(task_json), cache_folder, environment=json.loads(environment_json))
    except Refused as error:
        return f"The rewards could not be tried: {error}."


def gather_server(url: str) -> ServerFacts:
    try:
        return ServerFacts(context=vllm.base_model(url).get("max_model_len"))
    except RunFailed as error:
        return ServerFacts(str(error))

"""The question that a reward gets, and a first one to try it on."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from trainyard.config.sections.training import TaskConfig
from trainyard.errors import RunFailed
from trainyard.plan.data import SUMMARY, TRAIN_ROWS
from trainyard.storage import read_json
from trainyard_plugins.data.notes import WHERE, read_note
from trainyard_plugins.rollouts.rewards.processes import Question, Rewards

_TEXTS = ("It is 1.", "I do not know.")


def question_of(
    note: dict[str, Any],
    columns: Sequence[str],
    texts: Sequence[str],
    tokens: list[list[int]],
    progress: dict[str, int],
) -> Question:
    """As in TRL, each argument has an entry for each completion, and a chat's completion is a list of one message."""
    is_chat = not isinstance(note["prompt"], str)
    arguments = {name: [note["columns"].get(name)] * len(texts) for name in columns}
    arguments["prompts"], arguments["completion_ids"] = [note["prompt"]] * len(texts), tokens
    arguments["completions"] = [[{"role": "assistant", "content": text}] if is_chat else text for text in texts]
    about = f"the completions of {note[WHERE]}, after {progress['global_step']} step(s)"
    return {"arguments": arguments, "progress": progress, "about": about}


def try_on_a_record(rewards: Rewards, note: dict[str, Any], columns: Sequence[str]) -> None:
    question = question_of(note, columns, _TEXTS, [[1, 2, 3], [4, 5]], {"global_step": 0, "max_steps": 1})
    form = "texts" if isinstance(note["prompt"], str) else "lists of messages"
    about = f"{note[WHERE]}, with two made-up completions as {form}, and the columns [{', '.join(columns)[:200]}]"
    rewards.score([question | {"about": about}])


def first_problem(task: dict[str, Any], cache_folder: str) -> str | None:
    """Answers the launcher."""
    folder = Path(cache_folder)
    try:
        with closing(Rewards(TaskConfig(**task), None)) as rewards:
            try_on_a_record(rewards, read_note(folder / TRAIN_ROWS, 0), read_json(folder / SUMMARY)["data"]["columns"])
    except RunFailed as error:
        return str(error)
    return None

"""The rewards that need no code of the user's. They have TRL's signature too."""

import re
from collections.abc import Callable
from typing import Any

from trainyard.errors import Refused

ANSWER_COLUMNS = ("answer", "ground_truth", "reward_model", "solution", "target", "label", "output", "completion")


def _text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _after_reasoning(completion: Any) -> str:
    return _text(completion).rpartition("</think>")[2].strip()


def _right_answers(columns: dict[str, list[Any]]) -> list[str]:
    """All completions are of one record. GSM8K puts its result after ####, and verl inside `reward_model`."""
    by_name = {name.strip().lower(): values[0] for name, values in columns.items() if isinstance(values, list)}
    if by_name.keys().isdisjoint(ANSWER_COLUMNS):
        raise Refused(f"it needs the right answer in one of the fields {', '.join(ANSWER_COLUMNS)}")
    answer = next((by_name[name] for name in ANSWER_COLUMNS if by_name.get(name) not in (None, "")), None)
    answer = answer.get("ground_truth") if isinstance(answer, dict) else answer
    answers = answer if isinstance(answer, list) else [] if answer is None else [answer]
    return [str(one).rpartition("\n#### ")[2].strip() for one in answers]


def exact_match(completions: list[Any], **columns: Any) -> list[float | None]:
    answers = _right_answers(columns)
    return [float(_after_reasoning(one) in answers) if answers else None for one in completions]


def math(completions: list[Any], **columns: Any) -> list[float | None]:
    from math_verify import parse, verify

    # A bare result is LaTeX, and a worked solution has its result somewhere inside.
    answers = (
        text if re.search(r"\$|\\boxed|[a-z]{3} [a-z]", text) else f"${text}$" for text in _right_answers(columns)
    )
    right = list(filter(None, map(parse, answers)))
    given = (parse(_after_reasoning(one)) for one in completions)
    return [float(any(verify(answer, one) for answer in right)) if right else None for one in given]


def looking_for(expression: str) -> Callable[..., list[float]]:
    pattern = re.compile(expression, re.DOTALL)
    return lambda completions, **_: [float(bool(pattern.search(_text(one)))) for one in completions]


def scored_by(model: str, device: str) -> Callable[..., list[float]]:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    from trainyard.host.hub import pretrained_arguments

    named = pretrained_arguments(model)
    tokenizer, dtype = AutoTokenizer.from_pretrained(**named), torch.float32 if device == "cpu" else "auto"
    scorer = AutoModelForSequenceClassification.from_pretrained(**named, dtype=dtype).to(device).eval()

    @torch.no_grad()
    def score(prompt: Any, completion: Any) -> float:
        """The text is as task=reward trains on it. One at a time needs no padding, which each family reads its way."""
        if isinstance(prompt, str):
            inputs = tokenizer(prompt + completion + (tokenizer.eos_token or ""), return_tensors="pt")
        else:
            inputs = tokenizer.apply_chat_template(prompt + completion, return_tensors="pt", return_dict=True)
        return scorer(**inputs.to(device)).logits.item()

    return lambda prompts, completions, **_: list(map(score, prompts, completions))

"""Errors whose message is written for the user. They are shown without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

from trainyard.redaction import redact


class TrainyardError(Exception):
    exit_code = 1

    def __str__(self) -> str:
        return redact(super().__str__())


class Refused(TrainyardError):
    """The input cannot be used. The message names the key or file, the cause and the fix."""

    exit_code = 2


class RunFailed(TrainyardError):
    """Training started and could not go on."""


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Returns the choice that was most likely meant."""
    by_lower = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word.lower(), by_lower, n=1, cutoff=0.6)
    return by_lower[matches[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence to append to a message, or the empty string."""
    match = nearest(word, choices)
    return f" Did you mean {match}?" if match else ""


def first_line(error: Exception) -> str:
    """Returns another library's error as a part of a sentence."""
    return (str(error).strip().partition("\n")[0][:300] or type(error).__name__).rstrip(".")

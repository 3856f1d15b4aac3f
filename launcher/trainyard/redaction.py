"""Keeps secrets, and values from ${oc.env:...}, out of messages. A value is replaced by its reference."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import PurePath
from typing import Any, TextIO

# A shorter value, such as 1 or cpu, stands in many messages that are not about it.
SHORTEST = 4
# From this length on, a value is also replaced inside a longer word.
UNMISTAKABLE = 8
# A shorter password may be a common word, as postgres is, which is no secret where it stands in a path.
UNLIKE_A_WORD = 12

_SECRET_NAME = re.compile(
    r"((^|[_.-])(token|pass|pwd|pat|auth|authorization)|secret|password|passwd|passphrase|connection_?string"
    r"|(api|access|secret|private|account|master|sas|auth|license)[_-]?key)$",
    re.IGNORECASE,
)
_TOKEN_OF_A_TOKENIZER = re.compile(
    r"(bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end|image|video|audio|special|per|first|last|next)[_-]token$", re.I
)
# The group `secret` is what must not be shown.
_SHAPES = [
    re.compile(pattern)
    for pattern in (
        r"\b(?P<secret>hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|wandb_v1_\w{30,})",
        r"(?<![\w/.-])(?P<secret>sk-[\w-]{32,}|xox[abp]-[\w-]{20,})",
        r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?P<secret>[^-]+)",
        r"://(?!\$\{)[^/\s:@]*:(?P<secret>(?!\*\*\*@)[^/\s$][^/\s]*)@",
        r"(?i)[?&](?:sig|signature|x-amz-signature|x-goog-signature)=(?P<secret>[\w%+/=-]+)",
        r"\bBearer (?P<secret>[\w.~+/=-]{16,})",
    )
]

_variables: set[str] = set()  # those that a config has read in this process


@lru_cache(maxsize=4096)
def names_a_secret(name: str) -> bool:
    """Says whether a variable, key or option is called as those are that hold secrets."""
    is_shells = name in ("PWD", "OLDPWD")
    return bool(_SECRET_NAME.search(name)) and not (is_shells or _TOKEN_OF_A_TOKENIZER.search(name))


def secret_variables() -> dict[str, str]:
    named = {name: os.environ[name] for name in os.environ if names_a_secret(name)}
    return {name: value for name, value in named.items() if len(value) >= UNLIKE_A_WORD}


def has_shape_of_secret(text: str) -> bool:
    return any(shape.search(text) for shape in _SHAPES)


def keep_secret(variable: str) -> None:
    _variables.add(variable)


def redact(text: str, however_short: Iterable[str] = ()) -> str:
    """Returns the text without the values. `however_short` names variables that the text is known to be about."""
    always = set(however_short)
    references = {}
    for variable in (*secret_variables(), *sorted(_variables)):
        for form in _forms(os.environ.get(variable, "")):
            if len(form) >= SHORTEST or (form and variable in always):
                references[form] = f"${{oc.env:{variable}}}"
    if references:
        patterns = [_pattern(form) for form in sorted(references, key=len, reverse=True)]
        # A reference matches first, and is left as it is: the text may have been redacted before.
        text = re.sub("|".join([r"\$\{oc\.env:\w+", *patterns]), lambda found: references.get(found[0], found[0]), text)
    for shape in _SHAPES:
        text = shape.sub(_starred, text)
    return text


def _starred(found: re.Match[str]) -> str:
    start, end = found.span("secret")
    return f"{found.string[found.start() : start]}***{found.string[end : found.end()]}"


class RedactedStream:
    """For a log that libraries, tracebacks and the user's own code write to."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _forms(value: str) -> Iterator[str]:
    """Gives the ways in which a message may spell the value."""
    yield from (value, value.strip(), value.lower(), repr(value)[1:-1])
    if "/" in value.strip("/"):
        yield from (str(PurePath(value)), os.path.expanduser(PurePath(value)))  # noqa: PTH111 - Path's may raise
    if value.startswith(("[", "{")):  # for oc.decode
        yield from re.findall(r"""[^][{},'"\s]+""", value)


def _pattern(form: str) -> str:
    if len(form) >= UNMISTAKABLE:
        return re.escape(form)
    return rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"

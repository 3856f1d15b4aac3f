"""Reads Hydra's override grammar, and writes values back into it."""

import re
import shlex
import warnings
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override

from trainyard.config.settings import COMMAND_LINE, MAX_DEPTH, depth_of
from trainyard.config.spelling import Unquoted, parse_as_typed
from trainyard.config.typed_secrets import refuse_secrets
from trainyard.errors import Refused

_BARE = re.compile(r"[A-Za-z_/.][\w/.@+-]*", re.ASCII)
_NOT_TEXT = re.compile(r"null|true|false|inf|nan|\.\d.*", re.IGNORECASE)


@cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


@lru_cache(maxsize=4096)
def parse_override(text: str) -> Override:
    override = _parse(text)
    value = getattr(override.value(), "list", override.value())  # of a sweep, its choices
    if depth_of(override.key_or_group, value) > MAX_DEPTH:
        raise _too_deep(text)
    if override.is_sweep_override():  # whose points are composed one by one, and listed with their values
        refuse_secrets([(override.key_or_group, text.partition("=")[2], COMMAND_LINE)])
    return override


@lru_cache(maxsize=4096)
def parse_text_override(text: str) -> Override:
    """Reads the override for a key that holds text, where 8.10 stays 8.10."""
    return parse_as_typed(parse_override(text).input_line or text)


def _too_deep(text: str) -> Refused:
    return Refused(f"{text[:60]}... is nested more than {MAX_DEPTH} levels deep. Use fewer dots and brackets.")


def _parse(text: str) -> Override:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _parser().parse_overrides([text])[0]
    except RecursionError:
        raise _too_deep(text) from None
    except Exception as error:  # Hydra's grammar raises several kinds, its own and Python's
        name, equals, value = text.partition("=")
        refuse_secrets([(name, value, COMMAND_LINE)])  # the messages below repeat the text
        if not equals or not re.fullmatch(r"[~+]{0,2}[A-Za-z_][\w./@-]*", name, re.ASCII):
            raise Refused(f"{text!r} is not an override. Write key=value or group=option.") from error
        if re.match(r"""['"\[{]|\w+\(.*\)$""", value) or "${" in value:
            cause = str(error).split("\nSee ")[0].splitlines()[-1].strip(" ^")
            detail = f" ({cause})" if cause else ""
            quoted = shlex.quote(f"{name}={_quote(value)}")
            raise Refused(
                f"The value of {name} cannot be read{detail}. "
                f"Check its brackets and quotes or, if it is plain text, write {quoted}"
            ) from error
        # File names often hold what the grammar reserves: accents, brackets, an equals sign.
        return _parse(f"{name}={_quote(value)}")


def _quote(text: str) -> str:
    return "'" + re.sub(r"(\\*)('|\Z)", lambda found: found[1] * 2 + (found[2] and "\\'"), text) + "'"


def format_value(value: Any) -> str:
    """Returns the text that Hydra reads back as this value."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, Unquoted):
        return str(value)
    if isinstance(value, str):
        return value if _BARE.fullmatch(value) and not _NOT_TEXT.fullmatch(value) else _quote(value)
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{format_value(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(format_value, value)) + "]"
    return repr(value)


def format_changes(changes: Mapping[str, Any]) -> list[str]:
    """Returns the overrides that set these values. A name that starts with ~ is a key to remove."""
    return [name if name.startswith("~") else f"{name}={format_value(value)}" for name, value in changes.items()]


def override_name(text: str) -> str:
    return text.partition("=")[0].lstrip("+~")


def merge_overrides(asked: Iterable[str], fix: Iterable[str]) -> list[str]:
    """Returns `asked` followed by `fix`, without the overrides that `fix` takes back."""
    fix = list(fix)
    replaced = {override_name(text) for text in fix}
    return [text for text in asked if override_name(text) not in replaced] + fix


def run_dir_override(directory: object) -> str:
    """A path is text, even where it looks like an interpolation."""
    return format_changes({"run.dir": str(directory).replace("${", "\\${")})[0]

"""Reads the file as DeepSpeed does, with Hjson: comments and trailing commas are allowed."""

import re
from pathlib import Path
from typing import Any

import hjson

from trainyard.config.settings import flatten
from trainyard.config.yaml_file import MAX_DEPTH, read_text
from trainyard.errors import Refused
from trainyard.resolver.deepspeed.known import is_block, known_keys

_TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep."


def read_deepspeed_json(path: Path) -> dict[str, Any]:
    """Returns the file's values under dotted names."""
    text = re.sub(r"\r\n?", "\n", read_text(path))

    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        block: dict[str, Any] = {}
        for name, value in pairs:
            if name in block:
                *_, line = [1, *_lines_of(name, text)]
                raise Refused(f"{path}:{line}: {name} is set twice. Keep one of them.")
            # To Hjson, a bare word such as True runs to the end of its line.
            block[name] = value.rstrip(", ").strip() if isinstance(value, str) else value
        return block

    try:
        content = hjson.loads(text, object_pairs_hook=without_duplicates)
    except hjson.HjsonDecodeError as error:
        raise Refused(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}.") from error
    except RecursionError as error:
        raise Refused(f"{path}:1: {_TOO_DEEP}") from error
    except (ValueError, OverflowError, IndexError) as error:
        raise Refused(f"{path}: this is not valid JSON: it ends too early, or a number is too large.") from error
    if not isinstance(content, dict) or not any(name in known_keys() or is_block(name) for name in content):
        raise Refused(f'{path}:1: a DeepSpeed config is a JSON object with keys such as "zero_optimization".')
    values = dict(flatten(content))
    if any(name.count(".") > MAX_DEPTH for name in values):
        raise Refused(f"{path}:1: {_TOO_DEEP}")
    return values


def _lines_of(name: str, text: str) -> list[int]:
    found = re.finditer(rf"""(?<![\w]){re.escape(name)}["']?\s*:""", text)
    return [text.count("\n", 0, match.start()) + 1 for match in found]

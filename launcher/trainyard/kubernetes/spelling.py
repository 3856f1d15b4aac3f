"""Reads labels, tolerations and secrets, which are written as kubectl's own options take them.

Each function raises ValueError with the form that was expected.
"""

import re
from typing import Any

DNS_NAME = r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?"
_WORD = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?:{DNS_NAME}/)?{_WORD}"


def read_label(text: str) -> tuple[str, str]:
    match = re.fullmatch(rf"({_KEY})=({_WORD}|)", text, re.ASCII)
    if not match:
        raise ValueError("NAME=VALUE, where the value is up to 63 letters, digits, dots, dashes and underscores")
    return match[1], match[2]


def read_toleration(text: str) -> dict[str, str]:
    match = re.fullmatch(rf"({_KEY})(?:=({_WORD}))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?", text, re.ASCII)
    if not match:
        raise ValueError("KEY or KEY=VALUE, which :NoSchedule, :PreferNoSchedule or :NoExecute may follow")
    toleration = {"key": match[1], "operator": "Equal" if match[2] else "Exists", "value": match[2], "effect": match[3]}
    return {name: value for name, value in toleration.items() if value}


def read_user(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", text, re.ASCII)
    if not match:
        raise ValueError("UID or UID:GID, in numbers, as `id` shows them")
    return int(match[1]), int(match[2] or match[1])


def read_secret(text: str) -> dict[str, Any]:
    """Returns an entry of a container's `env` or, for a whole Secret, of its `envFrom`."""
    if re.fullmatch(DNS_NAME, text):
        return {"secretRef": {"name": text}}
    match = re.fullmatch(rf"([A-Za-z_]\w*)=({DNS_NAME})/([\w.-]+)", text, re.ASCII)
    if not match:
        raise ValueError("VARIABLE=SECRET/KEY, or the name of a Secret whose keys all become variables")
    return from_secret(*match.groups())


def from_secret(variable: str, secret: str, key: str) -> dict[str, Any]:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}

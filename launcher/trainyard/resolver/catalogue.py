"""Keys and rules as plain data, for `explain`, the reference pages and the JSON Schema."""

import inspect
from typing import Any

from trainyard.config.schema import SECTIONS, Key
from trainyard.config.values import describe
from trainyard.host.gpus import GPUS
from trainyard.resolver.deepspeed.policy import TUNING
from trainyard.resolver.findings import UNREADABLE
from trainyard.resolver.rules.built_in import RULES
from trainyard.resolver.rules.rule import CheckRule

BOUNDS = ("at_least", "above", "at_most", "below")
# For keys whose type allows any text or mapping.
CHOICES = {
    "cluster.gpu": list(GPUS),
    "check.waive": [rule.name for rule in RULES if rule.waivable],
    "deepspeed": list(TUNING),
}


def bounds(key: Key) -> dict[str, float]:
    every = {name: getattr(key.info, name) for name in BOUNDS}
    return {name: bound for name, bound in every.items() if bound is not None}


def key_entry(key: Key) -> dict[str, Any]:
    limits = [f"{name.replace('_', ' ')} {bound:,}" for name, bound in bounds(key).items()]
    return {
        "key": key.name,
        "description": key.info.doc,
        "takes": ", ".join([describe(key.type), *limits]),
        "choices": CHOICES.get(key.name, []),
        "default": key.default,
        "chosen": key.info.is_chosen,
        "role": key.info.role.value,
        "needs": key.info.needs and key.info.needs.text,
        "rules": [rule.name for rule in RULES if key.name in rule.keys],
    }


def _rule_entry(rule: CheckRule) -> dict[str, Any]:
    return {
        "rule": rule.name,
        "description": " ".join(rule.reason.split()),
        "severity": rule.severity.value,
        "keys": list(rule.keys),
        "waivable": rule.waivable,
        "topic": (inspect.getdoc(inspect.getmodule(rule.check)) or "").partition("\n")[0].rstrip("."),
    }


def rule_entries() -> list[dict[str, Any]]:
    reason = "A file or an override that cannot be read stops the check, as nothing else could be judged."
    unreadable = {"rule": UNREADABLE, "description": reason, "severity": "error", "keys": [], "waivable": False}
    return [unreadable | {"topic": "Reading"}, *map(_rule_entry, RULES)]


def section_summary(name: str) -> str:
    return " ".join((inspect.getdoc(SECTIONS[name]) or "").split())

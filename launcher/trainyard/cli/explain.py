import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from trainyard.cli.options import add_json_option, print_json
from trainyard.config.overrides import format_value
from trainyard.config.schema import KEYS, SECTIONS
from trainyard.config.tree import ConfigTree
from trainyard.errors import Refused, did_you_mean
from trainyard.resolver.catalogue import key_entry, rule_entries, section_summary

_ROLES = {
    "learning": "learning: it changes the result, so a resume must keep it",
    "layout": "layout: it changes where or how the work is done, not the result",
    "operational": "operational: it changes neither the result nor the layout",
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a rule, a key or a section, such as parallel.tp")
    add_json_option(parser)


def run(arguments: Namespace) -> int:
    entry = _look_up(arguments.name)
    if arguments.json:
        print_json(entry)
    else:
        print("\n".join(_rule(entry) if "rule" in entry else _key(entry) if "key" in entry else _listing(entry)))
    return 0


def _look_up(name: str | None) -> dict[str, Any]:
    rules = {entry["rule"]: entry for entry in rule_entries()}
    if not name:
        return {"keys": list(map(key_entry, KEYS.values())), "rules": list(rules.values())}
    name = name.partition("=")[0].lstrip("+~")
    if name in rules:
        return rules[name]
    for key in KEYS.values():
        if name == key.name or (key.is_open and name.startswith(key.name + ".")):
            return key_entry(key)
    if name and name in SECTIONS:
        return {
            "section": name,
            "description": section_summary(name),
            "options": ConfigTree([], "config").get_group_options(name),
            "keys": [key_entry(key) for key in KEYS.values() if key.name.startswith(name + ".")],
        }
    hint = did_you_mean(name, [*rules, *KEYS, *SECTIONS])
    raise Refused(f"There is no rule or key {name}.{hint} `trainyard explain` lists them.")


def _page(title: str, description: str, rows: dict[str, Any]) -> Iterator[str]:
    yield from (title, textwrap.fill(description, 100, initial_indent="  ", subsequent_indent="  "), "")
    for label, text in rows.items():
        if text:
            yield textwrap.fill(
                text, 100, initial_indent=f"  {label:9}", subsequent_indent=" " * 11, break_on_hyphens=False
            )


def _rule(entry: dict[str, Any]) -> Iterator[str]:
    waiver = entry["waivable"] and f"check.waive=[{entry['rule']}]"
    rows = {"severity": entry["severity"], "keys": ", ".join(entry["keys"]), "waiver": waiver}
    return _page(entry["rule"], entry["description"], rows)


def _key(entry: dict[str, Any]) -> Iterator[str]:
    rows = {
        "takes": entry["takes"],
        "choices": ", ".join(entry["choices"]),
        "default": "chosen for the job; `trainyard check` shows how"
        if entry["chosen"]
        else format_value(entry["default"]),
        "role": _ROLES[entry["role"]],
        "needs": entry["needs"],
        "rules": ", ".join(entry["rules"]),
    }
    return _page(entry["key"], entry["description"], rows)


def _listing(entry: dict[str, Any]) -> Iterator[str]:
    if "section" in entry:
        yield from _page(entry["section"], entry["description"], {"options": ", ".join(entry["options"])})
    for heading, kind in (("keys", "key"), ("rules", "rule")):
        if items := entry.get(heading):
            yield f"{heading}:"
            yield from (f"  {item[kind]:32} {textwrap.shorten(item['description'], 84)}" for item in items)

"""Writes docs/keys.md and docs/rules.md from the schema and the rules."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from trainyard.config.overrides import format_value
from trainyard.config.schema import KEYS, SECTIONS
from trainyard.config.tree import ConfigTree
from trainyard.resolver.catalogue import key_entry, rule_entries, section_summary

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- Written by `make docs`. Edit the source, not this page. -->"


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _prose(text: str) -> str:
    return text.replace("*", r"\*").replace("|", r"\|")


def _table(header: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    for cells in (header, ["---"] * len(header), *rows):
        yield f"| {' | '.join(cells)} |"
    yield ""


def _key_row(name: str) -> list[str]:
    entry = key_entry(KEYS[name])
    needs = f" Needs {entry['needs']}." if entry["needs"] else ""
    choices = f" Choices: {_code(entry['choices'])}." if entry["choices"] else ""
    meaning = _prose(entry["description"] + needs) + choices
    default = "chosen" if entry["chosen"] else _code([format_value(entry["default"])])
    return [_code([name]), default, entry["takes"], entry["role"], meaning]


def keys_page() -> Iterator[str]:
    yield from ("# Keys", NOTICE, "")
    yield "A *learning* key changes the result, a *layout* key how it is computed, an *operational* key neither."
    yield "A *chosen* key gets its value [from the job](defaults.md), unless you set it."
    yield from ("A group's option may replace a default. `trainyard explain KEY` prints one entry.", "")
    tree = ConfigTree([], "config")
    for section in dict.fromkeys(name.partition(".")[0] for name in KEYS):
        yield from (f"## {section}", "")
        if section in SECTIONS:
            options = tree.get_group_options(section)
            yield from (_prose(section_summary(section)) + f" Options: {_code(options)}." * bool(options), "")
        names = [name for name in KEYS if name.partition(".")[0] == section]
        yield from _table(["Key", "Default", "Takes", "Role", "Meaning"], map(_key_row, names))


def rules_page() -> Iterator[str]:
    yield from ("# Rules", NOTICE, "")
    yield "An error refuses the run; a warning or a note does not. A rule may report a milder case at a lower severity."
    yield from ("`trainyard explain RULE` prints one entry.", "")
    for topic, entries in groupby(rule_entries(), itemgetter("topic")):
        yield from (f"## {topic}", "")
        rows = (
            [
                _code([e["rule"]]),
                e["severity"] + ", waivable" * e["waivable"],
                _prose(e["description"]),
                _code(e["keys"]),
            ]
            for e in entries
        )
        yield from _table(["Rule", "Severity", "Reason", "Keys"], rows)


def pages() -> dict[Path, str]:
    return {DOCS / "keys.md": "\n".join(keys_page()), DOCS / "rules.md": "\n".join(rules_page())}


if __name__ == "__main__":
    DOCS.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text)

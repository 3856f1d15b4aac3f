"""Finds a record's prompt. All its other fields are columns, which the rewards get under their own names."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from trainyard.config.sections.data import Data
from trainyard.plan.data import Notice, RecordCounts
from trainyard_plugins.data.prepare.chat.loss_marks import refuse_media
from trainyard_plugins.data.prepare.chat.pairs import structured
from trainyard_plugins.data.prepare.fields import MOST_SCHEMAS, MOST_UNUSED, joined
from trainyard_plugins.data.prepare.records import (
    MAIN_FIELDS,
    PROMPT_FIELDS,
    TELLING_FIELDS,
    BadRecord,
    Record,
    by_plain_name,
    is_nan,
    mapping_to,
    named_fields,
    plain_name,
)

_USUAL = {
    "prompt": ("prompt", *MAIN_FIELDS["chat"], *PROMPT_FIELDS),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
}


@dataclass(frozen=True)
class Asked:
    """Its repr leaves out the columns, so a held-out prompt is known again under another id."""

    roles: dict[str, Any]
    prompt_field: str = field(repr=False)
    columns: dict[str, Any] = field(repr=False)


def with_prompts(records: Iterable[Record], data: Data, counts: RecordCounts) -> Iterator[Record]:
    named = named_fields(data)
    for record in records:
        try:
            yield record._replace(value=_asked(record, named, counts))
        except BadRecord as error:
            raise record.refusal(error) from None


def _asked(record: Record, named: dict[str, tuple[str, ...]], counts: RecordCounts) -> Asked:
    given = record.value if isinstance(record.value, dict) else {"prompt": record.value}
    fields, roles = by_plain_name(given), dict[str, tuple[str, ...]]()
    refuse_media(fields, "this record", takes_images=False)
    for role, usual in _USUAL.items():
        taken = {name for names in (*roles.values(), *named.values()) for name in names}
        there = [name for name in usual if name in fields and name not in taken]
        filled = [name for name in there if fields[name] not in (None, "")]
        if names := named.get(role, tuple((filled or there)[:1])):
            roles[role] = names
    if "prompt" not in roles or not {*roles["prompt"]} <= fields.keys():
        wanted = " and ".join(roles.get("prompt", ("prompt or question",)))
        raise BadRecord(
            f"there is no field {wanted}. Found: {', '.join(fields)[:200] or 'none'}. Name it in data.fields.prompt."
        )
    values = {role: fields.get(names[0]) if len(names) == 1 else joined(fields, names) for role, names in roles.items()}
    values["prompt"] = structured(values["prompt"])
    if not isinstance(values["prompt"], str) or (roles["prompt"] == ("prompt",) and "input" not in named):
        values.pop("input", None), roles.pop("input", None)  # such a prompt is whole, as in TRL
    elif "input" not in named and (telling := [name for name in TELLING_FIELDS if fields.get(name)]):
        fix = f"{mapping_to('input', *roles.get('input', ()), *telling)} adds it, and data.fields.input=null does not."
        counts.note(Notice.UNUSED_INPUT, telling[0], record.place, fix)
    if fields.get("chat_template_kwargs"):
        values["chat_template_kwargs"] = fields["chat_template_kwargs"]
    shown = {role: list(names) for role, names in roles.items()}
    if len(counts.schemas) < MOST_SCHEMAS and not any(shown.items() <= one["roles"].items() for one in counts.schemas):
        if others := [name for name in fields if not any(name in names for names in shown.values())]:
            shown["columns"] = others[:MOST_UNUSED]
        counts.schemas.append({"file": str(record.file), "roles": shown, "unused": []})
    columns = {str(name): None if is_nan(value) else value for name, value in given.items()}
    columns = {name: value for name, value in columns.items() if plain_name(name) != "prompt"}
    return Asked(values, roles["prompt"][0], columns)

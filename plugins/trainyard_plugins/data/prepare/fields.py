"""Reads each file by one schema: gives its records' fields the names of their roles, and notes what does not fit."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

from trainyard.config.sections.data import Data
from trainyard.plan.data import Notice, RecordCounts
from trainyard_plugins.data.prepare.chat.conversations import ends_with_answer, text_of
from trainyard_plugins.data.prepare.chat.loss_marks import refuse_media, refuse_other_tasks
from trainyard_plugins.data.prepare.chat.pairs import IS_CHAT, is_for_a_template, is_whole_conversation, shares_a_start
from trainyard_plugins.data.prepare.records import (
    ANSWER_FIELDS,
    TELLING_FIELDS,
    BadRecord,
    Record,
    is_nan,
    lacks_field,
    mapping_to,
    mark_fields,
    named_fields,
    plain_name,
    useful_fields,
)
from trainyard_plugins.data.prepare.schema import Roles, Schema, schema_of

MOST_SCHEMAS, MOST_UNUSED = 8, 64  # that are kept to be shown


def by_roles(records: Iterable[Record], data: Data, counts: RecordCounts) -> Iterator[Record]:
    for file, of_file in groupby(records, attrgetter("file")):
        reader = _File(file, data, counts)
        for record in of_file:
            try:
                yield Record(reader.read(record), *record[1:]) if isinstance(record.value, dict) else record
            except BadRecord as error:
                raise record.refusal(error) from None


class _File:
    def __init__(self, file: Path, data: Data, counts: RecordCounts) -> None:
        self.file, self.data, self.counts, self.named = file, data, counts, named_fields(data)
        self.form: Roles = {}
        self.is_chat: bool | None = None  # whether its pairs go through the template
        # Most records have the same fields, and these run for each.
        self.names, self.schema = lru_cache(maxsize=256)(self._names), lru_cache(maxsize=256)(self._schema)
        self.has_messages = data.has_messages

    def read(self, record: Record) -> dict[str, Any]:
        present, has_marks = self.names(tuple(record.value))
        held = record.value.values()
        fields, filled = dict(zip(present, held, strict=True)), present
        if None in held or "" in held or float in map(type, held):
            fields = {name: None if is_nan(value) else value for name, value in fields.items()}
            filled = tuple([name for name, value in fields.items() if value is not None and value != ""])
        if has_marks and self.data.kind == "chat":
            refuse_other_tasks(fields, column_is_named=not self.named.keys().isdisjoint(("messages", "answer")))
        elif has_marks:
            refuse_media(fields, "this record")
        schema, fits = self.schema(present, filled)
        if not fits:
            fix = f"The file began with {_spelt(self.form)}. Put each form in a file of its own, and list the files."
            self.counts.note(Notice.OTHER_FORM, _spelt(schema.form), record.place, fix)
        values: dict[str, Any] = {}
        for role, names in schema.roles.items():
            is_single = len(names) == 1 and names[0] not in TELLING_FIELDS
            if role == "images" and not is_single:
                values[role] = [fields.get(name) for name in names]
            else:
                values[role] = fields.get(names[0]) if is_single else joined(fields, names)
        if schema.rivals:
            self._note_rivals(schema, fields, values, record.place)
        if self.data.kind == "preference":
            values[IS_CHAT] = self._goes_through_template(schema, values, record)
        if self.has_messages:
            self._note_what_lacks(schema, fields, values, record)
        return values

    def _names(self, keys: tuple[object, ...]) -> tuple[tuple[str, ...], bool]:
        """Returns their plain names, and whether one may mark a record as not to be learned."""
        names = tuple(map(plain_name, keys))
        if twice := [name for name in useful_fields(self.data) if names.count(name) > 1]:
            raise BadRecord(f"two fields are named {twice[0]}, but for case or spaces. Rename one.")
        return names, not {*names}.isdisjoint(mark_fields(self.data))

    def _schema(self, present: tuple[str, ...], filled: tuple[str, ...]) -> tuple[Schema, bool]:
        """Returns the file's schema, or the record's own and False if only that can read it."""
        own, kept = (schema_of(present, filled, self.data, form) for form in ({}, self.form))
        is_whole = _is_complete(own, filled)
        if is_whole and not self.form:
            self.form = own.form
        has_them = all(name in present for names in kept.form.values() for name in names)
        fits = has_them and kept.needed == own.needed and _is_complete(kept, filled)
        schema = own if is_whole and not fits else kept
        wanted = [*schema.needed, *(role for role in self.named.keys() & {"prompt"} if self.named[role])]
        if not all(role in schema.roles and {*schema.roles[role]} <= {*present} for role in wanted):
            raise BadRecord(self._lacks(present))
        self._show(schema)
        return schema, schema is kept

    def _lacks(self, present: tuple[str, ...]) -> str:
        absent = [name for names in self.form.values() for name in names if name not in present]
        if not absent:
            return lacks_field(present, self.data)
        return (
            f"there is no field {absent[0]}, and the file began with {_spelt(self.form)}. Found: "
            f"{', '.join(present)[:200] or 'none'}. Add it, or move the record to a file of its own."
        )

    def _show(self, schema: Schema) -> None:
        """Files of one form are shown together, with the fields that any of their records has."""
        schemas, roles = self.counts.schemas, {role: list(names) for role, names in schema.roles.items()}
        alike = (one for one in schemas if all(one["roles"].get(role) == roles[role] for role in schema.needed))
        shown = next(alike, None)
        if shown is None:
            shown = {"file": str(self.file), "roles": {}, "unused": []}
            schemas += [shown][: MOST_SCHEMAS - len(schemas)]
        shown["roles"] = roles | shown["roles"]
        used = {name for names in shown["roles"].values() for name in names}
        unused = (name for name in dict.fromkeys((*shown["unused"], *schema.unused)) if name not in used)
        shown["unused"] = list(unused)[:MOST_UNUSED]

    def _note_rivals(self, schema: Schema, fields: dict[str, Any], values: dict[str, Any], place: str) -> None:
        for role, others in schema.rivals.items():
            if role == "prompt" and is_whole_conversation(values.get("chosen", values.get("messages"))):
                continue  # which has its own
            if differing := [name for name in others if name in schema.unused and fields[name] != values[role]]:
                names = (*schema.roles[role], *differing)
                fix = f"Say which it is, as in {mapping_to(role, names[-1])}"
                if role in ("prompt", "answer", "text"):
                    fix += f", or join them: {mapping_to(role, *names)}"
                self.counts.note(Notice.RIVAL_FIELDS, f"{' and '.join(names)} for the {role}", place, f"{fix}.")

    def _goes_through_template(self, schema: Schema, values: dict[str, Any], record: Record) -> bool:
        is_chat = self.data.as_chat or is_for_a_template(values, schema.roles.get("prompt", ()))
        if self.is_chat is None:
            self.is_chat = is_chat or values.get("system") == ""  # other records will have one
        elif is_chat and not self.is_chat:
            fix = "The file began with pairs of plain text. data.as_chat=true puts all through the chat template."
            self.counts.note(Notice.OTHER_FORM, "a conversation", record.place, fix)
        return is_chat or self.is_chat

    def _note_what_lacks(self, schema: Schema, fields: dict[str, Any], values: dict[str, Any], record: Record) -> None:
        free = [name for name in schema.unused if fields[name] and name not in self.named.get("unused", ())]
        last = schema.needed[-1]
        if last != "rejected" and values[last] is None:
            self.counts.note(Notice.NO_ANSWER, schema.roles[last][0], record.place, _other_field(last, free, fields))
        elif last == "messages":
            answers = [name for name in free if name in ANSWER_FIELDS]
            if answers and not ends_with_answer(values["messages"]):
                fix = f"If that field answers them, set {mapping_to('answer', answers[0])}."
                found = f"{answers[0]} beside messages that end with no answer"
                self.counts.note(Notice.RIVAL_FIELDS, found, record.place, fix)
        elif not _has_prompt(values):
            found = schema.roles.get("prompt", ("",))[0]
            self.counts.note(Notice.NO_PROMPT, found, record.place, _other_field("prompt", free, fields))
        elif (telling := [name for name in free if name in TELLING_FIELDS]) and not is_whole_conversation(
            values.get("chosen")
        ):
            joined = mapping_to("input", *schema.roles.get("input", ()), *telling)
            fix = f"{joined} adds it to the prompt, and {mapping_to('unused', *telling)} leaves it out."
            self.counts.note(Notice.UNUSED_INPUT, telling[0], record.place, fix)


def _is_complete(schema: Schema, filled: tuple[str, ...]) -> bool:
    def has_value(*roles: str) -> bool:
        return any(name in filled for role in roles for name in schema.roles.get(role, ()))

    with_prompt = ["prompt"] if "prompt" in schema.roles and "messages" not in schema.roles else []
    return all(
        has_value(role, "input") if role == "prompt" else has_value(role) for role in (*schema.needed, *with_prompt)
    )


def _has_prompt(values: dict[str, Any]) -> bool:
    for part in (values.get("prompt"), values.get("input")):
        if part == 0 or (part and not (isinstance(part, str) and part.isspace())):
            return True
    if "chosen" not in values:
        return not values["answer"]  # then the record is empty
    return is_whole_conversation(values["chosen"]) or shares_a_start(values["chosen"], values["rejected"])


def _other_field(role: str, free: list[str], fields: dict[str, Any]) -> str:
    texts = [name for name in free if isinstance(fields[name], str | list)]
    if not texts:
        return "Mend or remove such records."
    likeliest = max(texts, key=lambda name: len(str(fields[name])))
    return f"Mend or remove such records, or name the field that holds it, as in {mapping_to(role, likeliest)}."


def joined(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    if all(fields.get(name) is None for name in names):
        return None
    texts = (_lines(fields.get(name)) or text_of(fields.get(name), name) for name in names)
    return "\n\n".join(text for text in texts if text.strip())


def _lines(value: Any) -> str:
    return "\n".join(value) if isinstance(value, list) and all(isinstance(item, str) for item in value) else ""


def _spelt(form: Roles) -> str:
    return " + ".join(name for names in form.values() for name in names)

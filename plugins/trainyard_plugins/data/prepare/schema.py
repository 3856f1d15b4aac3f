"""Decides the form of a record and the role of each of its fields, by their names alone."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from trainyard.config.sections.data import FIELD_ROLES, Data
from trainyard_plugins.data.prepare.records import (
    ANSWER_FIELDS,
    IMAGE_FIELDS,
    LEARN_FLAGS,
    MAIN_FIELDS,
    MASK_FLAGS,
    MISPLACED_FIELDS,
    PROMPT_FIELDS,
    REJECTED_FIELDS,
    TOKEN_MASKS,
    named_fields,
)

Roles = dict[str, tuple[str, ...]]
_USUAL = {
    "text": MAIN_FIELDS["text"],
    "tokens": MAIN_FIELDS["tokens"],
    "messages": MAIN_FIELDS["chat"],
    "prompt": tuple(name for name in PROMPT_FIELDS if name != "input"),
    "answer": ANSWER_FIELDS,
    "chosen": MAIN_FIELDS["preference"],
    "rejected": REJECTED_FIELDS,
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "images": IMAGE_FIELDS,
}
_MARKS = (*LEARN_FLAGS, *MASK_FLAGS, "documents", "chat_template_kwargs")
# These are read under their own names.
_BESIDE = {
    "tokens": ("labels", "attention_mask", *TOKEN_MASKS),
    "chat": (*_MARKS, *MISPLACED_FIELDS),
    "preference": (*_MARKS, "margin"),
}
OF_THE_FORM = ("text", "tokens", "messages", "prompt", "answer", "chosen", "rejected")


class Schema(NamedTuple):
    roles: Roles  # a role with several fields joins them
    rivals: Roles  # further fields that could have had a role
    needed: tuple[str, ...]  # the roles without which there is no record of this form
    unused: tuple[str, ...]

    @property
    def form(self) -> Roles:
        return {role: names for role, names in self.roles.items() if role in OF_THE_FORM}


def schema_of(
    present: Sequence[str], filled: Collection[str], data: Data, form: Mapping[str, tuple[str, ...]]
) -> Schema:
    """`form` has the roles that the file's first record has settled. The user's own go before it."""
    named = named_fields(data)
    taken = {name for names in named.values() for name in names}
    roles: Roles = {}
    rivals: Roles = {}

    def assign(role: str, usual: Sequence[str]) -> bool:
        there = [name for name in usual if name in present and name not in taken]
        with_value = [name for name in there if name in filled]
        if role in named:
            names = named[role] if all(name in present for name in named[role]) or role not in OF_THE_FORM else ()
        else:
            names = form.get(role) or tuple(there if role == "input" else (with_value or there)[:1])
            if others := tuple(name for name in with_value if name not in names):
                rivals[role] = others
        if names:
            roles[role] = names
            taken.update(names)
        return bool(names)

    def assign_prompt(*more: str) -> None:
        if not assign("prompt", (*_USUAL["prompt"], *more)):
            assign("prompt", ("input",))

    needed: tuple[str, ...] = (data.kind,)
    if data.kind == "preference":
        needed = ("chosen", "rejected")
        # ms-swift keeps the chosen side where a chat has it.
        if not assign("chosen", _USUAL["chosen"]) and not assign("chosen", _USUAL["answer"]):
            assign("chosen", _USUAL["messages"])
        assign("rejected", _USUAL["rejected"])
        assign_prompt(*_USUAL["messages"])
    elif data.kind != "chat":
        assign(data.kind, _USUAL[data.kind])
    elif _holds_messages(present, filled, named, form):
        needed = ("messages",)
        assign("messages", _USUAL["messages"])
        if data.column:  # which may name an answer alone
            assign_prompt(*_USUAL["messages"])
    else:
        needed = ("prompt", "answer")
        assign("answer", _USUAL["answer"])
        assign_prompt(*(_USUAL["messages"] if "answer" in named else ()))
    for role in FIELD_ROLES[data.kind]:
        joins_prompt = role in ("input", "history") and role not in named
        if (
            role in _USUAL
            and role not in OF_THE_FORM
            and not (joins_prompt and "messages" in roles and not data.column)
        ):
            assign(role, _USUAL[role])
    roles |= {name: (name,) for name in _BESIDE.get(data.kind, ()) if name in present and name not in taken}
    used = {name for names in roles.values() for name in names}
    return Schema(roles, rivals, needed, tuple(name for name in present if name not in used))


def _holds_messages(
    present: Sequence[str], filled: Collection[str], named: Roles, form: Mapping[str, tuple[str, ...]]
) -> bool:
    if named.get("messages") or "messages" in form:
        return True
    if form or not named.keys().isdisjoint(("messages", "prompt", "answer")):
        return False
    lists = [name for name in _USUAL["messages"] if name in present and name not in named.get("unused", ())]
    # Parquet gives every row every column, with null for those that it lacks.
    return any(name in filled for name in lists) or bool(lists and {*ANSWER_FIELDS}.isdisjoint(present))

"""Reads what other tools write in a record to say what is not to be learned from it."""

from typing import Any

from trainyard_plugins.data.prepare.records import (
    ANSWER_FIELDS,
    LEARN_FLAGS,
    MAIN_FIELDS,
    MASK_FLAGS,
    MEDIA_FIELDS,
    REJECTED_FIELDS,
    VERDICT_FIELDS,
    BadRecord,
    by_plain_name,
)

_WORDS = {"true": True, "false": False, "yes": True, "no": False}
_RANGE_FIELDS = ("train_detail", "training_detail")
_MARKS = frozenset((*LEARN_FLAGS, *MASK_FLAGS, *_RANGE_FIELDS))
_MEDIA_TYPES = ("image", "video", "audio", "file")


def _truth(value: Any) -> bool | None:
    """Reads a flag as JSON or a table's cell gives it. Returns None for anything else, such as a weight of 0.5."""
    text = str(value).strip().lower()
    try:
        return {0.0: False, 1.0: True}.get(float(text))
    except ValueError:
        return _WORDS.get(text)


def _is_filled(value: Any) -> bool:
    return value not in (None, "", "[]", [], {})


def read_marks(fields: dict[str, Any], can_be_learned: bool = True) -> tuple[bool, list[str]]:
    """Returns whether the marks leave a message or a record in the loss, and the marks that cannot be followed."""
    wanted, unfollowed = True, []
    for name in sorted(_MARKS.intersection(fields)):
        if not _is_filled(fields[name]):
            continue
        truth = _truth(fields[name])
        asks_to_learn = truth != (name in MASK_FLAGS)
        if truth is None or (asks_to_learn and not can_be_learned):
            unfollowed.append(name)
        elif not asks_to_learn:
            wanted = False
    return wanted, unfollowed


def marks_on_parts(content: Any) -> list[str]:
    """Returns the marks that would leave out a part of a message. Only whole messages can be left out."""
    parts = [by_plain_name(part) for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    marks = [(name, part[name]) for part in parts for name in sorted(_MARKS.intersection(part))]
    return [name for name, value in marks if read_marks({name: value}) != (True, [])]


def refuse_other_tasks(fields: dict[str, Any], column_is_named: bool) -> None:
    """Refuses a record that would teach the wrong thing if its answer were learned as it stands."""
    rejected = [name for name in REJECTED_FIELDS if _is_filled(fields.get(name))]
    if rejected and not column_is_named:
        candidates = ("chosen", "chosen_messages", "preferred_output", *MAIN_FIELDS["chat"], *ANSWER_FIELDS)
        better = next((name for name in candidates if name in fields), "chosen")
        raise BadRecord(
            f"this is a preference pair, as it has the field {rejected[0]}, and data=chat learns single answers. "
            f"Use data=preference task=dpo. "
            f"To learn the better answers alone, set data.column={better}, or remove that field."
        )
    for name in VERDICT_FIELDS:
        value = fields.get(name)
        # Beside other fields, a label of 0 may be the number of a class.
        may_be_a_class = name == "label" and "completion" not in fields and str(value).strip().lower() != "false"
        if value is not None and _truth(value) is False and not may_be_a_class:
            raise BadRecord(
                f"{name} is false, which marks an answer to avoid, and data=chat would teach it. Remove such records."
            )
    refuse_media(fields, "this record")


def refuse_media(fields: dict[str, Any], holder: str, takes_images: bool = True) -> None:
    found = [name for name in MEDIA_FIELDS if name in fields and _is_filled(fields[name])]
    content = fields.get("content")
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict):
            names = [str(part["type"])] if "type" in part else [name for name in part if name in MEDIA_FIELDS]
            found += [name for name in names if not set(name.split("_")).isdisjoint(_MEDIA_TYPES)]
    if found := [name for name in found if not (takes_images and "image" in name)]:
        raise BadRecord(
            f"{holder} holds {found[0]!r}, which is not read there: the model would answer without the image, video "
            "or sound that it is asked about. Remove such records."
        )

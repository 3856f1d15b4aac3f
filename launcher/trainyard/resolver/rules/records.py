"""What preparation noticed in the records: what a chat template left out, and what a file holds that was not read."""

from collections.abc import Iterator, Sequence

from trainyard.config.overrides import format_value
from trainyard.config.sections.data import COLUMN_ROLES, FIELD_ROLES, Missing
from trainyard.errors import did_you_mean
from trainyard.plan.data import Notice
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import ERROR, NOTE, WARNING, Changes, Problem
from trainyard.resolver.rules.rule import rule

_ANOTHER_TEMPLATE = "Name a template that shows them in data.chat_template."
ALLOWED_BY: dict[Notice, Missing] = {
    Notice.DROPPED_REASONING: "reasoning",
    Notice.DROPPED_CALL: "tools",
    Notice.DROPPED_TOOL: "tools",
    Notice.CALL_AS_TEXT: "tools",
    Notice.DROPPED_ANSWER: "answers",
    Notice.DROPPED_INPUT: "inputs",
    Notice.PAIR_FIELD: "inputs",
    Notice.UNFOLLOWED_MARK: "marks",
    Notice.UNKNOWN_ROLE: "roles",
    Notice.UNREAD_FIELD: "fields",
    Notice.RIVAL_FIELDS: "fields",
    Notice.OTHER_FORM: "fields",
    Notice.UNUSED_INPUT: "fields",
    Notice.NO_PROMPT: "inputs",
    Notice.NO_ANSWER: "answers",
}


def noticed(draft: Draft, notice: Notice) -> Iterator[tuple[str, str]]:
    """Yields how often something was noticed and where first, if it was."""
    sources = [counts for counts in draft.facts.data.counts if notice in counts.notices]
    if sources:
        yield f"{sum(counts.notices[notice] for counts in sources):,}", sources[0].first_notices[notice]


def unless_allowed(draft: Draft, missing: Missing, message: str, fixes: Sequence[Changes] = ()) -> Problem:
    """No offered command accepts a loss of the user's data, so the key is only named."""
    allowed = draft.config.data.allow_missing
    if missing in allowed:
        return Problem(message, severity=NOTE)
    # One value that covers every finding, as a second would replace the first.
    noticed_too = [kind for notice, kind in ALLOWED_BY.items() if any(noticed(draft, notice))]
    accepted = format_value(list(dict.fromkeys([*allowed, *noticed_too, missing])))
    return Problem(f"{message} To train all the same: 'data.allow_missing={accepted}'", fixes, severity=ERROR)


def _refused(draft: Draft, notice: Notice, message: str, fixes: Sequence[Changes] = ()) -> Iterator[Problem]:
    """`message` has places for the count, for the first that was found, and for the mapping that would read it."""
    for count, first in noticed(draft, notice):
        mapping = next((counts.mappings[notice] for counts in draft.facts.data.counts if notice in counts.mappings), "")
        text = message.format(count=count, first=first, mapping=mapping)
        yield unless_allowed(draft, ALLOWED_BY[notice], text.rstrip(), fixes)


@rule("template-rewrites-turns", keys=("data.chat_template", "data.split_turns"), severity=WARNING)
def template_rewrites_turns(draft: Draft) -> Iterator[Problem]:
    """Many chat templates keep the reasoning of the last turn alone. Some put no stop token after the earlier ones.

    Each such turn gets a sample of its own, unless you turn that off.
    """
    for count, first in noticed(draft, Notice.STRIPPED):
        yield Problem(
            f"The chat template strips {count} reasoning trace(s) or other text(s) from earlier turns, so they are not "
            f"learned; the first is {first}. data.split_turns=true learns each such turn from a sample of its own.",
            [{"data.split_turns": True}],
        )
    for count, first in noticed(draft, Notice.NO_STOP):
        fix = "data.split_turns=true ends each with the end token."
        if draft.config.data.split_turns:
            fix = "Name a template that ends them with a special token in data.chat_template."
        yield Problem(
            f"The chat template puts no stop token after {count} answer(s), so they do not teach the model to stop; "
            f"the first is {first}. {fix}",
            [] if draft.config.data.split_turns else [{"data.split_turns": True}],
        )


@rule("template-drops-text", keys=("data.chat_template", "data.path", "data.allow_missing"))
def template_drops_text(draft: Draft) -> Iterator[Problem]:
    """Only what the chat template shows can be learned, and if it has generation blocks, only what they hold."""
    dropped = {
        Notice.DROPPED_ANSWER: ("answer(s)", ""),
        Notice.DROPPED_CALL: ("tool call(s)", " Some show only one call a message, or none beside a content."),
        Notice.DROPPED_REASONING: (
            "reasoning trace(s)",
            " Some take reasoning only from reasoning_content, some only between <think> tags in the content, and "
            "some only with enable_thinking in the record's chat_template_kwargs.",
        ),
    }
    for notice, (things, hint) in dropped.items():
        start = f"The chat template leaves {{count}} {things} out of the loss; the first is {{first}}."
        yield from _refused(draft, notice, f"{start} {_ANOTHER_TEMPLATE}{hint}")
    for notice in (Notice.DROPPED_INPUT, Notice.DROPPED_TOOL):
        start = "The chat template leaves out {count} input(s) that answers may rest on; the first is {first}."
        yield from _refused(draft, notice, f"{start} {_ANOTHER_TEMPLATE}")
    yield from _refused(
        draft,
        Notice.CALL_AS_TEXT,
        "{count} function turn(s) are learned as plain answers; the first is {first}. Write each as JSON with a "
        "name and arguments, and name a template that shows tool calls in data.chat_template.",
    )


@rule("field-roles", keys=("data.fields",))
def field_roles(draft: Draft) -> Iterator[Problem]:
    """data.fields gives a role of this kind of data its field, a list of fields to join, or null for none."""
    data = draft.config.data
    roles = FIELD_ROLES.get(data.kind, ()) if draft.config.has_effect("data.fields") else ()
    for role, named in data.fields.items() if roles else ():
        names = named if isinstance(named, list | tuple) else [] if named is None else [named]
        if role not in roles:
            yield Problem(f"data={data.kind} has no role {role}.{did_you_mean(role, roles)} It has {', '.join(roles)}.")
        elif not all(isinstance(name, str | int) for name in names):
            yield Problem(f"data.fields.{role} must be a field's name, or a list of names.")
    if data.column and (same := COLUMN_ROLES.get(data.kind, "")) in data.fields:
        yield Problem(f"data.column and data.fields.{same} name the same thing. Keep one.", [{"data.column": None}])


@rule("record-form", keys=("data.path", "data.fields", "data.allow_missing"))
def record_form(draft: Draft) -> Iterator[Problem]:
    """A file's first record decides its form and the role of each field. Every other record must fit that."""
    messages = {
        Notice.RIVAL_FIELDS: "have two fields for one role; the first has {first}. {mapping}",
        Notice.OTHER_FORM: "do not fit the form of their file; the first has {first}. {mapping}",
        Notice.UNUSED_INPUT: "have an unused field that the answer may rest on; the first has {first}. {mapping}",
        Notice.NO_PROMPT: "have a prompt that is missing, empty, null or NaN; the first is {first}. {mapping}",
        Notice.NO_ANSWER: "have an answer that is missing, null or NaN; the first is {first}. {mapping}",
    }
    for notice, message in messages.items():
        yield from _refused(draft, notice, f"{{count}} record(s) {message}")


@rule("record-fields", keys=("data.path", "data.allow_missing"))
def record_fields(draft: Draft) -> Iterator[Problem]:
    """A field that may bear on the loss is followed, or it is refused."""
    yield from _refused(
        draft,
        Notice.UNFOLLOWED_MARK,
        "{count} mark(s) cannot be followed; the first is {first}. Only the assistant's messages and pairs are "
        'learned, each whole and alike, or not at all with "weight": 0.',
    )
    yield from _refused(
        draft,
        Notice.UNREAD_FIELD,
        "{count} field(s) that may bear on the loss have no effect; the first is {first}. Reasoning belongs in a "
        "message, arguments for the template in chat_template_kwargs, and a system prompt in one place.",
    )
    yield from _refused(
        draft,
        Notice.PAIR_FIELD,
        "{count} field(s) of pairs have no effect; the first is {first}. Only data.as_chat=true adds an input or a "
        "context to the prompt.",
        [{"data.as_chat": True}],
    )
    yield from _refused(
        draft,
        Notice.UNKNOWN_ROLE,
        "{count} message(s) have an unknown role, and are not learned; the first is {first}. "
        "Give those that should be learned the role assistant.",
    )
    for count, first in noticed(draft, Notice.NULL_ARGUMENT):
        yield Problem(
            f"{count} record(s) teach tool calls with null arguments that no tool of theirs declares; the first is "
            f"{first}. Parquet adds such nulls, and a copy as JSON keeps them. Name the Parquet file, or remove them.",
            severity=WARNING,
        )


@rule("quoted-cells", keys=("data.path", "data.quoted"))
def quoted_cells(draft: Draft) -> Iterator[Problem]:
    """Some programs quote the cells of a TSV file, and some write them as they are. A file need not show which."""
    for _, first in noticed(draft, Notice.QUOTED_CELL):
        yield Problem(
            f"A cell in double quotes may be what is between them, over line breaks too; the first is {first}. "
            "Set data.quoted=true for that reading, or data.quoted=false if the quotes are part of the text.",
            severity=NOTE if "quotes" in draft.config.data.allow_missing else ERROR,
        )


@rule("special-tokens-in-text", keys=("data.path", "data.tokenizer"), severity=WARNING)
def special_tokens_in_text(draft: Draft) -> Iterator[Problem]:
    """A special token that a record spells out becomes that token, as in transformers."""
    for count, first in noticed(draft, Notice.SPECIAL_TOKEN):
        if draft.config.data.kind != "text":
            yield Problem(
                f"{count} record(s) spell out a special token in a message; the first is {first}. It is read as that "
                "token, beside those that the chat template adds. Remove it, unless that is meant."
            )
        else:
            yield Problem(
                f"{count} text(s) spell out a special token; the first is {first}. It is read as that token, and a "
                "text that has its start or end token gets no second one.",
                severity=NOTE,
            )

"""Whether a teacher reads a student's tokens as the student does."""

from collections.abc import Sequence

from trainyard.errors import Refused
from trainyard_plugins.data.tokenizers import load_tokenizer

_TEXT = "Two tokenizers may share their tokens,  and still cut 1234567 naïve words\n\n\tor 東京 otherwise."


def difference(student: str, added: Sequence[str], teacher: str) -> str | None:
    """The teacher may have more tokens. Returns the message, if it has others."""
    try:
        own, other = load_tokenizer(student, added), load_tokenizer(teacher)
    except Refused as error:
        return str(error).replace("Name one in data.tokenizer.", "A teacher needs its own.")
    tokens = [[token] for token in range(own.vocab)]
    token = next((one for one in tokens if own.decode(one) != other.decode(one)), None)
    if token:
        found = f"token {token[0]} is {other.decode(token)!r} to it, and {own.decode(token)!r} to the student"
    elif own.encode([_TEXT])[0].tolist() != other.encode([_TEXT])[0].tolist():
        found = "it cuts a text into other tokens"
    else:
        return None
    return (
        f"{teacher} has another tokenizer: {found}. Name a teacher of the student's family, or let this one write "
        "answers, and fine-tune on those."
    )

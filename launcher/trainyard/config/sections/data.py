from dataclasses import dataclass

from trainyard.config.keys import LEARNING, OPERATIONAL, Needs, key

FROM_FILES = Needs("data from files, such as data=text", lambda c: c.data.kind != "sample")


@dataclass(frozen=True, kw_only=True)
class Data:
    """What the model learns from."""

    kind: str = key("sample", "The data plugin: sample (embedded), text, or an installed one.", LEARNING)
    # Operational, as a resume compares the tokens themselves: files may move.
    path: str | None = key(None, "A text file, or a folder of them.", OPERATIONAL, FROM_FILES)
    seq_len: int = key(64, "Tokens in a sequence.", LEARNING, at_least=1)
    tokenizer: str | None = key(
        None, "bytes, or a Hugging Face name or folder. Unset: the model's own, else bytes.", LEARNING
    )
    cache_dir: str | None = key(
        None, "Where tokens are kept; every node must see it. Unset: ~/.cache/trainyard/data.", OPERATIONAL
    )

"""Text to tokens. transformers is imported only for a tokenizer that needs it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from trainyard.errors import Refused
from trainyard.resolver.shape import BYTES_VOCAB


class Tokenizer(Protocol):
    vocab: int
    opening: list[int]  # what each document starts with
    closing: list[int]

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]: ...


class ByteTokenizer:
    def __init__(self) -> None:
        self.vocab, self.opening, self.closing = BYTES_VOCAB, list[int](), [BYTES_VOCAB - 1]

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


class HuggingFaceTokenizer:
    def __init__(self, name: str) -> None:
        from transformers import AutoTokenizer

        from trainyard_plugins.models.pretrained import locate

        try:
            self.inner = inner = AutoTokenizer.from_pretrained(locate(name), trust_remote_code=False)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise Refused(f"The tokenizer {name} cannot be loaded: {cause} Name one in data.tokenizer.") from error
        self.vocab = len(inner)
        self.opening = [token for token in inner("a")["input_ids"][:1] if token == inner.bos_token_id]
        self.closing = [] if inner.eos_token_id is None else [inner.eos_token_id]

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = self.inner(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [np.array(tokens, np.uint32) for tokens in encoded["input_ids"]]


def load_tokenizer(name: str) -> Tokenizer:
    return ByteTokenizer() if name == "bytes" else HuggingFaceTokenizer(name)

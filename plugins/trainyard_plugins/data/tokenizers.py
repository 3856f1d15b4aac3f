"""Turns text into tokens, as bytes or with a Hugging Face tokenizer."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import chain, pairwise
from operator import itemgetter
from typing import Any, Protocol

import numpy as np

from trainyard.errors import Refused
from trainyard.host.hub import pretrained_arguments
from trainyard.plan.shape import BYTES_VOCAB
from trainyard.versions import install_command
from trainyard_plugins.data.rows import WORD

Span = tuple[int, int]
BYTES_END = "<|endoftext|>"  # how the last token of `bytes` is spelt
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
PLAIN_CHAT_TEMPLATE = (
    "{{ bos_token if bos_token != eos_token }}"
    "{% for message in messages %}"
    "{{ message.role + ':\\n' + message.content + (eos_token if message.role == 'assistant' else '') + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


class Tokenizer(Protocol):
    name: str
    vocab: int
    opening: list[int]  # what each text starts with
    closing: list[int]
    named_tokens: dict[str, str]  # eos_token and its kin, for templates
    special_tokens: list[str]
    added_tokens: dict[str, int]  # texts that are one token wherever they stand, special or not

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    def encode_with_spans(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]]
    ) -> list[tuple[np.ndarray, list[Span]]]:
        """Returns each text's tokens, and for each span of characters the span of the tokens that touch it."""

    def decode(self, tokens: Sequence[int]) -> str: ...


class ByteTokenizer:
    def __init__(self, added: Sequence[str] = ()) -> None:
        self.special_tokens = list(dict.fromkeys([BYTES_END, *added]))
        self.added_tokens = {text: token for token, text in enumerate(self.special_tokens, BYTES_VOCAB - 1)}
        self.name, self.vocab = "bytes", BYTES_VOCAB - 1 + len(self.special_tokens)
        self.opening, self.closing = list[int](), [BYTES_VOCAB - 1]
        self.named_tokens = {"eos_token": BYTES_END}
        self._special = re.compile(
            "|".join(map(re.escape, sorted(self.special_tokens, key=len, reverse=True))).encode()
        )

    def _bytes(self, text: str) -> bytes:
        return self._special.sub(b"\xff", text.encode())  # UTF-8 never uses this byte

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        parts = [self._bytes(text) for text in texts]
        tokens = np.frombuffer(b"".join(parts), np.uint8).astype(WORD)
        special = tokens == 0xFF
        if special.any():
            spelt = (found.decode() for text in texts for found in self._special.findall(text.encode()))
            tokens[special] = [self.added_tokens[text] for text in spelt]
        ends = np.cumsum([len(part) for part in parts]).tolist()
        return [tokens[end - len(part) : end] for part, end in zip(parts, ends, strict=True)]

    def encode_with_spans(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]]
    ) -> list[tuple[np.ndarray, list[Span]]]:
        results = []
        for tokens, text, inner in zip(self.encode(texts), texts, spans, strict=True):
            tokens_before = {0: 0}
            for start, end in pairwise(sorted({0, *chain(*inner)})):
                tokens_before[end] = tokens_before[start] + len(self._bytes(text[start:end]))
            results.append((tokens, [(tokens_before[start], tokens_before[end]) for start, end in inner]))
        return results

    def decode(self, tokens: Sequence[int]) -> str:
        names = {token: text for text, token in self.added_tokens.items()}
        spelt = (bytes([t]) if t < 256 else names.get(t, f"<{t}>").encode() for t in tokens)
        return b"".join(spelt).decode(errors="replace")


def add_tokens(tokenizer: Any, added: Sequence[str]) -> None:
    """Makes each text one special token of a transformers tokenizer. One that is a token already keeps its number."""
    from tokenizers import AddedToken

    tokenizer.add_tokens([AddedToken(text, special=True, normalized=False) for text in added], special_tokens=True)


class HuggingFaceTokenizer:
    def __init__(self, name: str, added: Sequence[str] = ()) -> None:
        try:
            from transformers import AutoTokenizer

            loaded = AutoTokenizer.from_pretrained(**pretrained_arguments(name))
            if not hasattr(loaded, "backend_tokenizer"):
                raise ValueError(f"{type(loaded).__name__} is not built on the tokenizers library")
        except ModuleNotFoundError as error:
            raise Refused(f"The tokenizer {name} needs {error.name}. Run: {install_command('hf')}") from error
        except Exception as error:  # these libraries raise the plain Exception too
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise Refused(f"The tokenizer {name} cannot be loaded: {cause}. Name one in data.tokenizer.") from error
        add_tokens(loaded, added)
        self.named_tokens = {role: str(getattr(loaded, role)) for role in _ROLES if getattr(loaded, role, None)}
        self.loaded = loaded
        self.backend = backend = loaded.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        end = backend.token_to_id(self.named_tokens.get("eos_token", ""))
        self.name, self.vocab = name, backend.get_vocab_size()
        example = backend.encode("a")
        self.opening: list[int] = example.ids[: (*example.sequence_ids, 0).index(0)]
        self.closing: list[int] = [] if end is None else [end]
        whole = backend.get_added_tokens_decoder()
        self.added_tokens = {token.content: number for number, token in whole.items()}
        self.special_tokens = [
            *self.named_tokens.values(),
            *(token.content for token in whole.values() if token.special),
        ]
        backend.post_processor = None  # it would trim the spaces from offsets

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(one.ids, WORD) for one in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_spans(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]]
    ) -> list[tuple[np.ndarray, list[Span]]]:
        results = []
        for one, inner in zip(self.backend.encode_batch(texts, add_special_tokens=False), spans, strict=True):
            offsets = one.offsets
            touching = [
                (bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0)))
                for start, end in inner
            ]
            results.append((np.array(one.ids, WORD), touching))
        return results

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(list(tokens), skip_special_tokens=False)


def load_tokenizer(name: str, added: Sequence[str] = ()) -> Tokenizer:
    return ByteTokenizer(added) if name == "bytes" else HuggingFaceTokenizer(name, added)

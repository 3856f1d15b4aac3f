"""What is asked of a sampler, and what it gives."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol


class Request(NamedTuple):
    prompt: list[int]
    seeds: list[int]  # one for each completion
    max_tokens: int


class Decoding(NamedTuple):
    stops: Collection[int]
    temperature: float  # 0 takes the likeliest token
    vocab: int | None = None  # tokens from here on are never taken


class Completion(NamedTuple):
    tokens: list[int]  # with the stop token, unless it was cut off
    log_probs: list[float]  # as each was drawn, with the temperature


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]]:
        """A collective. Ranks that hold one copy of the model bring the same requests, and others their own."""

"""Finds a tokenizer's special tokens in a text, and the tags that look like them."""

import re

from trainyard_plugins.data.tokenizers import Tokenizer

_TAG = r"<[^\s<>]{1,60}>|\[/?[A-Z_]{2,40}\]|\[\|\w{1,40}\|\]"
_PART_OF_AN_ANSWER = ("<think>", "</think>")


class SpecialTokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.ids, self.end = tokenizer.added_tokens, tokenizer.named_tokens.get("eos_token", "")
        self._special = {text for text in tokenizer.special_tokens if text.strip()}
        # There may be thousands, and nearly all have the shape of a tag.
        others = sorted((text for text in self._special if not re.fullmatch(_TAG, text)), key=len, reverse=True)
        self._pattern = re.compile("|".join([*map(re.escape, others), _TAG]))
        self._initials = {text[0] for text in self._special}

    def tags(self, text: str) -> list[re.Match[str]]:
        """Returns what is a token of its own, or looks like one."""
        return list(self._pattern.finditer(text))

    def is_token(self, tag: str) -> bool:
        return tag in self.ids

    def first_in(self, text: str) -> str | None:
        """Returns the first special token that a user's text spells out."""
        if not any(map(text.__contains__, self._initials)):
            return None
        found = (tag for tag in self._pattern.findall(text) if tag in self._special and tag not in _PART_OF_AN_ANSWER)
        return next(found, None)

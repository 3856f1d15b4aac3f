"""Loads a Hugging Face tokenizer, without the seconds that importing transformers takes where that is safe.

transformers rebuilds most tokenizers from their class and ignores parts of tokenizer.json, so reading that
file alone can give other tokens than users of the model will get. Only two cases are read directly.
"""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from trainyard.resolver.facts.hub import cached_config

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_AS_SAVED = ("PreTrainedTokenizerFast", "TokenizersBackend")
_GPT2 = ("GPT2Tokenizer", "GPT2TokenizerFast")
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
# For other model types transformers may overrule the class that the files name.
_MODEL_TYPES = (None, "gpt2", "llama")
_NEEDS_TRANSFORMERS = ("auto_map", "add_bos_token", "add_eos_token", "split_special_tokens", "add_prefix_space")


class Loaded(NamedTuple):
    backend: Any  # a tokenizers.Tokenizer
    named_tokens: dict[str, str]
    chat_template: str | None


def load_with_transformers(name: str) -> Loaded:
    from transformers import AutoTokenizer

    inner = AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)  # noqa: PTH111
    if not hasattr(inner, "backend_tokenizer"):
        raise ValueError(f"{type(inner).__name__} is not built on the tokenizers library")
    named = {role: str(token) for role in _ROLES if (token := getattr(inner, role, None))}
    template = inner.chat_template
    return Loaded(inner.backend_tokenizer, named, template.get("default") if isinstance(template, dict) else template)


def load_directly(name: str) -> Loaded | None:
    """None unless the files are on this machine and are known to mean the same to transformers."""
    folder = Path(name).expanduser()
    if not folder.is_dir() and (cached := cached_config(name)):
        folder = cached.parent
    if not all((folder / file).is_file() for file in ("tokenizer.json", "tokenizer_config.json")):
        return None
    settings, model_type = _json(folder / "tokenizer_config.json"), _json(folder / "config.json").get("model_type")
    kind = settings.get("tokenizer_class") or (_GPT2[0] if model_type == "gpt2" else None)
    if "added_tokens_decoder" not in settings:
        settings |= _json(folder / "special_tokens_map.json")
    template_file = folder / "chat_template.jinja"
    template = template_file.read_text(encoding="utf-8") if template_file.is_file() else settings.get("chat_template")
    if (
        kind not in (*_AS_SAVED, *_GPT2)
        or model_type not in _MODEL_TYPES
        or any(settings.get(option) for option in _NEEDS_TRANSFORMERS)
        or (kind in _AS_SAVED and "add_bos_token" in settings)
        or not isinstance(template, str | None)
        or (folder / "added_tokens.json").exists()
    ):
        return None

    import tokenizers

    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    named = {role: _content(settings[role]) for role in _ROLES if settings.get(role)}
    if kind in _GPT2:
        if backend.normalizer or getattr(backend.model, "ignore_merges", True):
            return None
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        named = {role: token for role, token in _GPT2_TOKENS.items() if role not in settings} | named
    listed = [*named.values(), *settings.get("added_tokens_decoder", {}).values()]
    for option in ("additional_special_tokens", "extra_special_tokens"):
        extra = settings.get(option) or ()
        listed += extra.values() if isinstance(extra, dict) else extra
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    return Loaded(backend, named, template) if known.issuperset(map(_content, listed)) else None


def _json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}


def _content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token

"""Writes the tokenizer as its source has it, with only the run's changes.

What transformers saves today, its earlier versions and llama.cpp misread or refuse.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainyard.config.schema import Config
from trainyard.runs.basis import CONFIG, Named
from trainyard_plugins.export.sources import Sources

SETTINGS, BACKEND, TEMPLATE = "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"
_FLAGS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


def write_tokenizer(config: Config, sources: Sources, tokenizer: Any, folder: Path) -> None:
    """`tokenizer` is the run's, with its template, its added tokens and a reward model's pad token."""
    if sources.tokenizer is None:
        tokenizer.save_pretrained(folder)
        with _edited(folder / SETTINGS) as settings:
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        return
    files = Named.of(config)._replace(tokenizer=sources.tokenizer).files("tokenizer")
    files.pop(CONFIG, None)
    for name, file in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / name)
    with _edited(folder / SETTINGS) as settings:
        # Unstated, the class follows the model's type, and the export's may be another.
        if config.data.tokenizer and "tokenizer_class" not in settings:
            name = type(tokenizer).__name__
            settings["tokenizer_class"] = "PreTrainedTokenizerFast" if name == "TokenizersBackend" else name
        if config.data.has_messages and sources.template:
            _replace_template(settings, tokenizer.chat_template, folder)
        if config.data.is_built_in and config.data.added_tokens:
            _add_tokens(settings, tokenizer, config.data.added_tokens, folder)
        if config.task.has_score_head and tokenizer.pad_token and not settings.get("pad_token"):
            settings["pad_token"] = tokenizer.pad_token


def _replace_template(settings: dict[str, Any], template: str, folder: Path) -> None:
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    (folder / "chat_template.json").unlink(missing_ok=True)  # which a processor would prefer
    (folder / TEMPLATE).write_text(template, encoding="utf-8")
    if "chat_template" in settings:
        settings["chat_template"] = template


def _add_tokens(settings: dict[str, Any], tokenizer: Any, added: tuple[str, ...], folder: Path) -> None:
    """Each reader has its own place for them."""
    tokens = {
        number: {flag: getattr(token, flag) for flag in _FLAGS}
        for number, token in sorted(tokenizer.added_tokens_decoder.items())
    }
    settings["added_tokens_decoder"] = {str(number): token for number, token in tokens.items()}
    with _edited(folder / "added_tokens.json") as numbers:
        numbers |= {token["content"]: number for number, token in tokens.items() if token["content"] in added}
    if (folder / BACKEND).is_file():
        with _edited(folder / BACKEND) as backend:
            backend["added_tokens"] = [{"id": number, **token} for number, token in tokens.items()]


@contextmanager
def _edited(path: Path) -> Iterator[dict[str, Any]]:
    """The file is written only if its content has changed."""
    text = path.read_bytes() if path.is_file() else b"{}"
    content = json.loads(text)
    yield content
    if content != json.loads(text):
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

"""Chooses the chat template for a record, and renders messages with it."""

import json
import re
import time
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from trainyard.config.sections.data import Data
from trainyard.config.yaml_file import read_text
from trainyard.errors import Refused
from trainyard.host.hub import pretrained_arguments
from trainyard.plan.data import BUILT_IN_TEMPLATES, names_a_model
from trainyard_plugins.data.prepare.chat.built_in import built_in_template
from trainyard_plugins.data.prepare.chat.conversations import REASONING_FIELDS, Message
from trainyard_plugins.data.prepare.chat.markers import BLOCK_END, BLOCK_START
from trainyard_plugins.data.prepare.records import BadRecord
from trainyard_plugins.data.tokenizers import PLAIN_CHAT_TEMPLATE, HuggingFaceTokenizer, Tokenizer

_GENERATION_TAG = re.compile(r"(\{%[-+]?)\s*(end)?generation\s*([-+]?%\})")
_FIXED_DAY = time.strptime("2025-01-01", "%Y-%m-%d")


class TemplateRefuses(BadRecord):
    """The template raised an error on these messages."""


def chosen_template(data: Data, opens_texts: bool) -> str | None:
    """Returns the template that the run uses in place of the tokenizer's own, if any."""
    if not data.has_messages or data.chat_template is None:
        return None
    if data.chat_template in BUILT_IN_TEMPLATES:
        return built_in_template(data.chat_template, opens_texts)
    if names_a_model(data.chat_template):
        return _template_of(data.chat_template)
    return read_text(Path(data.chat_template).expanduser())


def _template_of(model: str) -> str:
    try:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(**pretrained_arguments(model)).get_chat_template()
    except Exception as error:  # these libraries raise the plain Exception too
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
        raise Refused(f"{model} gives no chat template: {cause}. Name a chat model in data.chat_template.") from error


class ChatTemplate:
    """Renders through transformers. Only the bytes tokenizer, which works without that library, uses Jinja alone."""

    def __init__(self, data: Data, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.chosen = tokenizer, chosen_template(data, bool(tokenizer.opening))
        self._name = data.chat_template or f"The chat template of {tokenizer.name}"

    def source(self, arguments: dict[str, Any]) -> str:
        """Returns the template for a record. A tokenizer may have another one for records with tools."""
        if self.chosen or not isinstance(self._tokenizer, HuggingFaceTokenizer):
            return self.chosen or PLAIN_CHAT_TEMPLATE
        try:
            return self._tokenizer.loaded.get_chat_template(tools=arguments.get("tools"))
        except ValueError as error:
            if self._of_the_processor:
                return self._of_the_processor
            raise Refused(
                f"The tokenizer {self._tokenizer.name} has no chat template for these records. "
                "Set data.chat_template=plain, or name a file with a Jinja template there."
            ) from error

    @cached_property
    def _of_the_processor(self) -> str | None:
        """Older models with a tower keep their one template there."""
        from transformers.utils import cached_file

        named = pretrained_arguments(self._tokenizer.name)
        repository, revision = named["pretrained_model_name_or_path"], named["revision"]
        try:
            file = cached_file(repository, "chat_template.json", revision=revision, local_files_only=True)
            return json.loads(read_text(Path(file)))["chat_template"]
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def render(
        self, messages: list[Message], arguments: dict[str, Any], prompt: bool = False, mark_blocks: bool = False
    ) -> str:
        original = self.source(arguments)
        source = _on_fixed_day(_with_block_markers(original) if mark_blocks else original)
        try:
            if isinstance(self._tokenizer, HuggingFaceTokenizer):
                return self._tokenizer.loaded.apply_chat_template(
                    messages, chat_template=source, tokenize=False, add_generation_prompt=prompt, **arguments
                )
            names = {"tools": None, "documents": None, **self._tokenizer.named_tokens, **arguments}
            aliased = [_with_reasoning_aliases(message) for message in messages]
            return _compile(source).render(names, messages=aliased, add_generation_prompt=prompt)
        except jinja2.TemplateSyntaxError as error:
            line = error.lineno - (source.count("\n") - original.count("\n"))
            raise Refused(f"{self._name}:{line}: {error.message} Name a sound one in data.chat_template.") from error
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateRefuses(
                f"the chat template refuses this record: {str(error).rstrip('.')}. "
                "Mend it, or change data.chat_template."
            ) from error


@lru_cache
def _on_fixed_day(source: str) -> str:
    """Fixes the date. A template that prints today's would give other tokens tomorrow, and no run could resume."""
    if "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall(r"%-?[a-zA-Z]", source)))
    filled_in = "".join(f" | replace({code!r}, {time.strftime(code, _FIXED_DAY)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filled_in + " }}{% endmacro %}\n" + source


@lru_cache
def _with_block_markers(source: str) -> str:
    def marked(tag: re.Match[str]) -> str:
        opening, end, closing = tag.groups("")
        return f"{opening} if true %}}{BLOCK_END if end else BLOCK_START}{{% endif %}}{{% {end}generation {closing}"

    return _GENERATION_TAG.sub(marked, source)


def _with_reasoning_aliases(message: Message) -> Message:
    for name in REASONING_FIELDS:
        if name in message:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache
def _compile(source: str) -> jinja2.Template:
    """Compiles a template in a sandbox, with the options and names that transformers gives it."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals["raise_exception"] = _raise_exception
    return environment.from_string(_GENERATION_TAG.sub(r"\1 \2with \3", source))

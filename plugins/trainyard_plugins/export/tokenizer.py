"""The run's tokenizer, as transformers loads it."""

from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from trainyard.config.schema import Config
from trainyard.errors import Refused
from trainyard.host.hub import pretrained_arguments
from trainyard.migrations import FORMAT_2, stop_tokens_of_format_2
from trainyard.plan import Plan
from trainyard_plugins.data.prepare.chat.template import chosen_template
from trainyard_plugins.data.tokenizers import BYTES_END, PLAIN_CHAT_TEMPLATE, add_tokens
from trainyard_plugins.export.sources import Sources


def run_tokenizer(config: Config, sources: Sources) -> Any:
    """With the run's chat template and added tokens. None if a dataset of the user's own chose the tokens."""
    if (name := sources.tokenizer or "bytes") == "bytes" and not config.data.is_built_in:
        return None
    try:
        tokenizer = byte_tokenizer() if name == "bytes" else _from_files(name)
    except Exception as error:  # these libraries raise the plain Exception too
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise Refused(f"The run's tokenizer {name} cannot be loaded: {cause}. Put it back where it was.") from error
    if config.data.is_built_in:
        add_tokens(tokenizer, config.data.added_tokens)
    opens_texts = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
    tokenizer.chat_template = (
        chosen_template(replace(config.data, chat_template=sources.template), opens_texts) or tokenizer.chat_template
    )
    return tokenizer


def stop_token_ids(plan: Plan, tokenizer: Any) -> list[int]:
    """Returns the tokens that end the assistant's turns in what the run learned. `tokenizer` is `run_tokenizer`'s."""
    if not plan.config.data.has_messages or plan.data is None:
        return []
    return stop_tokens_of_format_2(tokenizer) if plan.data.format == FORMAT_2 else list(plan.data.stop_tokens)


def _from_files(name: str) -> Any:
    return AutoTokenizer.from_pretrained(**pretrained_arguments(name))


def byte_tokenizer() -> Any:
    """Byte-level BPE without a single merge: each byte is the token of its own value."""
    tokenizer = Tokenizer(models.BPE({letter: byte for byte, letter in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=BYTES_END, pad_token=BYTES_END, chat_template=PLAIN_CHAT_TEMPLATE
    )

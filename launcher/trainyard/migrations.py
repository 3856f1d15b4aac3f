"""What earlier releases stored, as it is understood today. Nothing else knows how they differed."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from trainyard.config.schema import holds_text
from trainyard.config.sections.data import Data, Missing

# Runs and sweeps from before unset keys were chosen. These are the values of the keys that their Plans may lack,
FIXED_DEFAULTS: dict[str, Any] = {
    "data.overlong": "cut",
    "data.keep_tail": False,
    "data.allow_missing": list(get_args(Missing)),
    "data.split_turns": False,
    "data.isolate_held_out": False,
    "data.in_place": False,
}
FIXED_SEQ_LEN = {"chat": 512, "preference": 1024}  # and the lengths that the options of the group `data` set

# Token caches. No new run uses these formats, as each misread some files. A run goes on with its own of format 3.
FORMAT_2, FORMAT_3 = 2, 3  # the first stored no number, no checksums and no stop tokens
_KEYS_OF_FORMAT_3 = (
    "kind", "path", "weights", "column", "encoding", "token_dtype", "seq_len", "packing", "tokenizer", "chat_template",
    "split_turns", "added_tokens", "quoted", "as_chat", "dataset", "subset", "revision", "split", "eval_split",
    "max_records", "eval_path", "eval_fraction", "cache_dir", "_target_", "args",
)  # fmt: skip
_KEYS_OF_FORMAT_2 = (*_KEYS_OF_FORMAT_3[:10], *_KEYS_OF_FORMAT_3[-5:])
_AS_THEY_PREPARED = Data(overlong="cut", keep_tail=False, split_turns=False, isolate_held_out=False, in_place=False)
REFUSED_SINCE = (
    "An earlier version of Trainyard started the run in run.dir. If it took what is refused now, it prepared the data "
    "wrongly, and the run cannot be resumed. To go on from its weights once this is mended, set run.dir=NEW_FOLDER "
    "train.init_from={run}"
)
_MISREAD_BY_FORMAT_2 = {
    "chat": "which tokens of a conversation are learned or what its template is given",
    "text": "doubling a start or end token that a text had already, or in the quotes of a TSV file",
    "tokens": "passing over a mask of what not to learn",
}


def migrated_plan(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a plan.json as it would be written today."""
    stored = _with_memory_fix(stored) | {"fallbacks": list(map(_with_memory_fix, stored.get("fallbacks", ())))}
    if "chosen" in stored:
        in_rows = {"data.in_place": False}
        return stored | {"config": in_rows | stored["config"], "learning": in_rows | stored["learning"]}
    config, learning = FIXED_DEFAULTS | stored["config"], FIXED_DEFAULTS | stored["learning"]
    return stored | {"config": config, "learning": learning, "chosen": {}, "roles_by_shape": True}


def _with_memory_fix(layout: dict[str, Any]) -> dict[str, Any]:
    return {"memory_fix" if name == "leaner" else name: value for name, value in layout.items()}


def cache_description(format: int, data: Data, stamps: object, tokenizer: object) -> str:
    """Returns the text by whose digest that format named a folder, or "" if it could not prepare with these keys."""
    names = _KEYS_OF_FORMAT_3 if format == FORMAT_3 else _KEYS_OF_FORMAT_2
    if any(value != getattr(_AS_THEY_PREPARED, name) for name, value in vars(data).items() if name not in names):
        return ""
    keys = ", ".join(f"{name}={getattr(data, name)!a}" for name in names)
    return f"({format}, (Data({keys}), {stamps!a}, {tokenizer!a}))"


def misreading(prepared: Mapping[str, Any], kind: str) -> str:
    """Says why the same files may give other tokens now. `prepared` is the `data` of a stored Plan."""
    how = _MISREAD_BY_FORMAT_2.get(kind) if prepared.get("format") != FORMAT_3 else None
    how = how or "passing over a field, a header or a value that is missing"
    return f"the earlier version of Trainyard that started it prepared the data wrongly, in {how}"


def stop_tokens_of_format_2(tokenizer: Any) -> list[int]:
    """Its runs learned the special token right after an answer, or else the end token."""
    special = {token.content: number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    pattern = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)"
    exchange = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    exchanges = [*exchange, exchange[0], {**exchange[1], "reasoning_content": "Let me think."}]
    text = ""
    with suppress(Exception):  # a template is a program, and may raise anything
        text = tokenizer.apply_chat_template(exchanges, tokenize=False)
    stops = [special.get(stop, tokenizer.eos_token_id) for stop in re.findall(rf"Because\.\s*({pattern})?", text)]
    stops = stops or [tokenizer.eos_token_id]
    within_a_turn = {special[stop] for stop in re.findall(rf"Let me think\.\s*({pattern})", text)} - {stops[-1]}
    return sorted(set(stops) - within_a_turn - {None})


def sweep_has_fixed_defaults(record: Mapping[str, Any]) -> bool:
    """`record` is the content of a sweep.json, or empty."""
    return "axes" in record and not record.get("chooses")


def sweep_reads_text_as_numbers(folder: Path, record: Mapping[str, Any]) -> bool:
    """Says whether the sweep knows the text 8.10 as 8.1, in its points' names and in its search."""
    return sweep_has_fixed_defaults(record) and not (folder / ".named-as-typed").exists()


def value_read_as_number(name: str, value: str) -> str:
    """Returns a swept key's value as such a sweep knows it."""
    from trainyard.config.overrides import parse_override  # ranks read Plans too, and need none of Hydra

    return parse_override(f"{name}={value}").get_value_element_as_str() if holds_text(name) else value


def axis_read_as_numbers(axis: str) -> str:
    """Returns a text that is equal for an axis as it is written, and as such a sweep recorded it."""
    from trainyard.config.overrides import override_name, parse_override

    return f"{override_name(axis)}={getattr(parse_override(axis).value(), 'list', axis)}"

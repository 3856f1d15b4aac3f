from argparse import ArgumentParser, Namespace
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from trainyard.cli.options import add_json_option, print_json
from trainyard.config.schema import KEYS, SECTIONS, Key
from trainyard.resolver.catalogue import CHOICES, bounds, section_summary

_TYPES = {int: "integer", float: "number", bool: "boolean", str: "string", NoneType: "null"}
_BOUNDS = {"at_least": "minimum", "above": "exclusiveMinimum", "at_most": "maximum", "below": "exclusiveMaximum"}
_DECIDED_LATER = {"type": "string", "pattern": r"\$\{|^\?\?\?$"}
# Parsers of YAML 1.1 take 1e-4 for text.
_EXPONENT = {"type": "string", "pattern": r"^[-+]?[0-9.]+[eE][-+]?[0-9]+$"}


def configure(parser: ArgumentParser) -> None:
    add_json_option(parser)  # it is JSON either way
    parser.epilog = (
        "example:\n  trainyard schema > trainyard.schema.json\n"
        "then begin a config file with:\n  # yaml-language-server: $schema=trainyard.schema.json"
    )


def run(arguments: Namespace) -> int:
    print_json(json_schema())
    return 0


def json_schema() -> dict[str, Any]:
    """Returns the JSON Schema of a primary config or an experiment."""
    root = _section("")
    root["properties"]["defaults"] = {
        "type": "array",
        "description": "Hydra's defaults list: an option for each group.",
    }
    title = {"title": "Trainyard config", "description": "A primary config, or an experiment."}
    return {"$schema": "http://json-schema.org/draft-07/schema#", **root, **title}


def _section(section: str) -> dict[str, Any]:
    inner = {name: _section(name) for name in SECTIONS if name and name.rpartition(".")[0] == section}
    inner |= {name: _key(key) for name, key in KEYS.items() if name.rpartition(".")[0] == section}
    return {
        "type": ["object", "null"],
        "description": section_summary(section),
        "properties": {name.rpartition(".")[2]: schema for name, schema in inner.items()},
        "additionalProperties": False,
    }


def _key(key: Key) -> dict[str, Any]:
    forms = _forms(key.type | None if key.info.is_chosen else key.type, key)
    default = None if key.info.is_chosen else key.default
    schema = {"description": key.info.doc, "default": default, "anyOf": [*forms, _DECIDED_LATER]}
    is_text = str in (key.type, *get_args(key.type)) and get_origin(key.type) not in (dict, tuple)
    return schema | ({"examples": CHOICES[key.name]} if is_text and key.name in CHOICES else {})


def _forms(kind: Any, key: Key) -> list[dict[str, Any]]:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return [form for part in parts for form in _forms(part, key)]
    if origin is Literal:
        return [{"enum": list(parts)}]
    if origin is tuple:
        length = {} if parts[-1] is ... else {"minItems": len(parts), "maxItems": len(parts)}
        return [{"type": "array", "items": {"anyOf": [*_forms(parts[0], key), _DECIDED_LATER]}, **length}]
    if is_typeddict(kind):
        inner = {name: {"anyOf": [*_forms(part, key), _DECIDED_LATER]} for name, part in get_type_hints(kind).items()}
        required = sorted(kind.__required_keys__)
        return [{"type": "object", "properties": inner, "required": required, "additionalProperties": False}]
    if origin is dict:
        return [{"type": ["object", "null"]}]
    if kind in (int, float):
        return [{"type": _TYPES[kind], **{_BOUNDS[name]: bound for name, bound in bounds(key).items()}}, _EXPONENT]
    return [{"type": _TYPES[kind]} if kind in _TYPES else {}]

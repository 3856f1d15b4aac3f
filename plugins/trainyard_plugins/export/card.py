"""The model card of an export. It may be published, so it names a file without its folders, and holds no secret."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from trainyard.config.overrides import format_value
from trainyard.config.schema import INPUT_KEYS
from trainyard.config.typed_secrets import variable_for_secret
from trainyard.host.hub import HUB_NAME
from trainyard.plan import Plan
from trainyard.plan.data import NO_COMMIT
from trainyard.redaction import redact, secret_variables
from trainyard.runs.folder import RunFolder
from trainyard.runs.journal import record_of
from trainyard.storage import read_json_if_intact
from trainyard.units import format_metric, printable

_NAME_FILES = (*INPUT_KEYS, "train.branch_from")
_OF_THE_DATA = (
    "data.path",
    "data.dataset",
    "data.subset",
    "data.split",
    "data.eval_path",
    "data.eval_split",
    "data.chat_template",
)


def _is_on_hub(name: str) -> bool:
    return bool(HUB_NAME.fullmatch(name)) and not Path(name).exists() and not Path(name.partition("/")[0]).exists()


def _public(plan: Plan, name: str) -> Any:
    value = plan.config[name]
    if name in plan.references or variable_for_secret(name, value, secret_variables()) or name.endswith(".args"):
        return value and "(not shown)"
    if name not in _NAME_FILES or not value:
        return value
    items = [value] if isinstance(value, str) else value
    may_be_on_hub = name not in ("data.path", "data.eval_path", "lora.init_from") and not name.startswith("train.")
    short = [item if may_be_on_hub and _is_on_hub(item) else PurePosixPath(item).name for item in items]
    return short if short[1:] else short[0]


def _code(value: Any) -> str:
    """Within a code span nothing is markup, but for a table's bar and the span's own quotes."""
    text = printable(redact(value if isinstance(value, str) else format_value(value))).replace("|", "\\|")
    quotes = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{quotes} {text} {quotes}" if len(quotes) > 1 else f"`{text}`"


def _table(title: str, values: dict[str, Any]) -> list[str]:
    rows = [f"| {_code(name)} | {_code(value)} |" for name, value in values.items() if value not in (None, (), {}, "")]
    return [f"## {title}", "", "| | |", "|---|---|", *rows, ""] if rows else []


def _header(plan: Plan, adapter: bool) -> dict[str, Any]:
    config, header = plan.config, dict[str, Any]()
    if not config.model.is_custom:
        header["library_name"] = "peft" if adapter else "transformers"
        writes = "image-text-to-text" if config.model.sees else "text-generation"
        header["pipeline_tag"] = "text-classification" if config.task.has_score_head else writes
    # The hub refuses a card that names a folder here. Only what came from the hub has a commit.
    if config.model.pretrained and config.model.revision and "model.path" not in plan.references:
        header |= {"base_model": config.model.path, "base_model_relation": "adapter" if adapter else "finetune"}
    if plan.data and plan.data.revision and "data.dataset" not in plan.references:
        commits = zip(config.data.datasets, plan.data.revision.split(","), strict=True)
        header["datasets"] = [name for name, commit in commits if commit != NO_COMMIT]
    return header | {"tags": ["trainyard"]}


def model_card(plan: Plan, steps: Sequence[int], adapter: bool) -> str:
    """`steps` are those of the checkpoints that were exported."""
    run = RunFolder(plan.config.run.dir or "")
    plan = Plan.load(run.plan, to_launch=False)  # as it was trained, wherever its files are now
    config = plan.config
    is_tuned = config.model.repository and config.model.pretrained
    start = next(
        (key for key in ("train.init_from", "train.branch_from") if config[key]), "model.path" if is_tuned else None
    )
    kind = "LoRA adapters" if adapter else "A model"
    began = f"from {_code(_public(plan, start))}" if start else "from scratch"
    what = f"the mean of steps {', '.join(map(str, sorted(steps)))}" if steps[1:] else f"step {steps[0]:,}"
    data = {key: _public(plan, key) for key in _OF_THE_DATA if config.has_effect(key)}
    if plan.data:
        data |= {
            "commit": plan.data.revision,
            "sequences": plan.data.samples,
            "held-out sequences": plan.data.held_out_samples or None,
        }
    settings = {key: _public(plan, key) for key in plan.learning if key not in _OF_THE_DATA}
    settings |= {
        "batch.global_size": plan.batch.global_size,
        "train.steps": plan.steps,
        "schedule.warmup_steps": plan.warmup_steps,
    }
    record = {} if steps[1:] else record_of(run.metrics, steps[0]) or {}  # nothing was measured of a mean
    results = {
        key: format_metric(key, value)
        for key, value in record.items()
        if key in ("loss", "tokens", "epoch") or key.startswith("eval_")
    }
    lines = [
        f"---\n{yaml.safe_dump(_header(plan, adapter), sort_keys=False)}---\n",
        f"# {kind} trained {began}\n",
        f"Made with Trainyard. This is {what} of {plan.steps:,}.\n",
        *_table("Results", results),
        *_table("Data", data),
        *_table("Settings", settings),
        *_table("Versions", (read_json_if_intact(run.environment) or {}).get("packages", {})),
    ]
    return "\n".join(lines)

"""The metric that ranks a sweep's points: which one, which end of it, and its value for a run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from trainyard.config.schema import Config
from trainyard.config.sections.sweep import Sweep
from trainyard.errors import Refused, did_you_mean
from trainyard.host.digests import digests
from trainyard.host.downloads import VOCABULARIES
from trainyard.host.hub import tokenizer_name
from trainyard.runs.basis import Named
from trainyard.runs.checkpoints import best_checkpoint, step_of
from trainyard.runs.folder import RunFolder
from trainyard.runs.journal import last_with, record_of, records_between
from trainyard.storage import read_json_if_intact

SMOOTHED_SHARE, MOST_SMOOTHED_STEPS = 0.1, 1000  # the last steps whose mean counts, as one batch is mostly noise
_OF_EVERY_STEP = (
    "step", "loss", "grad_norm", "lr", "loss_scale", "skipped", "optimizer_seconds", "tokens_per_second",
    "step_seconds", "mfu", "peak_memory_bytes", "data_seconds", "forward_seconds", "backward_seconds",
    "communication_seconds", "tokens", "epoch", "time",
)  # fmt: skip
_OF_PAIRS = ("reward_chosen", "reward_rejected", "reward_margin", "accuracy")
_OF_COMPLETIONS = ("completion_tokens", "longest_completion", "cut_off", "entropy")
_OF_A_POLICY = ("reward_deviation", "no_signal", "sampler_gap", "clipped", "kl", "completions_per_second")
_OF_A_STUDENT = ("cross_entropy", "agreement")
_BETTER_IF_HIGHER = ("accuracy", "reward_margin", "agreement", "_per_second", "mfu")
_NOT_SMOOTHED = ("step", "peak_memory_bytes", "tokens", "epoch", "time")


def with_metric(settings: Sweep, configs: Sequence[Config], earlier: tuple[str, str] | None) -> Sweep:
    """Fills in the metric and the goal. `earlier` has those of the sweep that is in the folder already."""
    held_out = [_held_out_keys(config) for config in configs if config.data.holds_out]
    differing = sorted({name for keys in held_out for name in keys if keys[name] != held_out[0].get(name)})
    if held_out and len(_vocabularies(configs)) > 1:
        differing.append("their tokenizers")
    all_hold_out = bool(configs) and len(held_out) == len(configs) and not differing
    usual = "reward" if configs and all(config.task.is_grpo for config in configs) else "loss"
    metric = settings.metric or (earlier[0] if earlier else f"eval_{usual}" if all_hold_out else usual)
    rewards = {name for config in configs if config.task.is_grpo for name in ("reward", *config.task.reward_names)}
    goal = "max" if metric.endswith(_BETTER_IF_HIGHER) or metric.removeprefix("eval_") in rewards else "min"
    if earlier and earlier[0] == metric:
        goal = earlier[1]
    if metric.startswith("eval_") and differing and not earlier:
        raise Refused(
            f"The points differ in {differing[0]}, so each would have {metric} on other held-out tokens. Name one "
            "data.eval_path and one tokenizer for all, or rank by another sweep.metric."
        )
    if configs and not any(map(_has_own_code, configs)):
        known = {name for config in configs for name in _reported(config)}
        if metric not in known:
            raise Refused(_never_reported(metric, known))
    return replace(settings, metric=metric, goal=settings.goal or goal)  # type: ignore[arg-type]


def _held_out_keys(config: Config) -> dict[str, object]:
    data = config.data
    names = ["data.kind", "data.eval_path", "data.eval_split", "data.eval_fraction", "data.column", "data.fields"]
    if data.eval_split or data.eval_fraction:
        names += ["data.dataset", "data.subset", "data.revision"]
    if data.eval_fraction:
        names += ["data.path", "data.split", "data.max_records", "data.isolate_held_out"]
        if not (data.has_messages and data.isolate_held_out):  # it may be a share of the sequences
            names += ["data.seq_len", "data.packing"]
    return {name: config[name] for name in (*names, "data.tokenizer", "data.added_tokens")}


def _vocabularies(configs: Sequence[Config]) -> set[str]:
    """The sizes of one family mostly share theirs, so the files decide. One that is not downloaded yet is left out."""
    found = set()
    for config in {tokenizer_name(config): config for config in configs}.values():
        files = Named.of(config).files("tokenizer")
        if first := next((name for name in VOCABULARIES if name in files), None):
            found.add(digests({first: files[first]})[first])
    return found


def _has_own_code(config: Config) -> bool:
    """Such code may report anything."""
    is_our_task = not config.task.is_own and config.task.kind != "classification"
    return bool(config.train.callbacks) or not (is_our_task and config.data.is_built_in)


def _reported(config: Config) -> Iterator[str]:
    yield from _OF_EVERY_STEP
    of_task: tuple[str, ...] = _OF_PAIRS if config.task.requires.pairs else ("perplexity",)
    if config.task.requires.pairs:
        yield from (*_OF_PAIRS, "pairs_per_second")
    elif config.task.is_grpo or config.task.is_distill:
        of_task = ("reward", *config.task.reward_names, "unscored") if config.task.is_grpo else _OF_A_STUDENT
        of_task += _OF_COMPLETIONS if config.data.has_prompts else ()
        yield from (*of_task, *(_OF_A_POLICY if config.task.is_grpo else ()))
    elif config.data.source_count > 1:
        by_source = [f"loss_source_{number}" for number in range(1, config.data.source_count + 1)]
        yield from by_source
        of_task += tuple(by_source)
    if config.data.holds_out:
        yield from (f"eval_{name}" for name in ("loss", *of_task))


def _never_reported(metric: str, known: set[str]) -> str:
    if metric.startswith("eval_") and "eval_loss" not in known:
        return f"No point will report {metric}, as nothing is held out. Set data.eval_path or data.eval_fraction."
    return (
        f"No point will report {metric}.{did_you_mean(metric, known)} "
        f"Set sweep.metric to one of: {', '.join(sorted(known - {'step'}))}."
    )


def value_of(run: RunFolder, metric: str, step: int | None = None) -> float | None:
    """Returns None if the last value is not finite: a diverged run must not rank by its earlier steps."""
    last = (record_of(run.metrics, step) if step else last_with(run.metrics, metric)) or {}
    if metric.startswith("eval_") and not step:
        last = _best_record(run) or last
    if not isinstance(last.get(metric), int | float):
        return None
    if metric.startswith("eval_") or metric in _NOT_SMOOTHED:
        return float(last[metric])
    window = min(math.ceil(SMOOTHED_SHARE * last["step"]), MOST_SMOOTHED_STEPS)
    records = records_between(run.metrics, last["step"] - window + 1, last["step"])
    return fmean(record[metric] for record in records if isinstance(record.get(metric), int | float))


def _best_record(run: RunFolder) -> dict[str, float] | None:
    """Under train.patience, a run's result is its best checkpoint."""
    config = (read_json_if_intact(run.plan) or {}).get("config", {})
    if not config.get("train.patience"):
        return None
    best = best_checkpoint(run.checkpoints)
    return record_of(run.metrics, step_of(best.name) or 0) if best else None

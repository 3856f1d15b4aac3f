"""`resolve` is pure: the same config and facts give the same Plan and findings."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from trainyard.config.schema import CHOSEN_LAYOUT_KEYS, KEYS, changed_config
from trainyard.host.hub import split_revision
from trainyard.plan import Plan
from trainyard.plan.trainable import has_frozen_weights
from trainyard.resolver.course import course_of
from trainyard.resolver.deepspeed.config import deepspeed_config
from trainyard.resolver.draft import Draft
from trainyard.resolver.estimates.run_time import estimated_step, timed_parts
from trainyard.resolver.estimates.sampling import sampling_of
from trainyard.resolver.findings import ERROR, NOTE, Finding, KeyState
from trainyard.resolver.job_needs import node_memory_gib, save_ahead_seconds
from trainyard.resolver.layouts.fallbacks import fallbacks
from trainyard.resolver.layouts.saving_memory import estimated_memory, memory_saving_changes
from trainyard.resolver.rules.built_in import RULES
from trainyard.resolver.rules.plugins import chosen_rules
from trainyard.resolver.rules.rule import CheckRule
from trainyard.resolver.submitter import rules_left_to_the_job


@dataclass
class Resolution:
    draft: Draft
    findings: list[Finding]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is ERROR]

    @cached_property
    def plan(self) -> Plan | None:
        return None if self.errors else _plan(self.draft)


def resolve(draft: Draft) -> Resolution:
    left_out = rules_left_to_the_job(draft.facts)
    rules = [rule for rule in (*RULES, *chosen_rules(draft.config)) if rule.name not in left_out]
    return Resolution(draft, [finding for rule in rules for finding in _apply(rule, draft)])


def _apply(rule: CheckRule, draft: Draft) -> Iterator[Finding]:
    validated = draft.validated
    for problem in rule.problems(draft):
        keys = rule.keys if problem.keys is None else problem.keys
        keys = tuple(name for name in keys if name not in validated.chosen or validated.shown(name) is not None)
        states = tuple(KeyState(name, validated.shown(name), validated.origin(name)) for name in keys)
        severity = problem.severity or rule.severity
        if rule.waivable and rule.name in draft.config.check.waive and severity is not NOTE:
            yield Finding(rule.name, NOTE, f"Waived: {problem.message}", states)
        else:
            advice = ""
            if rule.waivable and severity is ERROR:
                advice = f" To run all the same: check.waive=[{rule.name}]"
            yield Finding(rule.name, severity, problem.message + advice, states, problem.fixes)


def _plan(draft: Draft) -> Plan:
    config, found, survey = draft.config, draft.facts.model, draft.facts.survey
    if found and found.commit and "model.revision" not in draft.validated.references:  # a branch may move
        config = changed_config(config, {"model.revision": found.commit})
    for name, other in draft.facts.other_models.items():
        if other.repository.commit and name not in draft.validated.references:
            config = changed_config(config, {name: f"{split_revision(config[name])[0]}@{other.repository.commit}"})
    is_partial = has_frozen_weights(config) or config.task.requires.reference or bool(survey and survey.untrained)
    return Plan(
        config=config,
        reads_weights_again=bool(found and config.model.pretrained and is_partial),
        roles_by_shape=draft.facts.run.plan.get("roles_by_shape", draft.facts.run.has_fixed_defaults),
        quantizes_experts=draft.quantizes_experts,
        course=course_of(draft),
        parent=draft.facts.run.branch or draft.facts.run.plan.get("parent"),
        run_id=draft.facts.run.run_id,
        chosen=draft.validated.chosen,
        references=draft.validated.references,
        working_dir=draft.facts.machine.working_dir,
        device=draft.device,
        world_size=draft.world_size,
        procs_per_node=draft.procs_per_node,
        parallel=draft.parallel,
        batch=draft.batch,
        steps=draft.steps,
        warmup_steps=draft.warmup_steps,
        shape=draft.known_shape,
        data=draft.prepared,
        learning=draft.learning,
        node_memory_gib=node_memory_gib(draft),
        save_ahead_seconds=save_ahead_seconds(draft),
        route=draft.route,
        fallbacks=_stored_fallbacks(draft) if draft.facts.launching else [],
        **_of_layout(draft),
    )


def _of_layout(draft: Draft) -> dict[str, Any]:
    """Returns the fields that follow from the degrees, the stage and the micro-batch."""
    memory, step = estimated_memory(draft), estimated_step(draft)
    sampling = sampling_of(draft) if draft.known_shape else None
    return {
        "stage_layers": draft.stage_layers,
        "wait_for_reduction": draft.wait_for_reduction,
        "deepspeed": deepspeed_config(draft),
        "estimated_bytes": memory.tensors if memory else None,
        "estimated_step_seconds": step.total if step else None,
        "estimated_parts": timed_parts(step) if step else None,
        "estimated_memory": asdict(memory) if memory else None,
        "sampling_rows": sampling.rows if sampling else None,
        "samples_gathered": bool(sampling and sampling.gathered_bytes),
        "memory_fix": _advised_changes(draft) if draft.facts.launching else {},
    }


def _stored_fallbacks(draft: Draft) -> list[dict[str, Any]]:
    return [
        {
            "changes": changes,
            "parallel": asdict(smaller.parallel),
            "batch": asdict(smaller.batch),
            **_of_layout(smaller),
        }
        for changes, smaller in fallbacks(draft)
    ]


def _advised_changes(draft: Draft) -> dict[str, Any]:
    """What was chosen is named too, or it would be chosen again, and grow into the room that the changes make."""
    changes = memory_saving_changes(draft)
    if not changes:
        return {}
    chosen = {name: draft.config[name] for name in CHOSEN_LAYOUT_KEYS if draft.was_chosen(name)}
    is_searched = draft.device == "cuda"
    named = {
        name: value
        for name, value in chosen.items()
        if value is not None and (is_searched or value != KEYS[name].default)
    }
    return named | changes

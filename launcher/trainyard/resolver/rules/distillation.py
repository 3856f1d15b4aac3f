"""Learning from a teacher."""

from collections.abc import Iterator

from trainyard.host.hub import TOKENIZER_FILES
from trainyard.host.weight_files import leading_file
from trainyard.plan.families import context_length
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import NOTE, Problem
from trainyard.resolver.rules.rule import rule
from trainyard.versions import install_command, installed


@rule("teacher", keys=("task.teacher",))
def teacher(draft: Draft) -> Iterator[Problem]:
    """The teacher is a causal language model of transformers, and reads the student's tokens as the student does."""
    config, found = draft.config, draft.facts.other_models.get("task.teacher")
    if not config.task.is_distill:
        return
    if not found:
        yield Problem("task=distill needs task.teacher: a model's name on the hub, or its folder.")
        return
    name, repository, survey = draft.validated.shown("task.teacher"), found.repository, found.survey
    if config.model.is_custom or not config.data.is_built_in:
        yield Problem("The tokens of a model or dataset of your own are not known to be the teacher's. Use ours.")
    elif repository.problem:
        yield Problem(repository.problem)
    elif not installed("transformers") and draft.needs_packages_here:
        yield Problem(f"A teacher needs transformers. Run: {install_command('hf')}")
    elif repository.unreachable:
        yield Problem(f"Not checked: {name}, as the hub does not answer.", severity=NOTE)
    elif "plan.json" in repository.files:
        yield Problem(f"{name} is a run. `trainyard export` makes a model of it, which can teach.")
    elif "model_type" not in repository.config or (repository.folder and not leading_file(repository.files)):
        yield Problem(f"{name} lacks a model's config.json or its weights. Name a whole model.")
    elif survey and (survey.problem or survey.weights_problem or survey.holds_classifier):
        cause = survey.problem or survey.weights_problem or "It is a sequence classifier."
        yield Problem(f"{name} cannot teach. {cause.replace('model.path', 'task.teacher')}")
    elif repository.folder and repository.files.isdisjoint(TOKENIZER_FILES):
        yield Problem(f"{name} holds no tokenizer, so it is not known to share the student's. Save that into it.")
    elif draft.facts.tokenizer_difference:
        is_free = not config.model.path and not config.data.added_tokens
        yield Problem(draft.facts.tokenizer_difference, [{"data.tokenizer": name}] if is_free else [])


@rule("teacher-context", keys=("task.teacher", "data.seq_len"))
def teacher_context(draft: Draft) -> Iterator[Problem]:
    """The teacher sees each whole sequence."""
    found, tokens = draft.facts.other_models.get("task.teacher"), draft.config.row_tokens
    context = found and context_length(found.survey.settings if found.survey else found.repository.config)
    if context and tokens > context:
        name = "rollout.max_tokens" if draft.config.data.has_prompts else "data.seq_len"
        shorter = draft.config[name] + context - tokens
        yield Problem(
            f"Sequences of {tokens} tokens are longer than the teacher's context of {context}.",
            [{name: shorter}] if shorter > 0 else [],
        )


@rule("teacher-layout", keys=("parallel.cp",))
def teacher_layout(draft: Draft) -> Iterator[Problem]:
    """The teacher runs on whole sequences."""
    if draft.config.task.is_distill and draft.config.parallel.cp > 1:
        yield Problem("The teacher cannot run on a part of each sequence.", [{"parallel.cp": 1}])

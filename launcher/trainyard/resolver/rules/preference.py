"""Training on preference pairs."""

from collections.abc import Iterator

from trainyard.plan.data import Notice
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import NOTE, WARNING, Problem
from trainyard.resolver.rules.records import noticed
from trainyard.resolver.rules.rule import rule


@rule("task-fits-data", keys=("task.kind", "data.kind"))
def task_fits_data(draft: Draft) -> Iterator[Problem]:
    """An objective that compares the two sides of a pair, as task=dpo and task=reward do, needs data=preference."""
    task, data = draft.config.task, draft.config.data
    has_pairs = data.is_built_in and data.kind == "preference"
    if task.requires.pairs and not has_pairs:
        who = "Your objective" if task.is_own else f"task={task.kind}"
        yield Problem(
            f"{who} needs pairs: data=preference, with a file of them in data.path.",
            [{"data": "preference"}] if draft.facts.data.likely_kind == "preference" else [],
        )
    elif has_pairs and not (task.requires.pairs or task.is_own):
        yield Problem(
            f"task={task.kind} would learn the rejected answers too. Use task=dpo or task=reward.",
            [{"task": "dpo"}, {"task.kind": "dpo"}],
        )


@rule("pairs-model", keys=("task.kind", "model.kind"))
def pairs_model(draft: Draft) -> Iterator[Problem]:
    """Both sides of a pair lie in one sequence, so the model must keep documents apart."""
    if draft.config.task.requires.pairs and draft.config.model.is_custom:
        yield Problem(
            "A model of your own is not told where a document ends, so each rejected answer would see the chosen one. "
            "Use the built-in decoder or model=hf."
        )


@rule("reward-model", keys=("task.kind", "model.path"))
def reward_model(draft: Draft) -> Iterator[Problem]:
    """A reward model is the family's sequence classifier: the language model with one score in place of the logits."""
    config, survey = draft.config, draft.facts.survey
    if config.task.has_score_head and config.model.is_custom and not config.task.requires.pairs:
        yield Problem(
            "A model of your own brings its own output layer. Take the head out of your objective's requirements."
        )
    elif survey and config.task.has_score_head and survey.has_classifier is False:
        yield Problem(
            f"transformers has no plain sequence classifier for a {draft.model_settings['model_type']} model, so no "
            "reward model could be exported. Name a model of another family, or train this one with task=dpo."
        )
    elif survey and survey.holds_classifier and not config.task.has_score_head and not draft.shape.tied:
        yield Problem(
            f"{config.model.path} is a sequence classifier, and has no output layer for tokens. Name a language model, "
            "or go on with task=reward."
        )


@rule("pair-records", keys=("data.path",), severity=WARNING)
def pair_records(draft: Draft) -> Iterator[Problem]:
    """A pair is two different answers to one prompt."""
    for count, first in noticed(draft, Notice.EQUAL_SIDES):
        yield Problem(f"{count} pair(s) have two equal sides, and teach nothing; the first is {first}. Remove them.")
    for count, first in noticed(draft, Notice.UNLIKE_PROMPTS):
        yield Problem(
            f"In {count} pair(s) the conversations part before an answer, so answers to unlike prompts are compared; "
            f"the first is {first}. Give both sides one prompt."
        )


@rule("text-pairs", keys=("data.path", "data.as_chat"), severity=NOTE)
def text_pairs(draft: Draft) -> Iterator[Problem]:
    """A prompt and answers that are plain text are joined as they are. A chat model expects its template."""
    for count, first in noticed(draft, Notice.TEXT_PAIR):
        yield Problem(
            f"{count} pair(s) are plain text, and go through no chat template; the first is {first}. "
            "For a chat model, set data.as_chat=true, unless they are rendered already.",
            [{"data.as_chat": True}],
            severity=WARNING if draft.config.data.chat_template else NOTE,
        )

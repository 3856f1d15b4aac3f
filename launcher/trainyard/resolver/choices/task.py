"""The loss of a task that has several, and how a model that learns from its own answers gives them."""

from typing import Any

from trainyard.resolver.draft import Draft, with_choices

GSPO_EPSILON = 3e-4  # the ratio of a whole answer moves far less than a token's
FEWEST_TOKENS = 16


def with_loss(draft: Draft) -> Draft:
    task, has_prompts = draft.config.task, draft.config.data.has_prompts
    if task.is_grpo:
        draft = with_choices(draft, {"task.loss": "dapo", "task.beta": 0.0}, "the usual for GRPO")
        of_loss: dict[str, dict[str, Any]] = {"dr_grpo": {"task.scale_rewards": False}}
        of_loss["gspo"] = {"task.epsilon": GSPO_EPSILON}
        draft = with_choices(draft, of_loss.get(draft.config.task.loss, {}), "as this loss has it")
    elif task.is_distill:
        if not draft.is_open("task.beta") and 0 < task.beta < 1:
            draft = with_choices(draft, {"task.loss": "jsd"}, "task.beta asks for a mixture")
        loss, data = ("reverse_kl", "the student's own answers") if has_prompts else ("forward_kl", "fixed data")
        draft = with_choices(draft, {"task.loss": loss, "task.beta": 0.5}, f"the usual on {data}")
        draft = with_choices(draft, {"rollout.samples": 1}, "a teacher needs no group to compare with")
    if has_prompts:
        draft = with_choices(draft, {"model.dropout": 0.0}, "the model that trains must be the one that sampled")
        draft = with_choices(draft, {"train.compile": False}, "the passes vary in length")
    return draft


def with_completion_length(draft: Draft) -> Draft:
    if not draft.config.data.has_prompts:
        return draft
    usual, context, lengths = draft.config.rollout.max_tokens, draft.context_length, draft.facts.data.lengths
    longest = min(draft.config.data.seq_len, lengths.whole[-1] if lengths and lengths.whole else 1)
    if context and context - longest < usual:
        left = max(context - longest, FEWEST_TOKENS)
        return with_choices(draft, {"rollout.max_tokens": left}, "what the model's context leaves")
    return with_choices(draft, {"rollout.max_tokens": usual}, "the usual for short answers")

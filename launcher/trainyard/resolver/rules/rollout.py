"""Learning from the model's own answers."""

import re
from collections.abc import Iterator
from importlib.util import find_spec

from trainyard.config.sections.training import BUILT_IN_REWARDS, LOSSES
from trainyard.errors import did_you_mean, nearest
from trainyard.host.weight_files import leading_file
from trainyard.plan.data import Notice
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import NOTE, WARNING, Changes, Problem
from trainyard.resolver.rules.records import noticed
from trainyard.resolver.rules.rule import rule
from trainyard.resolver.submitter import is_remote
from trainyard.versions import install_command

_DEGREES = ("parallel.tp", "parallel.pp", "parallel.cp", "parallel.ep")


@rule("task-loss", keys=("task.kind", "task.loss", "task.beta"))
def task_loss(draft: Draft) -> Iterator[Problem]:
    """Each task has losses of its own, and its own meaning of task.beta."""
    task = draft.config.task
    if not draft.config.has_effect("task.loss"):
        return
    if task.loss not in LOSSES[task.kind]:
        yield Problem(f"task={task.kind} has the losses {', '.join(LOSSES[task.kind])}.", [{"~task.loss": None}])
    elif task.is_dpo and not task.beta:
        yield Problem("With task.beta=0 every reward is 0, and nothing is learned.", [{"~task.beta": None}])
    elif task.is_distill and draft.was_set("task.beta") and not 0 < task.beta < 1:
        meant = "reverse_kl" if task.beta else "forward_kl"
        yield Problem(
            "A mixture's task.beta lies between 0 and 1. Its ends are task.loss=forward_kl and reverse_kl.",
            [{"~task.beta": None, "task.loss": meant}],
        )


@rule("task-fits-prompts", keys=("task.kind", "data.kind"))
def task_fits_prompts(draft: Draft) -> Iterator[Problem]:
    """task=grpo learns from answers to prompts. Prompts alone teach nothing, so they need rewards or a teacher."""
    task, data = draft.config.task, draft.config.data
    if task.is_grpo and not data.has_prompts:
        fixes: list[Changes] = [{"data": "prompts"}] if data.paths or data.dataset else []
        yield Problem("task=grpo needs data=prompts, with a file of them in data.path.", fixes)
    elif data.has_prompts and not (task.is_grpo or task.is_distill):
        fixes = [{"task": "distill"}] if task.teacher else [{"task": "grpo"}] if task.reward_names else []
        yield Problem("data=prompts needs task=grpo with task.rewards, or task=distill with task.teacher.", fixes)


@rule("sampling-layout", keys=_DEGREES)
def sampling_layout(draft: Draft) -> Iterator[Problem]:
    """A rank that samples runs whole layers on whole sequences. ZeRO stage 3 shards a large model."""
    split = [name for name in _DEGREES if draft.config[name] > 1]
    if draft.config.data.has_prompts and split:
        whole = dict.fromkeys(split, 1)
        yield Problem(
            f"A model that is split by {' and '.join(split)} cannot sample. Shard it with sharding.stage=3.",
            [whole, whole | {"sharding.stage": 3}],
            keys=tuple(split),
        )


@rule("sampling-model", keys=("data.kind", "model.kind"))
def sampling_model(draft: Draft) -> Iterator[Problem]:
    """The model that trains must give each token the probability with which it was sampled."""
    config = draft.config
    if not config.data.has_prompts:
        return
    if config.model.is_custom:
        yield Problem("A model of your own cannot sample. Use the built-in decoder or model=hf.")
    for name in ("model.dropout", "lora.dropout"):
        if config.has_effect(name) and config[name] != 0:
            yield Problem("With dropout, another model would train than the one that sampled.", [{name: 0.0}], (name,))
    if config.precision.fp8 != "none":
        message = "fp8 scales by the whole batch, so it rounds otherwise in sampling than in training."
        yield Problem(message, [{"precision.fp8": "none"}], ("precision.fp8",))


@rule("prompt-length", keys=("data.seq_len", "rollout.max_tokens"))
def prompt_length(draft: Draft) -> Iterator[Problem]:
    """The longest prompt and a whole completion must fit the model's context. A prompt is never cut."""
    config = draft.config
    if not config.data.has_prompts:
        return
    if config.data.overlong == "cut":
        yield Problem("A prompt that is cut asks another question.", [{"data.overlong": "drop"}], ("data.overlong",))
    if config.train.tokens:
        message = "How many tokens the model will answer with is not known. Set train.steps or train.epochs."
        yield Problem(message, keys=("train.tokens",))
    longest = max((counts.longest - 1 for counts in draft.facts.data.counts), default=1)
    longest = min(longest, config.data.seq_len)
    for whose, context in (("model", draft.context_length), ("server", draft.facts.server.context)):
        if context and longest + config.rollout.max_tokens > context:
            yield Problem(
                f"A prompt of {longest:,} tokens and a completion of {config.rollout.max_tokens:,} are more than the "
                f"{whose}'s context of {context:,}. Shorten them, or set data.seq_len and data.overlong=drop.",
                [{"rollout.max_tokens": context - longest}] if context > longest else [],
            )


@rule("text-prompts", keys=("data.path", "data.as_chat"), severity=NOTE)
def text_prompts(draft: Draft) -> Iterator[Problem]:
    """A prompt of plain text is continued as it is. A chat model expects its template."""
    for count, first in noticed(draft, Notice.TEXT_PROMPT):
        yield Problem(
            f"{count} prompt(s) are plain text, and go through no chat template; the first is {first}. "
            "For a chat model, set data.as_chat=true, unless they are rendered already.",
            [{"data.as_chat": True}],
            severity=WARNING if draft.config.data.chat_template else NOTE,
        )


@rule("rewards", keys=("task.rewards", "task.reward_weights"))
def rewards(draft: Draft) -> Iterator[Problem]:
    """GRPO compares the rewards of a prompt's completions, so it needs a reward and two completions."""
    task = draft.config.task
    if not task.is_grpo:
        return
    if not task.reward_names:
        yield Problem(
            f"task=grpo needs task.rewards: {', '.join(BUILT_IN_REWARDS)}, or your own as file.py:function. "
            "Or name a task.reward_model."
        )
    elif task.reward_weights and len(task.reward_weights) != len(task.reward_names):
        yield Problem(f"There are {len(task.reward_names)} reward(s). Give task.reward_weights one number for each.")
    for name in task.rewards:
        if "/" in name and ":" not in name:
            yield Problem(f"{name} is no function. Name a model in task.reward_model, and a function as file.py:name.")
        elif name not in BUILT_IN_REWARDS and not re.search("[.:]", name):
            meant = nearest(name, BUILT_IN_REWARDS)
            yield Problem(
                f"No reward is named {name}.{did_you_mean(name, BUILT_IN_REWARDS)} Name your own as file.py:{name}.",
                [{"task.rewards": [meant if one == name else one for one in task.rewards]}] if meant else [],
            )
    if "math" in task.rewards and not is_remote(draft) and find_spec("math_verify") is None:
        yield Problem(f"The reward math needs math-verify. Run: {install_command('math')}")
    if "pattern" in task.rewards and (problem := _pattern_problem(task.pattern)):
        yield Problem(f"The reward pattern needs a regular expression in task.pattern{problem}", keys=("task.pattern",))
    if draft.config.rollout.samples < 2:
        message = "One completion has no other to be better than."
        yield Problem(message, [{"~rollout.samples": None}], ("rollout.samples",))


def _pattern_problem(pattern: str | None) -> str:
    try:
        return "" if pattern and re.compile(pattern) else "."
    except (re.error, OverflowError, RecursionError) as error:
        return f", and this is none: {error}."


@rule("reward-trial", keys=("task.rewards",), waivable=True)
def reward_trial(draft: Draft) -> Iterator[Problem]:
    """A launch calls each reward on the first record, before anything is queued. The check runs no code of yours."""
    task = draft.config.task
    own = [name for name in task.rewards if name not in BUILT_IN_REWARDS]
    if draft.facts.reward_problem:
        yield Problem(draft.facts.reward_problem)
    elif task.is_grpo and own and not draft.facts.launching:
        yield Problem(f"Not checked: {', '.join(own)}, which a launch tries on one record.", severity=NOTE)


@rule("scoring-model", keys=("task.reward_model",))
def scoring_model(draft: Draft) -> Iterator[Problem]:
    """A reward model is a sequence classifier of transformers with one label, as task=reward exports it."""
    found = draft.facts.other_models.get("task.reward_model")
    if not found or found.repository.unreachable:
        return
    name, config = draft.validated.shown("task.reward_model"), found.repository.config
    is_classifier = any(str(kind).endswith("ForSequenceClassification") for kind in config.get("architectures") or ())
    if found.repository.problem:
        yield Problem(found.repository.problem)
    elif not is_classifier or len(config.get("id2label") or "01") != 1:
        yield Problem(f"{name} is no sequence classifier with one label. Name one, such as an export of task=reward.")
    elif found.repository.folder and not leading_file(found.repository.files):
        yield Problem(f"{name} has no weights. Name a whole model.")


@rule("rollout-server", keys=("rollout.server",))
def rollout_server(draft: Draft) -> Iterator[Problem]:
    """A launch on this machine asks the server for its model. On a cluster the ranks do, before step 1."""
    url = draft.config.rollout.server
    if not (url and draft.config.has_effect("rollout.server")):
        return
    if not url.startswith(("http://", "https://")):
        yield Problem("rollout.server begins with http:// or https://.", [{"rollout.server": f"http://{url}"}])
    elif draft.facts.server.problem:
        yield Problem(draft.facts.server.problem)
    elif not draft.facts.launching:
        yield Problem("Not checked: the server, which a launch asks.", severity=NOTE)

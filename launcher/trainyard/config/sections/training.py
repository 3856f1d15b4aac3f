import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from trainyard.config.keys import LAYOUT, LEARNING, OPERATIONAL, Needs, chosen, key

Head = Literal["logits", "score"]
DpoLoss = Literal["sigmoid", "hinge", "ipo", "robust", "apo_zero", "simpo", "orpo"]
PolicyLoss = Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo"]
Divergence = Literal["forward_kl", "reverse_kl", "jsd"]
LOSSES = {"dpo": get_args(DpoLoss), "grpo": get_args(PolicyLoss), "distill": get_args(Divergence)}
WITHOUT_REFERENCE = ("simpo", "orpo")
BUILT_IN_REWARDS = ("exact_match", "pattern", "math")
# The built-in tasks, each with the keys that are its arguments.
_ARGUMENTS = {
    "causal_lm": (),
    "classification": (),
    "dpo": ("loss", "beta", "label_smoothing", "gamma", "sft_weight"),
    "reward": ("center_weight",),
    "grpo": ("loss", "beta", "epsilon", "epsilon_high", "ratio_cap"),
    "distill": ("loss", "beta", "temperature", "sft_weight"),
}

OWN = Needs("a task of your own", lambda c: c.task.is_own)
GRPO = Needs("task=grpo", lambda c: c.task.is_grpo)
DISTILL = Needs("task=distill", lambda c: c.task.is_distill)
WITH_LOSSES = Needs("task=dpo, grpo or distill", lambda c: c.task.kind in LOSSES and not c.task.is_own)
WITH_BETA = Needs(
    "task=dpo, task=grpo, or task=distill with task.loss=jsd",
    lambda c: WITH_LOSSES.holds(c) and (not c.task.is_distill or c.task.loss == "jsd"),
)
WITH_ANSWERS = Needs(
    "task=dpo, or task=distill on other data than prompts",
    lambda c: c.task.is_dpo or (c.task.is_distill and not c.data.has_prompts),
)
CLIPPED = Needs(
    "task=grpo with rollout.updates above 1, and another task.loss than cispo",
    lambda c: c.task.is_grpo and c.rollout.updates > 1 and c.task.loss != "cispo",
)


class Requirements(NamedTuple):
    """What an objective needs of the model and the data."""

    head: Head = "logits"  # or one score for each token
    pairs: bool = False  # the batches of data=preference
    reference: bool = False  # the starting weights, also after a resume


def _losses(*names: str) -> Needs:
    return Needs(f"task=dpo with task.loss={' or '.join(names)}", lambda c: c.task.is_dpo and c.task.loss in names)


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """What turns a model's output into a loss."""

    kind: str = key(
        "causal_lm",
        "causal_lm, classification, dpo, reward, grpo, distill, or an installed task.",
        LEARNING,
        Needs("task._target_ unset", lambda c: not c.task._target_),
    )
    _target_: str | None = key(None, "The import path of your own task class.", LEARNING)
    args: dict[str, Any] = key({}, "Keyword arguments of your own task.", LEARNING, OWN)
    head: Head = chosen("logits", "What the model gives your objective for each token.", LEARNING, OWN)
    pairs: bool = chosen(False, "Your objective compares the two sides of preference pairs.", LEARNING, OWN)
    reference: bool = chosen(False, "Your objective runs the starting weights too.", LEARNING, OWN)
    loss: Literal[DpoLoss, PolicyLoss, Divergence] = chosen(
        "sigmoid",
        "Which of the task's losses. Unset: sigmoid for dpo, dapo for grpo, and a KL for distill.",
        LEARNING,
        WITH_LOSSES,
    )
    beta: float = chosen(
        0.1,
        "dpo: scales log-probabilities into rewards; SimPO wants 2 or more. grpo: the weight of the KL term. "
        "distill: the teacher's share in the mixture.",
        LEARNING,
        WITH_BETA,
        at_least=0,
    )
    label_smoothing: float = key(
        0.0,
        "The share of pairs that are taken to be labelled wrongly.",
        LEARNING,
        _losses("sigmoid", "robust", "simpo"),
        at_least=0,
        below=0.5,
    )
    gamma: float = key(0.5, "The margin by which the chosen answer should win.", LEARNING, _losses("simpo"), at_least=0)
    sft_weight: float = key(
        0.0,
        "Adds the mean cross-entropy of the data's answer, or the chosen one, this many times. ORPO has it once.",
        LEARNING,
        WITH_ANSWERS,
        at_least=0,
    )
    center_weight: float = key(
        0.0,
        "Weight of a loss that draws the sum of a pair's rewards to 0.",
        LEARNING,
        Needs("task=reward", lambda c: c.task.kind == "reward" and not c.task.is_own),
        at_least=0,
    )
    rewards: tuple[str, ...] = key(
        (), "exact_match, pattern, math, or your own functions, as module:name or file.py:name.", LEARNING, GRPO
    )
    reward_model: str | None = key(None, "A reward model, whose score is one more reward.", LEARNING, GRPO)
    reward_weights: tuple[float, ...] = key(
        (), "The weight of each reward, with the model's last. Empty: 1 for each.", LEARNING, GRPO
    )
    reward_timeout_seconds: float = key(
        120.0, "The longest that a reward may take for the completions of one prompt.", OPERATIONAL, GRPO, above=0
    )
    pattern: str | None = key(
        None,
        "The regular expression that the reward `pattern` looks for.",
        LEARNING,
        Needs("pattern in task.rewards", lambda c: c.task.is_grpo and "pattern" in c.task.rewards),
    )
    scale_rewards: bool = chosen(True, "Divide each advantage by its group's deviation.", LEARNING, GRPO)
    epsilon: float = chosen(
        0.2, "How far a probability's ratio may move from 1 before it is clipped.", LEARNING, CLIPPED, above=0, below=1
    )
    epsilon_high: float | None = key(None, "The same upwards. Unset: task.epsilon.", LEARNING, CLIPPED, above=0)
    ratio_cap: float = key(
        5.0,
        "The most weight that CISPO gives a token.",
        LEARNING,
        Needs(
            "task.loss=cispo with rollout.updates above 1",
            lambda c: c.task.is_grpo and c.task.loss == "cispo" and c.rollout.updates > 1,
        ),
        at_least=1,
    )
    teacher: str | None = key(None, "The model to learn from: its name on the hub, or a folder.", LEARNING, DISTILL)
    temperature: float = key(1.0, "Divides both models' logits in the divergence.", LEARNING, DISTILL, above=0)

    @property
    def is_own(self) -> bool:
        return bool(self._target_) or self.kind not in _ARGUMENTS

    @property
    def is_dpo(self) -> bool:
        return self.kind == "dpo" and not self._target_

    @property
    def is_grpo(self) -> bool:
        return self.kind == "grpo" and not self._target_

    @property
    def is_distill(self) -> bool:
        return self.kind == "distill" and not self._target_

    @property
    def reward_names(self) -> list[str]:
        """Those of their metrics, in the order of their weights."""
        names = [re.split("[.:]", path)[-1] for path in self.rewards] + ["model"] * bool(self.reward_model)
        return [
            f"reward_{name}_{number}" if names.count(name) > 1 else f"reward_{name}"
            for number, name in enumerate(names, 1)
        ]

    @property
    def arguments(self) -> dict[str, Any]:
        return self.args if self.is_own else {name: getattr(self, name) for name in _ARGUMENTS[self.kind]}

    @property
    def requires(self) -> Requirements:
        """The check cannot import an objective, so it knows ours. The ranks hold each to what is stated here."""
        if self.is_own:
            return Requirements(self.head, self.pairs, self.reference)
        if self.is_dpo:
            return Requirements(pairs=True, reference=self.loss not in WITHOUT_REFERENCE)
        if self.is_grpo:
            return Requirements(reference=self.beta > 0)
        return Requirements(head="score", pairs=True) if self.kind == "reward" else Requirements()

    @property
    def has_score_head(self) -> bool:
        return self.requires.head == "score"


@dataclass(frozen=True, kw_only=True)
class Train:
    """The length of the run, and what happens along the way."""

    steps: int = chosen(
        100,
        "Steps to run. A resume may raise it.",
        LEARNING,
        Needs("train.epochs and train.tokens unset", lambda c: c.train.epochs is None and c.train.tokens is None),
        at_least=1,
    )
    epochs: float | None = chosen(
        None,
        "Passes over the data, in place of train.steps. A resume may raise it.",
        LEARNING,
        Needs("train.tokens unset", lambda c: c.train.tokens is None),
        above=0,
        at_most=1e6,
    )
    tokens: float | None = chosen(
        None,
        "Tokens to train on, such as 1e11, in place of either. A resume may raise it.",
        LEARNING,
        above=0,
        at_most=1e16,
    )
    seed: int = key(0, "Decides initial weights, sample order and dropout.", LEARNING, at_least=0, below=2**32)
    order: Literal["own", "transformers"] = key(
        "own", "transformers shuffles the samples as its Trainer does with the same seed.", LEARNING
    )
    recompute: bool | Literal["selective"] = chosen(
        False,
        "Recompute each block in backward, to save memory. selective keeps its matrix products and attention.",
        LAYOUT,
    )
    compile: bool = chosen(False, "Run each block through torch.compile.", LAYOUT)
    on_spike: Literal["warn", "rollback", "stop"] = key(
        "warn",
        "What follows a loss or gradient norm far outside its recent range. rollback goes back to the last "
        "checkpoint, and skips that step's samples.",
        OPERATIONAL,
    )
    max_rollbacks: int = key(
        3,
        "Rollbacks in a whole run. One spike more ends it.",
        OPERATIONAL,
        Needs("train.on_spike=rollback", lambda c: c.train.on_spike == "rollback"),
        at_least=1,
    )
    eval_every: int = key(
        0, "Steps between evaluations on held-out data, besides the one at the end.", OPERATIONAL, at_least=0
    )
    evals_per_epoch: int = chosen(0, "Further evaluations, spread evenly over each epoch.", OPERATIONAL, at_least=0)
    patience: int | None = key(
        None, "End the run after so many evaluations in a row with no lower held-out loss.", OPERATIONAL, at_least=1
    )
    sample_prompts: tuple[str, ...] = key((), "Prompts that the model answers at each evaluation.", OPERATIONAL)
    sample_tokens: int = key(
        32,
        "The most tokens of each answer.",
        OPERATIONAL,
        Needs("train.sample_prompts", lambda c: c.train.sample_prompts),
        at_least=1,
    )
    profile_step: int | None = key(None, "A step whose trace is written to RUN/profile.", OPERATIONAL, at_least=1)
    callbacks: tuple[str, ...] = key((), "Your own Callback classes, by import path or entry point.", OPERATIONAL)
    init_from: str | None = key(
        None, "A run folder or checkpoint whose model, with its weights, starts a new run.", LEARNING
    )
    branch_from: str | None = key(
        None,
        "A run or checkpoint that a new run goes on from, with its optimizer, step and place in the data.",
        LEARNING,
    )


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """A checkpoint is also written at the end of a run, and when it is asked to stop."""

    every: int = chosen(500, "Steps between checkpoints; 0 is none in between.", OPERATIONAL, at_least=0)
    minutes: float = chosen(
        30.0, "The longest time between checkpoints; 0 leaves it to the steps.", OPERATIONAL, at_least=0, at_most=1e6
    )
    per_epoch: int = key(0, "Further checkpoints, spread evenly over each epoch.", OPERATIONAL, at_least=0)
    keep: int = chosen(2, "How many of the newest to keep, besides the best and milestones.", OPERATIONAL, at_least=1)
    keep_every: int = key(0, "Steps between milestones: checkpoints that are never removed.", OPERATIONAL, at_least=0)
    store: str | None = key(
        None, "An s3://, gs:// or az:// URL that gets the checkpoints too; naming one again resumes it.", OPERATIONAL
    )


@dataclass(frozen=True, kw_only=True)
class Run:
    """Where the run is kept."""

    dir: str | None = key(
        None, "The run folder; naming one again resumes it. Unset: a new one under runs/.", OPERATIONAL
    )

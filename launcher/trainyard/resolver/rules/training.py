"""The task, the optimizer and the length of the run."""

from collections.abc import Iterator

from trainyard.config.schema import KEYS
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import NOTE, WARNING, Changes, Problem
from trainyard.resolver.rules.rule import rule

# Of torch's own. A worker probes any other optimizer before step 1.
NEED_WHOLE_PARAMETERS = ("Adafactor",)
CANNOT_STEP = {
    "LBFGS": "evaluates the loss itself",
    "SparseAdam": "takes sparse gradients only",
    "Optimizer": "is only the base class of optimizers",
}
SET_BY_OUR_KEYS = ("lr", "weight_decay", "params")


@rule("own-code", severity=NOTE)
def own_code(draft: Draft) -> Iterator[Problem]:
    """The check imports nothing that a config names. The workers load it before step 1."""
    for name in draft.validated.settings.values:
        if name in KEYS and name.endswith(("._target_", ".callbacks")) and draft.config[name]:
            named = draft.validated.shown(name)
            listed = named if isinstance(named, str) else ", ".join(named)
            yield Problem(f"Not checked: {listed}, as the check runs no code of yours.", keys=(name,))


@rule("task-fits-model", keys=("task.kind", "task._target_", "model.kind", "model._target_"))
def task_fits_model(draft: Draft) -> Iterator[Problem]:
    """The classification task reads the field `inputs`, which the built-in kinds of data do not have."""
    config = draft.config
    is_classification = config.task.kind == "classification" and not config.task._target_
    if is_classification and config.data.is_built_in and not config.model.is_custom:
        yield Problem("This task needs data of your own, in data._target_, with the fields inputs and labels.")


@rule("own-optimizer", keys=("optimizer._target_", "optimizer.args", "sharding.stage"))
def own_optimizer(draft: Draft) -> Iterator[Problem]:
    """Under ZeRO, tp or ep a rank updates parts of parameters, which only an element-wise optimizer can."""
    config = draft.config
    clash = [name for name in SET_BY_OUR_KEYS if name in config.optimizer.args]
    if clash:
        yield Problem(
            f"optimizer.args.{clash[0]} would be overwritten. Use optimizer.lr and optimizer.weight_decay.",
            [{f"~optimizer.args.{name}": None for name in clash}],
            keys=("optimizer.args",),
        )
    module, _, name = (config.optimizer._target_ or "").replace(":", ".").rpartition(".")
    is_torchs = f"{module}.".startswith("torch.optim.")  # each class is in a module of its own too
    if (is_torchs and name == "Muon") or (module, name) == ("trainyard_plugins.optimizers.rules.muon", "MUON"):
        yield Problem(
            "Muon takes nothing but matrices. optimizer=muon runs it on those of the blocks, and AdamW on the rest.",
            [{"optimizer": "muon", "~optimizer._target_": None, **_without_args(draft)}],
            keys=("optimizer._target_",),
        )
    if not is_torchs:
        return
    splits = {"sharding.stage": 0, "parallel.tp": 1, "parallel.ep": 1}
    splits |= {"sharding.offload_optimizer": False, "sharding.offload_param": False}
    whole = {key: value for key, value in splits.items() if config[key] != value}
    if name in CANNOT_STEP:
        yield Problem(f"{name} {CANNOT_STEP[name]}, and cannot run inside our step.", [{"optimizer._target_": None}])
    elif name in NEED_WHOLE_PARAMETERS and whole:
        yield Problem(f"{name} needs whole parameters, and this layout splits them.", [whole])


def _without_args(draft: Draft) -> Changes:
    return {"~optimizer.args": None} if draft.config.optimizer.args else {}


@rule("epochs", keys=("train.epochs",))
def epochs(draft: Draft) -> Iterator[Problem]:
    """The steps of a run by epochs follow from the number of sequences, which preparing the data gives."""
    data = draft.config.data
    own = draft.facts.own_data
    if draft.config.train.tokens:
        if not data.is_built_in:
            yield Problem("The tokens of your own dataset cannot be counted. Set train.steps.", keys=("train.tokens",))
        return
    if own and own.problem and draft.config.train.epochs is None:
        yield Problem(
            f"{own.problem} So the length of an epoch is not known, and the run takes {draft.steps:,} steps. "
            "Set train.steps to the number that you want.",
            severity=WARNING,
        )
    if draft.config.train.epochs is None or draft.facts.data.prepared:
        return
    if own and own.problem:
        yield Problem(f"{own.problem} A run by epochs needs its length. Give train.steps in their place.")
    elif not own:
        settles = "`trainyard data`" if data.is_built_in else "the length of your dataset, at the launch,"
        yield Problem(f"Not checked: the number of steps, which {settles} will settle.", severity=NOTE)


@rule("nothing-held-out", keys=("train.eval_every",), severity=WARNING)
def nothing_held_out(draft: Draft) -> Iterator[Problem]:
    """Evaluation needs data that is kept out of training."""
    config = draft.config
    if not draft.facts.data.cache_folder or config.data.holds_out or config.train.sample_prompts:
        return
    for name in ("train.eval_every", "train.evals_per_epoch"):
        if config[name]:
            message = f"{name} has no effect here. It needs data.eval_path or data.eval_fraction."
            yield Problem(message, [{f"~{name}": None}], (name,))


@rule("patience", keys=("train.patience", "train.eval_every", "train.evals_per_epoch"))
def patience(draft: Draft) -> Iterator[Problem]:
    """Early stopping watches the held-out loss, so that must be measured while the run goes on."""
    data, train = draft.config.data, draft.config.train
    if not train.patience:
        return
    if data.is_built_in and not data.holds_out:
        fixes: list[Changes] = [{"data.eval_fraction": 0.05}, {"train.patience": None}]
        yield Problem("train.patience needs held-out data: data.eval_path or data.eval_fraction.", fixes)
    elif not (train.eval_every or train.evals_per_epoch):
        yield Problem("The only evaluation is at the end, too late to stop early.", [{"train.evals_per_epoch": 4}])


@rule("sample-prompts", keys=("train.sample_prompts", "task.kind"))
def sample_prompts(draft: Draft) -> Iterator[Problem]:
    """Answers need a language model of ours, and the tokenizer of the built-in data."""
    config, without = draft.config, [{"train.sample_prompts": list[str]()}]
    if not config.train.sample_prompts:
        return
    if config.model.is_custom or config.task.has_score_head or not config.data.is_built_in:
        yield Problem("A reward model, a model of your own and a dataset of your own give no text.", without)
    elif not all(config.train.sample_prompts):
        yield Problem("A prompt is empty.", without)
    elif context := draft.context_length:
        # No tokenizer joins two words, and that of bytes has a token for each byte.
        pieces = (
            prompt.encode(errors="replace") if draft.tokenizer == "bytes" else prompt.split()
            for prompt in config.train.sample_prompts
        )
        if max(map(len, pieces)) >= context:
            yield Problem(f"A prompt leaves no room for an answer in the model's context of {context} tokens.", without)


@rule("profile-step", keys=("train.profile_step", "train.steps"))
def profile_step(draft: Draft) -> Iterator[Problem]:
    """Only a step that is still to come can be traced."""
    step, done = draft.config.train.profile_step, draft.facts.run.saved_step
    if step and step > draft.steps:
        yield Problem(f"The run ends at step {draft.steps}, before step {step}.", [{"train.profile_step": draft.steps}])
    elif step and step <= done:
        yield Problem(f"Step {step} has run already, and will not be traced again.", severity=WARNING)

"""The run folder, and the run that it may hold."""

from collections.abc import Iterator

from trainyard.config.overrides import format_value
from trainyard.config.schema import KEYS
from trainyard.plan.shape import SCORE, decoder_tensors
from trainyard.plan.trainable import freezes
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import NOTE, Changes, Problem
from trainyard.resolver.rules.rule import rule
from trainyard.runs.checkpoints import first_mismatch, without_output_layer

_MISREAD = {
    "chat": "which tokens of a conversation are learned or what its template is given",
    "text": "doubling a start or end token that a text had already, or in the quotes of a TSV file",
    "tokens": "passing over a mask of what not to learn",
}


@rule("run-folder", keys=("run.dir",))
def run_folder(draft: Draft) -> Iterator[Problem]:
    """The run folder must be writable, and hold either an earlier run or nothing that a run would overwrite."""
    if draft.facts.run.problem:
        yield Problem(
            f"{draft.facts.run.problem} Name another folder in run.dir.",
            [{"run.dir": None}] if not draft.facts.run.holds_run else [],
        )


@rule("init-from", keys=("train.init_from",))
def init_from(draft: Draft) -> Iterator[Problem]:
    """A new run can start from the weights of a run folder's newest checkpoint, or of one checkpoint.

    A LoRA run saves only its adapters, and reads the frozen weights from there at each resume and export.
    """
    found, reads_again = draft.facts.init_from, draft.config.lora.rank > 0 or freezes(draft.config)
    if found.problem and (reads_again or not draft.facts.run.saved_step):
        yield Problem(found.problem)
    elif found.shapes and (reads_again or not draft.facts.run.saved_step) and (cause := _other_model(draft)):
        yield Problem(
            f"The checkpoint in train.init_from is of another model: {cause}. Use that run's model and lora keys, or "
            "export it and name that folder in model.path."
        )
    elif found.rests_on and not draft.facts.run.saved_step:
        yield Problem(
            f"The checkpoint in train.init_from lacks the frozen weights that its run took from {found.rests_on}, and "
            "this run would start without them. Export it, and name that folder in model.path."
        )
    elif found.moving and reads_again:
        yield Problem(
            "With frozen weights, name the checkpoint itself and keep it: a later one would change the frozen weights.",
            [{"train.init_from": str(found.moving)}],
        )


def _other_model(draft: Draft) -> str | None:
    """Says how the checkpoint's tensors differ from the model's, as far as those are known here."""
    model, lora, survey, saved = draft.config.model, draft.config.lora, draft.facts.survey, draft.facts.init_from.shapes
    if model.is_built_in and draft.known_shape:
        needed, allowed = decoder_tensors(draft.known_shape), {}
    elif model.is_hugging_face and survey and survey.trained:
        needed, allowed = survey.trained, survey.untrained
        if lora.rank:  # a checkpoint may hold the frozen weights, or the adapters
            needed, allowed = {}, needed | allowed | survey.adapter_tensors(lora)
    else:
        return None
    if freezes(draft.config):
        needed, allowed = {}, needed | allowed
    if draft.config.task.is_reward:
        allowed = allowed | {SCORE: [1, draft.shape.hidden]}
        return first_mismatch(without_output_layer(saved), without_output_layer(needed), needed | allowed)
    return first_mismatch(saved, needed, needed | allowed)


@rule("resume-matches", keys=("run.dir",))
def resume_matches(draft: Draft) -> Iterator[Problem]:
    """A resume may change the layout and add steps. Any other learning key would make it a different run."""
    earlier = draft.facts.run.learning
    if not earlier:
        return
    # A key that the earlier Plan lacks had no effect, or did not exist yet.
    was = {name: earlier.get(name, KEYS[name].default) for name in draft.learning if name != "train.steps"}
    changed = {
        name: old for name, old in was.items() if draft.learning[name] != (list(old) if isinstance(old, tuple) else old)
    }
    if not changed:
        return
    hidden = [name for name, old in changed.items() if name == "data.path" or str(old).startswith("sha256:")]
    causes = [
        "its tokens were others" if name == "data.path"
        else f"{name} had another value" if name in hidden
        else f"{name} was {format_value(old)}"
        for name, old in changed.items()
    ]  # fmt: skip
    directory = draft.validated.shown("run.dir")
    anew = {"run.dir": None, "train.init_from": directory}
    same_model = not any(name.startswith("model.") and name != "model.dropout" for name in changed)
    restore = {name: old for name, old in changed.items() if name not in hidden}
    from_weights = f"run.dir=NEW_FOLDER train.init_from={format_value(directory)}"
    cache_name, misread = draft.facts.run.earlier_cache_name, _MISREAD.get(draft.config.data.kind)
    if "data.path" in changed and cache_name and cache_name == draft.facts.data.earlier_name:
        message = (
            f"The run in {directory} cannot go on: its files are unchanged, but the earlier version of Trainyard that "
            f"started it prepared them wrongly{f', in {misread}' if misread else ''}. `trainyard data` shows what is "
            f"learned now. To go on from its weights with the corrected tokens, set {from_weights}"
        )
    else:
        doubt = ""
        if [name for name in changed if name.startswith("data.")] == ["data.path"] and cache_name and misread:
            doubt = (
                "If the data is the same as then, the earlier version of Trainyard that started the run prepared it "
                f"wrongly, in {misread}, and only a new run can go on. "
            )
        message = (
            f"The run in {directory} cannot go on with these settings: {'; '.join(causes)}. {doubt}"
            f"Go back to those or, to start a new run from its weights, set {from_weights}"
        )
    fixes: list[Changes] = [restore] if restore else []
    # A command that names no data would go on with the sample text.
    lacks_data = draft.config.data.kind == "sample" and "data.kind" in changed
    if same_model and not lacks_data:
        fixes.append(anew)
    yield Problem(message, fixes, keys=("run.dir", *changed))


@rule("resume-steps", keys=("run.dir", "train.steps"))
def resume_steps(draft: Draft) -> Iterator[Problem]:
    """A resume cannot go back. More steps stretch a decaying schedule, so the rate rises again."""
    saved, planned = draft.facts.run.saved_step, draft.facts.run.learning.get("train.steps")
    if draft.steps < saved:
        yield Problem(
            f"This run is at step {saved} already, past {draft.steps}.",
            [{"train.steps": saved}, {"train.steps": saved, "train.epochs": None}],
        )
    elif saved and planned != draft.steps and draft.config.schedule.kind != "constant":
        yield Problem(
            f"From step {saved} on, the learning rate follows the schedule of a run of {draft.steps} steps.",
            severity=NOTE,
        )

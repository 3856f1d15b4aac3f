"""The run folder, and the run that it may hold."""

from collections.abc import Iterator
from pathlib import Path

from trainyard.config.overrides import format_value
from trainyard.config.schema import KEYS
from trainyard.migrations import misreading
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import NOTE, Changes, Problem
from trainyard.resolver.rules.branch import may_differ_in_a_branch
from trainyard.resolver.rules.rule import rule
from trainyard.resolver.submitter import is_remote
from trainyard.runs.basis import other_model
from trainyard.runs.folder import RunFolder
from trainyard.storage import as_stored, is_url


@rule("run-folder", keys=("run.dir",))
def run_folder(draft: Draft) -> Iterator[Problem]:
    """The run folder must be writable, and hold either an earlier run or nothing that a run would overwrite."""
    if draft.facts.run.problem:
        yield Problem(
            f"{draft.facts.run.problem} Name another folder in run.dir.",
            [{"run.dir": None}] if not draft.facts.run.holds_run else [],
        )


@rule("folder-not-url")
def folder_not_url(draft: Draft) -> Iterator[Problem]:
    """A run works in a folder, and a URL would be taken for the name of one."""
    directory, cache = draft.config.run.dir, draft.config.data.cache_dir
    if directory and is_url(directory):
        fixes: list[Changes] = [{"run.dir": None, "checkpoint.store": draft.validated.shown("run.dir")}]
        message = "run.dir is the run's working folder, and cannot be a URL. Name that in checkpoint.store."
        yield Problem(message, [] if draft.config.checkpoint.store else fixes, ("run.dir",))
    if cache and is_url(cache):
        yield Problem(
            "data.cache_dir is a folder, and cannot be a URL.", [{"data.cache_dir": None}], ("data.cache_dir",)
        )


@rule("checkpoint-store", keys=("checkpoint.store",))
def checkpoint_store(draft: Draft) -> Iterator[Problem]:
    """The check lists the store, and writes, reads and removes one small object. A store holds one run."""
    if draft.facts.run.store_problem:
        yield Problem(draft.facts.run.store_problem)


@rule("run-basis", keys=("run.dir", "model.path"))
def run_basis(draft: Draft) -> Iterator[Problem]:
    """A resume needs the model's config as it was, and any weights that its checkpoints do not hold."""
    changes = draft.facts.changes
    if draft.facts.run.saved_step and not is_remote(draft):
        if changes.problem:
            yield Problem(changes.problem, keys=("run.dir",))
        elif changes.of_model:
            yield Problem(other_model(changes.of_model))


def _has_only_moved(draft: Draft, name: str) -> bool:
    """Says whether a key names the same thing as before, in another place or by another name."""
    changes, stored = draft.facts.changes, draft.facts.run.plan
    if name == "model.revision":
        commit = stored["learning"].get(name) or stored["config"].get(name)
        return commit is not None and commit == (draft.facts.model and draft.facts.model.commit)
    if name == "data.tokenizer":  # the tokens themselves are compared
        return "tokenizer" in changes.recorded and "tokenizer" not in changes.of
    if name != "model.path" or "model" not in changes.recorded or changes.of_model or not draft.config.model.path:
        return False
    is_gone = not (
        stored["config"].get("model.revision") or Path(stored["working_dir"], stored["config"][name]).exists()
    )
    return "weights" in changes.recorded or is_gone


@rule("resume-matches", keys=("run.dir",))
def resume_matches(draft: Draft) -> Iterator[Problem]:
    """A resume may change the layout and add steps. Any other learning key would make it a different run."""
    earlier = draft.facts.run.learning
    if not earlier:
        return
    # A key that the earlier Plan lacks had no effect, or did not exist yet.
    was = {name: earlier.get(name, KEYS[name].default) for name in draft.learning if name != "train.steps"}
    changed = {name: old for name, old in was.items() if draft.learning[name] != as_stored(old)}
    changed = {name: old for name, old in changed.items() if not _has_only_moved(draft, name)}
    fixed = {name: old for name, old in changed.items() if not may_differ_in_a_branch(draft, name)}
    if draft.facts.run.branch:
        changed = fixed
    if not changed:
        return
    hidden = [name for name, old in changed.items() if name == "data.path" or str(old).startswith("sha256:")]
    causes = [
        f"its tokens were others{_changed_files(draft)}" if name == "data.path"
        else f"{name} had another value" if name in hidden
        else f"{name} was {format_value(old)}"
        for name, old in changed.items()
    ]  # fmt: skip
    restore = {name: old for name, old in changed.items() if name not in hidden}
    if draft.facts.run.branch:
        yield Problem(
            f"A branch cannot go on with these settings: {'; '.join(causes)}. It may change the rate, the schedule, "
            "the mixture, the batch and the length. For more, name its weights in train.init_from.",
            [restore] if restore else [],
            keys=("train.branch_from", *changed),
        )
        return
    is_here = draft.facts.run.folder == draft.config.run.dir
    directory = draft.validated.shown("run.dir" if is_here else "checkpoint.store")
    anew = {"run.dir": None, "train.init_from": directory}
    new_places = "run.dir=NEW_FOLDER"
    if draft.config.checkpoint.store:
        anew["checkpoint.store"] = f"{draft.validated.shown('checkpoint.store').rstrip('/')}-2"
        new_places += " checkpoint.store=NEW_URL"
    same_model = not any(
        name.startswith("model.") and name not in ("model.dropout", "model.balancing_loss") for name in changed
    )
    from_weights = f"{new_places} train.init_from={format_value(directory)}"
    message = f"The run in {directory} cannot go on with these settings: {'; '.join(causes)}."
    way_out = f"Go back to those or, to start a new run from its weights, set {from_weights}"
    if not fixed:
        as_branch = f"{new_places} train.branch_from={format_value(directory)}"
        way_out = f"Go back to those or, to go on with them in a branch that keeps all else, set {as_branch}"
        anew = {name.replace("init_from", "branch_from"): value for name, value in anew.items()}
    cache_name = draft.facts.run.earlier_cache_name
    if cache_name and "data.path" in changed:
        misread = misreading(draft.facts.run.plan["data"], draft.config.data.kind)
        if cache_name in draft.facts.data.earlier_names:
            message = f"The run in {directory} cannot go on: its files are unchanged, but {misread}."
            way_out = f"`trainyard data` shows what is learned now. To go on from its weights, set {from_weights}"
        elif [name for name in changed if name.startswith("data.")] == ["data.path"]:
            message += f" If the data is the same as then, {misread}, and only a new run can go on."
    fixes: list[Changes] = [restore] if restore else []
    # A command that names no data would go on with the sample text.
    lacks_data = draft.config.data.kind == "sample" and "data.kind" in changed
    if same_model and not lacks_data:
        fixes.append(anew)
    yield Problem(f"{message} {way_out}", fixes, keys=("run.dir", *changed))


def _changed_files(draft: Draft) -> str:
    for part in ("tokenizer", "template"):
        if change := draft.facts.changes.of.get(part):
            return f", as {change}; a copy of it is in {RunFolder(draft.facts.run.folder or '').basis / part}"
    data = draft.config.data
    return f" than those of {format_value(draft.validated.shown('data.dataset' if data.dataset else 'data.path'))}"


@rule("resume-steps", keys=("run.dir", "train.steps"))
def resume_steps(draft: Draft) -> Iterator[Problem]:
    """A resume cannot go back. More steps stretch a decaying schedule, so the rate rises again."""
    saved, planned = draft.facts.run.saved_step, draft.facts.run.learning.get("train.steps")
    if draft.facts.run.branch:  # which has rules of its own
        return
    if draft.steps < saved:
        yield Problem(
            f"This run is at step {saved} already, past {draft.steps}.",
            [{"train.steps": saved}, {"train.steps": saved, "train.epochs": None, "train.tokens": None}],
        )
    elif saved and planned != draft.steps and draft.config.schedule.kind != "constant":
        yield Problem(
            f"From step {saved} on, the learning rate follows the schedule of a run of {draft.steps} steps.",
            severity=NOTE,
        )
    if saved and planned != draft.steps and draft.config.data.phases:
        yield Problem(f"From step {saved} on, the phases are those of a run of {draft.steps} steps.", severity=NOTE)

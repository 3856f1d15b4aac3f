"""Optuna chooses the points. Whoever runs a trial asks and tells through the journal, so nothing has to stay up."""

import warnings
import zlib
from collections.abc import Callable
from typing import Any

from trainyard.errors import Refused
from trainyard.migrations import value_read_as_number
from trainyard.plan import Plan
from trainyard.resolver.checker import Checker
from trainyard.runs.pauses import diverged_at
from trainyard.sweeps.folder import Point, SweepFolder, SweepRecord
from trainyard.sweeps.grammar import Axis, read_space
from trainyard.sweeps.halving import Halving
from trainyard.sweeps.metric import value_of
from trainyard.sweeps.points import make_point, plan_point
from trainyard.versions import install_command

MAX_INVALID = 100  # suggestions in a row


def import_optuna() -> Any:
    try:
        import optuna
    except ImportError as error:
        raise Refused(f"A search needs Optuna. Run: {install_command('optuna')}") from error
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna


class Search:
    def __init__(self, folder: SweepFolder, record: SweepRecord, checker: Checker) -> None:
        self.folder, self.record, self.checker = folder, record, checker
        self.space = read_space(record.overrides, checker.composer)
        self.optuna = import_optuna()
        journal = self.optuna.storages.journal
        # This lock needs only O_EXCL, which network file systems have.
        path = str(folder.journal)
        self.storage = journal.JournalStorage(journal.JournalFileBackend(path, journal.JournalFileOpenLock(path)))
        self._study(0)

    def _study(self, seed: int) -> Any:
        with warnings.catch_warnings(action="ignore"):
            # The liar keeps trials that run at the same time apart.
            sampler = self.optuna.samplers.TPESampler(seed=seed, constant_liar=True)
        direction = f"{self.record.goal}imize"
        return self.optuna.create_study(
            study_name="sweep", storage=self.storage, sampler=sampler, direction=direction, load_if_exists=True
        )

    def chosen(self, name: str) -> Point | None:
        trial = self.folder.read_trial(name)
        if trial is None:
            return None
        return make_point(self.space, [trial[1][axis.name] for axis in self.space.axes], name)

    def choose(self, name: str, on_chosen: Callable[[Plan], None] = lambda plan: None) -> tuple[Point, Plan]:
        """Gives a trial the first suggestion that passes the check."""
        # A seed for each trial: jobs that shared one would all begin with the same values.
        study = self._study(zlib.crc32(f"{self.record.seed} {name}".encode()))
        as_numbers = self.folder.reads_text_as_numbers
        for _ in range(MAX_INVALID):
            trial = study.ask()
            point = make_point(self.space, [_suggest(trial, axis, as_numbers) for axis in self.space.axes], name)
            try:
                plan = plan_point(self.checker, point, self.folder)
            except Refused as error:
                study.tell(trial, state=self.optuna.trial.TrialState.PRUNED)
                refusal = error
            else:
                on_chosen(plan)  # first, so that a trial with values never has another's Plan
                self.folder.write_trial(point, trial.number)
                return point, plan
        raise Refused(f"{MAX_INVALID} suggestions in a row were invalid. Narrow the search. The last was {refusal}")

    def tell(self, name: str) -> None:
        """Tells Optuna the result, which is harmless twice. A trial that failed may be run again, so it stays open."""
        run, trial = self.folder.point(name), self.folder.read_trial(name)
        state = run.read_status().get("state")
        if trial and state == "finished":
            self._tell_result(trial[0], value_of(run, self.record.metric))
        elif trial and state == "stopped" and (halving := Halving.open(self.folder)):
            score = None if diverged_at(run) else halving.score(name)
            if score is not None or diverged_at(run):
                self._tell_first_rung(trial[0], score)

    def _tell_result(self, number: int, value: float | None) -> None:
        study, states = self._study(0), self.optuna.trial.TrialState
        trials = study.get_trials(deepcopy=False)
        paused = trials[number]
        if not paused.intermediate_values:
            # The sampler steers clear of a pruned trial that has no value.
            study.tell(number, value, states.PRUNED if value is None else None, skip_if_finished=True)
        elif value is not None and all(other.user_attrs.get("completes") != number for other in trials):
            study.add_trial(  # as a trial's end cannot be changed
                self.optuna.trial.create_trial(
                    params=paused.params,
                    distributions=paused.distributions,
                    value=value,
                    user_attrs={"completes": number},
                )
            )

    def _tell_first_rung(self, number: int, score: float | None) -> None:
        """Ends the trial as pruned. The sampler ranks those by their last report, and learns nothing from open ones."""
        study = self._study(0)
        if study.get_trials(deepcopy=False)[number].state.is_finished():
            return
        if score is not None:
            study_id = self.storage.get_study_id_from_name(study.study_name)
            trial_id = self.storage.get_trial_id_from_study_id_trial_number(study_id, number)
            self.storage.set_trial_intermediate_value(trial_id, 0, score)
        study.tell(number, state=self.optuna.trial.TrialState.PRUNED)


def _suggest(trial: Any, axis: Axis, as_numbers: bool) -> str:
    if axis.interval is None:
        # Optuna refuses choices other than those that its study began with.
        choices = {value_read_as_number(axis.name, value) if as_numbers else value: value for value in axis.values}
        return choices[trial.suggest_categorical(axis.name, sorted(choices))]
    if axis.whole:
        return str(trial.suggest_int(axis.name, *axis.interval, log=axis.log))
    low, high = axis.interval
    return repr(min(max(float(f"{trial.suggest_float(axis.name, low, high, log=axis.log):.6g}"), low), high))

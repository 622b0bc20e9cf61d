"""A search with Optuna: which point to try next, and which trial to give up."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runner.config.printing import format_value
from runner.errors import Diagnostic, RunnerError, require
from runner.run_folder.sweep import STUDY, TrialEntry
from runner.sweep._declaration import Declaration, Point, identity
from runner.sweep._trials import Goal

# No trial is pruned until this many have finished.
_UNPRUNED_TRIALS = 3
# A search ends early if so many draws in a row are points that it has tried.
_DRAWS = 50


@contextmanager
def _quietly() -> Iterator[Any]:
    optuna = require("optuna", "search")
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield optuna
    finally:
        optuna.logging.set_verbosity(level)


def random_points(declared: Declaration, count: int) -> Iterator[Point]:
    """Random points of the search space, for checking it before a study is opened."""
    with _quietly() as optuna:
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    return (_draw(study.ask(), declared) for _ in range(count))


class Search:
    """A sweep's Optuna study. It is stored, so that a resumed sweep keeps what it has learnt."""

    def __init__(
        self, declared: Declaration, folder: Path, goal: Goal, entries: Sequence[TrialEntry]
    ) -> None:
        self._declared = declared
        with _quietly() as optuna:
            self._optuna, self._states = optuna, optuna.trial.TrialState
            self._storage = self._open(folder)
            self._study = optuna.create_study(
                storage=self._storage,
                study_name=self._name(folder, goal.definition),
                direction="maximize" if goal.maximise else "minimize",
                # With one seed, a resumed search would draw its first points again.
                sampler=optuna.samplers.TPESampler(seed=len(entries), constant_liar=True),
                pruner=optuna.pruners.MedianPruner(_UNPRUNED_TRIALS),
                load_if_exists=True,
            )
            self._take_over(folder, goal.definition)
        known = {entry.number for entry in entries}
        if known - {trial.number for trial in self._study.trials}:
            message = "this storage does not hold the sweep's earlier trials"
            raise RunnerError([Diagnostic(message, declared.place("storage"))])
        for trial in self._study.get_trials(states=[self._states.RUNNING]):
            if trial.number not in known:  # The sweep was killed before it recorded this trial.
                self._tell(trial.number, state=self._states.FAIL)

    def ask(self, tried: Sequence[Point]) -> tuple[int, Point] | None:
        """A point that has not been tried, and its number in the study. None if none is found."""
        known = set(map(identity, tried))
        for _ in range(_DRAWS):
            trial = self._study.ask()
            try:
                if identity(settings := _draw(trial, self._declared)) not in known:
                    return trial.number, settings
            except ValueError as error:
                self._tell(trial.number, state=self._states.FAIL)
                message = f"the search has changed since it began: {error}"
                hint = "undo the change, or give the sweep another output"
                place = self._declared.place("search")
                raise RunnerError([Diagnostic(message, place, hint)]) from None
            self._tell(trial.number, state=self._states.FAIL)
        return None

    def should_prune(self, entry: TrialEntry, scores: Sequence[float]) -> bool:
        """Trials are compared at their Nth validation, as their steps may differ in size."""
        study = self._storage.get_study_id_from_name(self._study.study_name)
        id_ = self._storage.get_trial_id_from_study_id_trial_number(study, entry.number)
        stored = self._storage.get_trial(id_)
        if stored.state != self._states.RUNNING:
            return False
        trial = self._optuna.trial.Trial(self._study, id_)
        for number, score in enumerate(scores):
            if number not in stored.intermediate_values:
                trial.report(score, number)
        return self._declared.prune and trial.should_prune()

    def tell(self, entry: TrialEntry, score: float | None) -> None:
        if entry.state == "finished" and score is not None:
            self._tell(entry.number, values=score)
        else:
            pruned = entry.state == "pruned"
            self._tell(entry.number, state=self._states.PRUNED if pruned else self._states.FAIL)

    def _name(self, folder: Path, definition: int) -> str:
        """The study's name. Each definition of the metric has its own, as their scores differ."""
        name = str(folder.resolve()) if self._declared.storage else "sweep"
        return name if definition == 1 else f"{name}-definition-{definition}"

    def _take_over(self, folder: Path, definition: int) -> None:
        """Copy the trials of an earlier definition's study, with their numbers and no scores."""
        stored = self._optuna.get_all_study_names(self._storage)
        earlier = [name for n in range(1, definition) if (name := self._name(folder, n)) in stored]
        if not earlier:
            return
        study = self._optuna.load_study(study_name=earlier[-1], storage=self._storage)
        for trial in study.trials[len(self._study.trials) :]:
            state = self._states.FAIL if trial.state.is_finished() else trial.state
            point = {"params": trial.params, "distributions": trial.distributions}
            self._study.add_trial(self._optuna.trial.create_trial(state=state, **point))

    def _tell(self, number: int | None, **outcome: Any) -> None:
        with _quietly():
            self._study.tell(number, skip_if_finished=True, **outcome)

    def _open(self, folder: Path) -> Any:
        storages = self._optuna.storages
        if self._declared.storage is None:
            # This process holds the sweep's folder, so any lock here was left by a killed sweep.
            (folder / f"{STUDY}.lock").unlink(missing_ok=True)
            return storages.JournalStorage(storages.journal.JournalFileBackend(str(folder / STUDY)))
        try:
            return storages.RDBStorage(self._declared.storage)
        except Exception as error:  # Each database's driver has errors of its own.
            message = f"cannot open this storage: {str(error).splitlines()[0]}"
            raise RunnerError([Diagnostic(message, self._declared.place("storage"))]) from None


def _draw(trial: Any, declared: Declaration) -> Point:
    settings = {}
    for target, space in declared.search.items():
        if isinstance(space, list):
            written = dict(zip(map(format_value, space), declared.choices(target), strict=True))
            settings[target] = written[trial.suggest_categorical(target, list(written))]
        elif all(isinstance(bound, int) for bound in space[:2]):
            settings[target] = str(trial.suggest_int(target, *space[:2], log=len(space) > 2))
        else:
            value = trial.suggest_float(target, *space[:2], log=len(space) > 2)
            # Round to four digits, which are enough and can be read in a table.
            settings[target] = repr(float(min(max(float(f"{value:.4g}"), space[0]), space[1])))
    return settings

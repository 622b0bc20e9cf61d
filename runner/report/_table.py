"""Runs as rows: the settings that differ, and scores over seeds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

from runner._storage import digest
from runner.report._run import Run

SEED = "main.random_seed"
# These say where a run is and what it is called, and not what it does.
_LABELS = {"main.output", "main.name", "main.overwrite_output_dir"}
STEPS, SECONDS, BEST_STEP = "steps", "seconds", "best step"


class Spread(NamedTuple):
    """The mean over a row's runs and, if they are several, their sample standard deviation."""

    mean: float
    deviation: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(fmean(values), stdev(values) if len(values) > 1 else None)


@dataclass
class Row:
    runs: list[Run]
    settings: dict[str, str]
    numbers: dict[str, Spread]

    @property
    def name(self) -> str:
        return self.runs[0].name + f" +{len(self.runs) - 1}" * (len(self.runs) > 1)

    @property
    def state(self) -> str:
        return self.runs[0].state


class Table:
    """The best row comes first, if all runs have one main metric."""

    def __init__(self, runs: Sequence[Run], group_seeds: bool) -> None:
        settings = _settings(runs)
        groups: dict[object, list[Run]] = defaultdict(list)
        for run in runs:
            same = frozenset(each for each in settings[run].items() if each[0] != SEED)
            # A score from halfway through a run would pull its group's mean down.
            joins = group_seeds and run.state == "finished"
            joins = joins and all(run.seed != each.seed for each in groups.get(same, ()))
            groups[same if joins else run].append(run)
        names = dict.fromkeys(name for each in settings.values() for name in each)
        self.settings = [
            name
            for name in names
            if len({each.get(name) for each in settings.values()}) > 1
            if name != SEED or len(groups) == len(runs)
        ]
        self.rows = [_row(members, settings[members[0]]) for members in groups.values()]
        found = dict.fromkeys(name for row in self.rows for name in row.numbers)
        self.scores = [name for name in found if name not in (BEST_STEP, STEPS, SECONDS)]
        self.numbers = [*self.scores, *(n for n in (BEST_STEP, STEPS, SECONDS) if n in found)]
        if len({(run.metric, run.maximise) for run in runs}) == 1:
            best, sign = _best_column(runs[0]), -1 if runs[0].maximise else 1
            ranked = [row for row in self.rows if best in row.numbers]
            ranked.sort(key=lambda row: sign * row.numbers[best].mean)
            self.rows = ranked + [row for row in self.rows if best not in row.numbers]


def _settings(runs: Sequence[Run]) -> dict[Run, dict[str, str]]:
    settings = {run: {k: v for k, v in run.settings.items() if k not in _LABELS} for run in runs}
    # Runs of one INI can still differ in what its files held.
    for name, key in ("data", "data"), ("code and files", "hashes"):
        contents = {run: digest(run.folder.manifest[key])[:6] for run in runs}
        alike = defaultdict(set)
        for run, each in settings.items():
            alike[frozenset(item for item in each.items() if item[0] != SEED)].add(contents[run])
        for run in runs if any(len(each) > 1 for each in alike.values()) else ():
            settings[run][name] = contents[run]
    return settings


def _best_column(run: Run) -> str:
    return f"best {run.metric}"


def _row(runs: list[Run], settings: dict[str, str]) -> Row:
    values = defaultdict(list)
    for run in runs:
        best = {_best_column(run): run.best[1], BEST_STEP: run.best[0]} if run.best else {}
        length = {STEPS: run.last["step"], SECONDS: run.last["seconds"]}
        for name, value in (best | run.tests | length).items():
            values[name].append(value)
    # A mean without the seed that diverged would flatter the rest.
    whole = {name: Spread.of(each) for name, each in values.items() if len(each) == len(runs)}
    return Row(runs, settings, whole)

"""What a run folder says of itself, while it trains or afterwards."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from runner._run_folder import MANIFEST, METRICS, OUTPUTS, RESOLVED_INI, RunFolder
from runner._sweep_folder import Entry, SweepFolder
from runner.config._items import map_leaves, references
from runner.config.printing import format_value
from runner.config.reading import read
from runner.errors import RunnerError

Record = dict[str, Any]


class Run:
    """`entry` is what its sweep knows of it."""

    def __init__(self, path: Path, entry: Entry | None = None) -> None:
        self.folder, self.entry, self.name = RunFolder(path), entry, path.name
        with _reading(self.folder / MANIFEST):
            scores, self.seed = self.folder.manifest["scores"], self.folder.manifest["seed"]
        self.metric: str | None = scores["main"]
        self.maximise: bool = scores["maximise"]
        self.evaluations: list[str] = scores["evaluations"] or [scores["main"]]
        self._validation_set: str | None = scores["validation"]

    @cached_property
    def state(self) -> str:
        if "finished" in self.folder.manifest:
            return "finished"
        if self.folder.is_locked:
            return "training"
        return self.entry.state if self.entry and self.entry.state != "waiting" else "stopped"

    @cached_property
    def settings(self) -> dict[str, str]:
        """The values that the run used, as INI text, by "section.key"."""
        document = read(self.folder / RESOLVED_INI)
        if errors := [each for each in document.diagnostics if each.severity == "error"]:
            raise RunnerError(errors)
        sections, used, home = document.plain(), ["main"], document.output
        if "main" not in sections:
            raise RunnerError(f"'{self.folder / RESOLVED_INI}' is damaged: it has no [main]")
        for name in used:
            mentioned = (each.name for _, each in references(list(sections[name].values())))
            used += [each for each in dict.fromkeys(mentioned) if each in sections.keys() - used]

        def portable(_: object, leaf: Any) -> Any:
            is_own = isinstance(leaf, str) and leaf.startswith(f"{home}/")
            return f"OUTPUT/{leaf.removeprefix(f'{home}/')}" if is_own else leaf

        return {
            f"{name}.{key.lower()}": format_value(map_leaves(value, portable))
            for name in sections
            for key, value in (sections[name].items() if name in used else ())
        }

    def records(self) -> Iterator[Record]:
        return _parsed(self._lines)

    @cached_property
    def last(self) -> Record:
        return next(_parsed(self._lines[:-3:-1]), {"step": 0, "seconds": 0.0})

    @cached_property
    def validations(self) -> list[tuple[int, float]]:
        """Each step at which the main metric chose checkpoints, and its value."""
        return self._scores("validation")

    @cached_property
    def best(self) -> tuple[int, float] | None:
        """The step and validation score of the weights that the run uses."""
        averages = self._scores("average")
        candidates = averages[-1:] if averages and self.state == "finished" else self.validations
        sign = 1 if self.maximise else -1
        known = [each for each in candidates if not math.isnan(each[1])]
        return max(known, key=lambda each: sign * each[1], default=None)

    @property
    def tests(self) -> dict[str, float]:
        """The evaluators' scores, by "dataset series/name"."""
        by_dataset = self.folder.manifest.get("finished", {}).get("tests", {})
        return {
            f"{dataset} {name}": scores[name]
            for dataset, scores in by_dataset.items()
            for name in self.evaluations
            if name in scores and math.isfinite(scores[name])
        }

    def outputs(self) -> dict[tuple[str, str], Record]:
        """What it kept of its outputs, by kind and dataset. Test sets come first."""
        kept = []
        for path in (self.folder / OUTPUTS).glob("*.json"):
            with _reading(path):
                kept.append(json.loads(path.read_bytes()))
        # A run that was extended has not scored its test sets again yet.
        kept = [each for each in kept if each["kind"] != "test" or self.state == "finished"]
        return dict(sorted(((each["kind"], each["dataset"]), each) for each in kept))

    @cached_property
    def _lines(self) -> list[bytes]:
        path = self.folder / METRICS
        return path.read_bytes().splitlines() if path.is_file() else []

    def _scores(self, kind: str) -> list[tuple[int, float]]:
        # Most lines are of training, and parsing them would take most of the time.
        marker = f'"kind": "{kind}"'.encode()
        return [
            (each["step"], _number(each[self.metric]))
            for each in _parsed([line for line in self._lines if marker in line])
            if self.metric and each["dataset"] == self._validation_set and self.metric in each
        ]


def find_runs(folders: Sequence[Path]) -> list[Run]:
    """Each of these runs, the trials of these sweeps, and those in a folder of either."""
    runs: dict[Path, Run] = {}
    for folder in folders:
        if not folder.is_dir():
            raise RunnerError(f"there is no folder '{folder}'")
        found = list(_runs_of(folder))
        found = found or [run for each in sorted(folder.iterdir()) for run in _runs_of(each)]
        if not found:
            raise RunnerError(f"there is no run in '{folder}'")
        for run in found:
            runs.setdefault(run.folder.path.resolve(), run)
    paths = [run.folder.path.absolute().parts for run in runs.values()]
    depth = 1  # As few of a path's last names as tell the runs apart.
    while len({each[-depth:] for each in paths}) < len(paths):
        depth += 1
    for run, parts in zip(runs.values(), paths, strict=True):
        run.name = Path(*parts[-depth:]).as_posix()
    return list(runs.values())


def _runs_of(folder: Path) -> Iterator[Run]:
    if RunFolder(folder).holds_run:
        yield Run(folder)
    for entry in SweepFolder(folder).read():
        if RunFolder(folder / entry.name).holds_run:
            yield Run(folder / entry.name, entry)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError) as error:
        raise RunnerError(f"'{path}' is damaged: {error!r}") from None


def _parsed(lines: Sequence[bytes]) -> Iterator[Record]:
    for line in lines:
        with suppress(ValueError):  # A live run may be in the middle of its last line.
            yield json.loads(line)


def _number(value: float | None) -> float:
    return math.nan if value is None else value

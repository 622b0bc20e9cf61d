"""The Python interface to a sweep."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from runner.checking.forecast import Forecast, combined
from runner.config import ObjectRef
from runner.config.document import Document
from runner.config.printing import format_value, withhold_secrets
from runner.config.reading import parse_value, read
from runner.config.values import map_leaves
from runner.console import Console
from runner.errors import Diagnostic, RunnerError, is_strict
from runner.hardware import Hardware, isolated
from runner.report import Run
from runner.run_folder.layout import RunFolder
from runner.run_folder.sweep import BEST, SweepFolder, TrialEntry
from runner.source import SWEEP, Changes, sweep_section
from runner.storage import why_unwritable
from runner.sweep._declaration import SEED, Declaration, Point, identity
from runner.sweep._launchers import ClusterLauncher, LocalLauncher
from runner.sweep._scheduling import Scheduler, new_entry
from runner.sweep._search import Search, random_points
from runner.sweep._trials import Goal, TrialTemplate, label
from runner.training.signals import Interrupted

# A search is refused if none of so many random points passes its check.
_PROBES = 10
# The cost of a search is the mean of so many random points.
_FORECAST_POINTS = 5


@dataclass(frozen=True)
class Trial:
    """How one trial ended.

    Attributes:
        folder: Its run folder. A point that failed its check has none on disk.
        settings: The values of its point, by "section.key".
        state: "finished", "failed" or "pruned".
        score: Its best validation score, if it has one.
        error: Why it failed.
    """

    folder: Path
    settings: dict[str, Any]
    state: str
    score: float | None = None
    error: str | None = None


class Sweep:
    """Trials of one INI file. Mistakes are raised as `RunnerError`.

    Args:
        config_path: The INI file.
        config_changes: Overrides for all trials. These and the next four are as in `Experiment`.
        keys: Those of `[sweep]`, in place of the file's: `grid`, `seeds`, `search` and the rest.
    """

    def __init__(
        self,
        config_path: str | os.PathLike[str],
        config_changes: Changes = (),
        *,
        variables: Changes = (),
        variants: Sequence[str] = (),
        strict: bool = False,
        quiet: bool = False,
        **keys: Any,
    ) -> None:
        ini, overrides, variables = Path(config_path), _texts(config_changes), _texts(variables)
        own = _texts({f"{SWEEP}.{key}": value for key, value in keys.items()})
        document = read(ini, overrides=[*overrides, *own], variables=variables, variants=variants)
        if any(each.severity == "error" for each in document.diagnostics):
            raise RunnerError(document.diagnostics)
        if (section := sweep_section(document)) is None:
            hint = (
                "give --grid, --seeds, --folds or --search, or add a [sweep] section with no class"
            )
            raise RunnerError(f"'{ini}' declares no sweep", hint)
        self._declared = Declaration.of(section, document)
        self._declared.require_no_secret(document)
        self._secrets = list(withhold_secrets(document).secrets.values())
        overrides = [each for each in overrides if not re.match(rf"\s*{SWEEP}\s*\.", each)]
        fixed = [*overrides, *(f"vars.{each}" for each in variables)]
        self._declared.require_unset(each.partition("=")[0] for each in fixed)
        self._template = TrialTemplate(
            ini, overrides, variables, variants, is_strict(strict), self._declared
        )
        self._folder = SweepFolder(self._declared.output or _default_output(document))
        self._uses_time = document.uses_time(SWEEP if self._declared.output else "main", "output")
        self._console = Console(quiet)
        self._console.known_secrets = self._secrets

    @property
    def folder(self) -> Path:
        """It holds the trials and, once they have ended, `best`: a link to the winner."""
        return self._folder.path

    def check(self) -> list[Diagnostic]:
        """Check every point of a grid, or a few of a search, and return the warnings."""
        wanted = self._wanted(self._folder.read())
        _, warnings = self._check(wanted, self._pending(wanted))
        if self._declared.cluster:
            with tempfile.TemporaryDirectory() as unused:
                ClusterLauncher(self._declared, Path(unused), 1, self._secrets)
        return warnings

    def forecast(self, importing: float = 0.0) -> Forecast:
        """The cost of the trials that are left. Seeds share a forecast, and a search is sampled.

        Args:
            importing: The seconds that each trial's process takes to start.
        """
        declared, entries = self._declared, self._folder.read()
        points: list[tuple[Point, float]]
        if declared.search:
            left = declared.trials - sum(each.state != "waiting" for each in entries)
            passing = filter(self._passes, random_points(declared, _PROBES))
            drawn = list(islice(passing, max(0, min(left, _FORECAST_POINTS))))
            points = [(each, left / len(drawn)) for each in drawn]
        else:
            alike = defaultdict(list)
            for entry in self._pending(self._wanted(entries)):
                alike[_without(entry, SEED, "fold")].append(entry.settings)
            points = [(each[0], len(each)) for each in alike.values()]
        if not points:
            raise RunnerError("the sweep has finished, so there is nothing to forecast")
        count = round(sum(number for _, number in points))
        jobs, threads = min(declared.jobs or count, count), torch.get_num_threads()
        if not declared.cluster:
            launcher = LocalLauncher(declared.jobs, count, self._secrets)
            jobs, threads = launcher.jobs, launcher.threads
        with isolated("forecast", hardware=Hardware(torch.device("cpu"), torch.float32, threads)):
            found = [
                (self._template.forecast(settings, self.folder / "probe"), number)
                for settings, number in points
            ]
        return combined([(each.after_imports(importing), number) for each, number in found], jobs)

    def run(self, resume: bool = False) -> list[Trial]:
        """Check the points and train them. A failed trial does not stop the others.

        Args:
            resume: Go on with the folder's sweep, if it has one.

        Raises:
            Interrupted: Ctrl-C or a signal stopped the sweep or a trial, which can be resumed.
        """
        self._require_usable_folder(resume)
        declared, entries = self._declared, self._folder.read()
        before, wanted = self._folder.read(), self._wanted(entries)
        count = declared.trials if declared.search else len(declared.points())
        pending = self._pending(wanted)
        goal, warnings = self._check(wanted, pending)
        launcher = (
            ClusterLauncher(declared, self.folder / "jobs", count, self._secrets)
            if declared.cluster
            else LocalLauncher(declared.jobs, count, self._secrets)
        )
        for warning in warnings:
            self._console.show(warning)
        with RunFolder(self.folder).locked():
            if self._folder.read() != before:
                raise RunnerError(f"another process has changed the sweep in '{self.folder}'")
            done = len(wanted) - len(pending)
            self._console.say(
                f"{count} trials in {self.folder}, {launcher.jobs} at a time"
                + f"; {done} ended earlier" * bool(done)
            )
            self._folder.write(entries)
            search = Search(declared, self.folder, goal, entries) if declared.search else None
            Scheduler(self._template, self._folder, entries, launcher, search, self._console).run(
                pending
            )
            self._link_best(entries)
        if left := ", ".join(each.name for each in wanted if each.state == "waiting"):
            raise Interrupted(f"The sweep has not finished {left}; --resume goes on from there.")
        return list(map(self._trial, wanted))

    def _require_usable_folder(self, resume: bool) -> None:
        folder = self.folder
        if cause := why_unwritable(str(folder), folder=True):
            raise RunnerError(f"cannot write '{folder}': {cause}")
        if resume and self._uses_time:
            hint = "name the sweep's folder with --output"
            raise RunnerError(
                "--resume cannot find the sweep, whose output depends on {TIME}", hint
            )
        if RunFolder(folder).is_locked:
            raise RunnerError(f"another process is at work in '{folder}'")
        if self._folder.holds_sweep and not resume:
            hint = "continue it with --resume, or choose another --output"
            raise RunnerError(f"'{folder}' already holds a sweep", hint)
        if not self._folder.holds_sweep and any(x.is_file() for x in folder.rglob("[!.]*")):
            raise RunnerError(f"'{folder}' is not empty, and holds no sweep")
        searched = {entry.number is not None for entry in self._folder.read()}
        if searched - {bool(self._declared.search)}:
            raise RunnerError(f"'{folder}' cannot hold both a grid and a search")

    def _wanted(self, entries: list[TrialEntry]) -> list[TrialEntry]:
        """Add the grid's new points to `entries`, and return those that are still declared."""
        if self._declared.search:
            return entries
        known = {identity(each.settings): each for each in entries}
        points = self._declared.points()
        return [known.get(identity(each)) or new_entry(entries, each) for each in points]

    def _pending(self, wanted: list[TrialEntry]) -> list[TrialEntry]:
        return list(filter(self._has_work, wanted))

    def _has_work(self, entry: TrialEntry) -> bool:
        """A finished trial runs again only if its configuration changed or its folder is gone."""
        if entry.state != "finished":
            return entry.state == "waiting" or not self._declared.search
        is_same = entry.experiment == self._template.fingerprint(entry.settings)
        return not (is_same and RunFolder(self.folder / entry.name).holds_run)

    def _check(
        self, wanted: list[TrialEntry], pending: list[TrialEntry]
    ) -> tuple[Goal, list[Diagnostic]]:
        """Check each distinct point once. Returns what a search optimises, and the warnings."""
        goal, warnings = self._probe() if self._declared.search else (Goal(), [])
        names, points = {each.name for each in pending}, set(map(_without_seed, pending))
        done = [each for each in wanted if each.state == "finished" and each.name not in names]
        # Some finished trials are checked too, to see whether the data or code has changed since.
        finished = {_without_seed(x): x for x in done if x is done[0] or _without_seed(x) in points}
        distinct: dict[object, TrialEntry] = {}
        for entry in *pending, *finished.values():
            # Seeds share a check, but a run that has begun is compared with its own record.
            has_begun = RunFolder(self.folder / entry.name).is_resumable
            distinct.setdefault(entry.name if has_begun else _without_seed(entry), entry)
        seeds = {identity(each.settings) - _without_seed(each): each for each in pending}
        for entry in *distinct.values(), *seeds.values():
            self._template.check_text(entry.settings, self.folder / entry.name)
        for entry in distinct.values():
            warnings += self._template.check(entry.settings, self.folder / entry.name)[1]
        return goal, list({(x.message, x.hint): x for x in warnings}.values())

    def _probe(self) -> tuple[Goal, list[Diagnostic]]:
        """Check random points of a search until one passes."""
        failures = []
        for settings in random_points(self._declared, _PROBES):
            try:
                return self._template.check(settings, self.folder / "probe")
            except RunnerError as error:
                failures.append(error)
        raise failures[0]

    def _passes(self, settings: Point) -> bool:
        try:
            self._template.check(settings, self.folder / "probe")
        except RunnerError:
            return False
        return True

    def _link_best(self, entries: list[TrialEntry]) -> None:
        """Link `best` to the best seed of the point whose seeds and folds have the best mean."""
        by_definition: dict[int, Any] = defaultdict(lambda: defaultdict(list))
        for entry in entries:
            path = self.folder / entry.name
            if entry.state == "finished" and RunFolder(path).holds_run and (run := Run(path)).best:
                merit = run.best[1] if run.maximise else -run.best[1]
                by_point = by_definition[run.definition(run.metric)]
                by_point[_without(entry, SEED, "fold")].append((merit, entry))
        if by_definition:
            # Scores of different definitions cannot be compared, so only the latest counts.
            points = by_definition[max(by_definition)]
            seeds = max(points.values(), key=lambda each: fmean(merit for merit, _ in each))
            _, best = max(seeds, key=lambda each: each[0])
            link, winner = self.folder / BEST, f"{best.name}: {label(best.settings)}"
            if link.exists() and not link.is_symlink():  # Copying can turn a link into a folder.
                self._console.say(f"warning: {link} is no link, and stays; the best is {winner}")
                return
            link.unlink(missing_ok=True)
            link.symlink_to(best.name, target_is_directory=True)
            self._console.say(f"{link} is {winner}")

    def _trial(self, entry: TrialEntry) -> Trial:
        path = self.folder / entry.name
        best = Run(path).best if RunFolder(path).holds_run else None
        settings = {target: parse_value(text) for target, text in entry.settings.items()}
        return Trial(path, settings, entry.state, best and best[1], entry.error)


def _without_seed(entry: TrialEntry) -> frozenset[tuple[str, str]]:
    return _without(entry, SEED)


def _without(entry: TrialEntry, *keys: str) -> frozenset[tuple[str, str]]:
    return frozenset(x for x in identity(entry.settings) if x[0].split(".")[-1] not in keys)


def _default_output(document: Document) -> str:
    if not isinstance(output := document.output, str):
        raise RunnerError("the sweep needs a folder", "give --output, or `output` in [sweep]")
    return f"{output.rstrip('/')}-sweep"


def _texts(changes: Changes) -> list[str]:
    """Overrides as INI text, which is how they reach the trials' processes."""
    if not isinstance(changes, Mapping):
        return [changes] if isinstance(changes, str) else list(changes)

    def referring(_: object, leaf: Any) -> Any:
        return ObjectRef.parse(leaf) or leaf

    texts = []
    for target, value in changes.items():
        is_name = isinstance(value, str) and target.endswith(".class")
        try:
            written = value if is_name else format_value(map_leaves(value, referring))
        except ValueError as error:
            raise RunnerError(f"a sweep cannot pass '{target}' to its trials: {error}") from None
        texts.append(f"{target}={written}")
    return texts

"""The experiment that a sweep varies: each trial's overrides, its check and its command."""

import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch

from runner.checking.check import check_experiment
from runner.checking.forecast import Forecast, forecast
from runner.compat.manager import CompatibleMain
from runner.config.builder import Builder
from runner.config.document import Document, Entry, Place
from runner.config.printing import format_value, withhold_secrets
from runner.config.reading import read
from runner.errors import Diagnostic, Location, Note, Problem, RunnerError, Setting
from runner.run_folder.layout import RunFolder
from runner.run_folder.record import moved_values, rehomed
from runner.settings import Main
from runner.source import ExperimentSource
from runner.storage import digest
from runner.sweep._declaration import Declaration, Point
from runner.training.record import changes_since_start
from runner.workers import Workers

_CHANGED = "undo the change, or give the sweep another output"


class Goal(NamedTuple):
    """Whether a higher main metric is better, and the number of that metric's definition."""

    maximise: bool = True
    definition: int = 1


def label(settings: Point) -> str:
    return ", ".join(f"{target}={text}" for target, text in settings.items())


@dataclass(frozen=True)
class TrialTemplate:
    """The INI and the overrides that all trials share. A point makes a trial of them."""

    ini: Path
    overrides: Sequence[str]
    variables: Sequence[str]
    variants: Sequence[str]
    strict: bool
    declared: Declaration

    def command(self, settings: Point, folder: Path) -> list[str]:
        flags = [f"--set={each}" for each in self._changes(settings, folder)]
        flags += [f"--variant={each}" for each in self.variants]
        flags += ["--strict"] * self.strict
        return [sys.executable, "-m", "runner", "train", "--resume", *flags, "--", str(self.ini)]

    def fingerprint(self, settings: Point) -> str:
        """A digest of a trial's configuration. Its folder and its secrets do not affect it."""
        document = self._read(self._changes(settings, Path("trial")))
        return digest(withhold_secrets(document).sections)

    def check_text(self, settings: Point, folder: Path) -> None:
        """Find the mistakes that show without building anything. This takes milliseconds."""
        with self._blaming(settings):
            builder = Builder(self._source(settings, folder).read())
            builder.check(CompatibleMain)
            builder.raise_errors(self.strict)

    def check(self, settings: Point, folder: Path) -> tuple[Goal, list[Diagnostic]]:
        """Check all that training would. Returns what the trial optimises, and its warnings."""
        source, run = self._source(settings, folder), RunFolder(folder)
        with self._blaming(settings):
            document = source.read_for_training(Workers(), resume=True)
            with self._on_the_cpu(document):
                plan, _ = check_experiment(document, self.strict, run.is_resumable)
            assembly = plan.assembly
            changes = chain(changes_since_start(run, plan), _shortenings(run, assembly.main))
            if run.is_resumable and (found := list(changes)):
                explained = (assembly.builder.explain(each) for each in found)
                raise RunnerError([replace(each, hint=_CHANGED) for each in explained])
            if self.declared.search and not assembly.validation_sets:
                message = "a search needs a val_dataset, whose main metric it optimises"
                raise RunnerError([Diagnostic(message, self.declared.place("search"))])
        evaluator = assembly.evaluations[-1].evaluator if assembly.evaluations else None
        goal = Goal(assembly.maximise, getattr(evaluator, "definition", 1))
        return goal, [self._placed(each, settings) for each in assembly.builder.diagnostics]

    def forecast(self, settings: Point, folder: Path) -> Forecast:
        """What the trial would cost from its start, on this machine."""
        with self._blaming(settings):
            started = time.perf_counter()
            plan, _ = check_experiment(self._source(settings, folder).read(), self.strict)
            return forecast(plan, time.perf_counter() - started)

    @contextmanager
    def _on_the_cpu(self, document: Document) -> Iterator[None]:
        """Check on the CPU. The GPU belongs to the trials, and may be on another node."""
        main = document.sections.get("main")
        if main is None or not self._gets_a_gpu(given := main.entry("device")):
            yield
            return
        entries = main.entries
        entry = given or Entry("device", "auto", main.location, Place(main.location))
        main.entries = entries | {entry.key: replace(entry, value="cpu")}
        try:
            yield
        finally:
            main.entries = entries

    def _gets_a_gpu(self, device: Entry | None) -> bool:
        """Whether the trial may run on a GPU. A bad device name is left for the check to report."""
        if device is None or device.value == "auto":
            return True
        if not (gpu := re.fullmatch(r"cuda(?::(\d+))?", str(device.value))):
            return False
        if self.declared.cluster is None and int(gpu[1] or 0) > 0:
            message = f"each trial sees only its own GPU, so it has no {device.value}"
            hint = 'write "cuda", and choose the sweep\'s GPUs with CUDA_VISIBLE_DEVICES'
            raise RunnerError([Diagnostic(message, device.locate(), hint)])
        return self.declared.cluster == "slurm" or torch.cuda.device_count() > 0

    def _source(self, settings: Point, folder: Path) -> ExperimentSource:
        return ExperimentSource(self.ini, self._changes(settings, folder), variants=self.variants)

    def _read(self, changes: Sequence[str]) -> Document:
        document = read(self.ini, overrides=changes, variants=self.variants, time="0")
        document.sections.pop("sweep", None)
        return document

    def _changes(self, settings: Point, folder: Path) -> list[str]:
        # Later overrides win, so the point's values come last.
        changes = [*self.overrides, *(f"vars.{each}" for each in self.variables)]
        changes += [f"{target}={text}" for target, text in settings.items()]
        return [*changes, *_own_files(self._read(changes), folder)]

    @contextmanager
    def _blaming(self, settings: Point) -> Iterator[None]:
        """Add to any error the point at which it arose."""
        try:
            yield
        except RunnerError as error:
            placed = [self._placed(each, settings) for each in error.diagnostics]
            note = Note(f"in the trial with {label(settings)}")
            raise RunnerError([replace(d, notes=(*d.notes, note)) for d in placed]) from error

    def _placed(self, diagnostic: Diagnostic, settings: Point) -> Diagnostic:
        """Move a location from the override that carried a value to its place in `[sweep]`."""
        first = len(self.overrides) + len(self.variables) + 1
        lines = dict(enumerate(settings.items(), first))

        def moved(location: Location | None) -> Location | None:
            if location is None or location.file != "<command line>" or location.line not in lines:
                return location
            declared = self.declared.locate(*lines[location.line])
            return location if declared.file == location.file else declared

        notes = tuple(replace(each, location=moved(each.location)) for each in diagnostic.notes)
        return replace(diagnostic, location=moved(diagnostic.location), notes=notes)


def _own_files(document: Document, folder: Path) -> Iterator[str]:
    """Overrides that move each file a trial writes into its folder, so that none is shared."""
    yield f"output={format_value(folder)}"
    home = document.output

    def move(section: str, path: str) -> str:
        return rehomed(path, home, folder) or str(folder / f"{section}-{Path(path).name}")

    if all(each.severity != "error" for each in document.diagnostics):
        for name, key, value in moved_values(document, move):
            yield f"{name}.{key}={format_value(value)}"


def _shortenings(run: RunFolder, main: Main) -> Iterator[Problem]:
    """Refuse to lower a finished trial's limits: it would then compete with shorter trials."""
    earlier = run.manifest.get("finished", {}).get("limits", ())
    for key, was in zip(("epochs", "max_steps"), earlier, strict=False):
        if (now := getattr(main, key)) is not None and (was is None or now < was):
            yield Problem(f"main.{key} was {was or 'not set'} and is now {now}", Setting(None, key))

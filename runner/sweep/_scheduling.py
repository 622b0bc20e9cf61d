"""Keeping a sweep's jobs busy until each trial has ended."""

import signal
import time
from collections import Counter, deque
from pathlib import Path

from runner import secrets
from runner.console import Console
from runner.errors import RunnerError
from runner.report import Run
from runner.run_folder.layout import METRICS, RunFolder
from runner.run_folder.sweep import LOGS, STOPPED, SweepFolder, TrialEntry
from runner.sweep._launchers import ClusterLauncher, Job, LocalLauncher
from runner.sweep._search import Search
from runner.sweep._trials import TrialTemplate, label
from runner.training.signals import Interrupted, stop_requests

_POLL_SECONDS = 0.1
# A trial is left waiting once so many of its jobs in a row were pre-empted before they could save.
_MAX_UNSAVED_JOBS = 3


def new_entry(entries: list[TrialEntry], settings: dict[str, str]) -> TrialEntry:
    entries.append(TrialEntry(f"trial-{len(entries) + 1:03}", settings))
    return entries[-1]


class Scheduler:
    """Starts waiting trials while there is room, and watches them until they end.

    It saves the sweep's record after each change, so a sweep that is killed can be resumed.
    """

    def __init__(
        self,
        template: TrialTemplate,
        folder: SweepFolder,
        entries: list[TrialEntry],
        launcher: LocalLauncher | ClusterLauncher,
        search: Search | None,
        console: Console,
    ) -> None:
        self._template, self._folder, self._entries = template, folder, entries
        self._launcher, self._search, self._console = launcher, search, console
        self._running: dict[str, tuple[TrialEntry, Job]] = {}
        self._max_running, self._has_points = launcher.jobs, search is not None
        self._log_starts: dict[str, int] = {}
        self._pruning: set[str] = set()
        self._metrics_sizes: dict[str, int] = {}
        self._waiting: deque[TrialEntry] = deque()
        self._checkpoints_at_start: dict[str, set[Path]] = {}
        self._unsaved_jobs: Counter[str] = Counter()

    def run(self, pending: list[TrialEntry]) -> None:
        self._waiting.extend(pending)
        (self._folder.path / LOGS).mkdir(exist_ok=True)
        self._folder.write(self._entries)
        with stop_requests() as request:
            try:
                while request.signal is None and (self._start_next() or self._running):
                    time.sleep(_POLL_SECONDS)
                    for entry, job in list(self._running.values()):
                        self._watch(entry, job)
            finally:
                self._stop_all()
        if request.signal is not None:
            raise Interrupted("The sweep was stopped; --resume goes on from there.")

    def _start_next(self) -> bool:
        """Start a trial if there is room. Returns whether any is still to be started."""
        waiting, has_room = self._waiting, len(self._running) < self._max_running
        samples = self._has_points and len(self._entries) < self._template.declared.trials
        if has_room and not waiting and samples:
            waiting.extend(self._sample())
        if has_room and waiting:
            entry = waiting[0]
            job = self._launcher.find(entry.job) if entry.job else None
            # A killed sweep's trial may still be saving. Come back to it later.
            if job is None and RunFolder(self._path(entry)).is_locked:
                waiting.rotate(-1)
            elif self._start(entry, job):
                waiting.popleft()
        return bool(waiting) or samples

    def _sample(self) -> list[TrialEntry]:
        """Ask the search for a new point. Returns its trial, or nothing if it fails its check."""
        assert self._search is not None
        if (point := self._search.ask([each.settings for each in self._entries])) is None:
            self._has_points = False
            self._console.say("The search finds no point that it has not tried.")
            return []
        number, settings = point
        entry = new_entry(self._entries, settings)
        entry.number = number
        try:
            self._template.check(settings, self._path(entry))
        except RunnerError as error:
            entry.state, entry.error = "failed", str(error.diagnostics[0]).splitlines()[0]
            self._record_end(entry)
            return []
        return [entry]

    def _start(self, entry: TrialEntry, job: Job | None) -> bool:
        """Start the trial, or adopt its `job`. Returns False if the cluster takes no more jobs."""
        entry.state, entry.error = "waiting", None
        entry.experiment = self._template.fingerprint(entry.settings)
        command = self._template.command(entry.settings, self._path(entry))
        self._checkpoints_at_start[entry.name] = self._checkpoints(entry)
        log = self._log(entry)
        self._log_starts[entry.name] = log.stat().st_size if log.exists() and not job else 0
        try:
            job = job or self._launcher.start(command, log)
        except RunnerError as error:
            if not self._running:
                raise
            self._max_running = len(self._running)  # Clusters limit how many jobs a user may queue.
            self._console.say(
                f"{entry.name} waits for a job to end: {error.diagnostics[0].message}"
            )
            return False
        entry.job, self._running[entry.name] = job.name, (entry, job)
        self._folder.write(self._entries)
        self._console.say(f"{entry.name} started: {label(entry.settings)}")
        return True

    def _watch(self, entry: TrialEntry, job: Job) -> None:
        status = job.status()
        should_prune = self._should_prune(entry)
        if status is None:
            if should_prune and entry.name not in self._pruning:
                self._pruning.add(entry.name)
                job.stop()
            return
        del self._running[entry.name]
        self._max_running = self._launcher.jobs
        if status == 0:
            entry.state = "finished"
        elif entry.name in self._pruning:
            entry.state = "pruned"
        elif status == STOPPED:
            self._postpone(entry, job)
            return
        else:
            cause = job.error or _cause(self._log(entry), self._log_starts[entry.name], status)
            entry.state, entry.error = "failed", cause
        self._record_end(entry)

    def _postpone(self, entry: TrialEntry, job: Job) -> None:
        """A trial that was stopped has not failed. It goes on in a new job, or after `--resume`."""
        has_saved = self._checkpoints(entry) != self._checkpoints_at_start[entry.name]
        self._unsaved_jobs[entry.name] = 0 if has_saved else self._unsaved_jobs[entry.name] + 1
        if not job.is_preempted:
            entry.error = "it was told to stop"
        elif (count := self._unsaved_jobs[entry.name]) >= _MAX_UNSAVED_JOBS:
            entry.error = f"it was pre-empted {count} times in a row before it could save"
        else:
            self._waiting.append(entry)
        entry.job = None
        self._folder.write(self._entries)
        self._console.say(f"{entry.name} waits: {entry.error or 'it was pre-empted'}")

    def _checkpoints(self, entry: TrialEntry) -> set[Path]:
        return set(RunFolder(self._path(entry)).checkpoints().values())

    def _should_prune(self, entry: TrialEntry) -> bool:
        """Report any new validation scores to the search, and ask whether to stop the trial."""
        metrics = self._path(entry) / METRICS
        if self._search is None or not metrics.is_file():
            return False
        size, earlier = metrics.stat().st_size, self._metrics_sizes.get(entry.name)
        self._metrics_sizes[entry.name] = size
        scores = Run(self._path(entry)).validations if size != earlier else []
        return bool(scores) and self._search.should_prune(entry, [score for _, score in scores])

    def _record_end(self, entry: TrialEntry) -> None:
        entry.error = entry.error and secrets.hide(entry.error, self._console.known_secrets)
        run = Run(self._path(entry)) if entry.state != "failed" else None
        score = run.best[1] if run and run.best else None
        if self._search is not None:
            self._search.tell(entry, score)
        entry.job = None
        self._folder.write(self._entries)
        scored = f": {run.metric} {score:.4g}" if run and score is not None else ""
        cause = f" ({label(entry.settings)}): {entry.error}" if entry.error else scored
        self._console.say(f"{entry.name} {entry.state}{cause}")

    def _stop_all(self) -> None:
        for entry, job in self._running.values():
            job.stop()
            entry.job = None
        self._folder.write(self._entries)
        while any(job.status() is None for _, job in self._running.values()):
            time.sleep(_POLL_SECONDS)

    def _path(self, entry: TrialEntry) -> Path:
        return self._folder.path / entry.name

    def _log(self, entry: TrialEntry) -> Path:
        return self._folder.path / LOGS / f"{entry.name}.log"


def _cause(log: Path, start: int, status: int) -> str:
    """Why a trial failed: the first error in its log after byte `start`, or else the last line."""
    if status < 0:
        return f"it was killed: {signal.strsignal(-status)}"
    lines = (
        log.read_bytes()[start:].decode("utf-8", "replace").splitlines() if log.is_file() else []
    )
    errors = [line for line in lines if "error: " in line and not line.startswith(" ")]
    return f"{[*errors, *lines[-1:], 'it ended without a word'][0]}; see {log}"

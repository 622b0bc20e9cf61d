"""Lines for people: on stderr, above a progress bar if that is a terminal, and in the log."""

import logging
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from runner import secrets
from runner.config.diagnostics import printable, render, wants_color
from runner.errors import Diagnostic


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())


class Console:
    """Where an experiment's messages go. Secrets and control characters never get through."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        # The experiment's own secrets, besides those that can be recognised.
        self.known_secrets: Collection[str] = ()
        self._log: TextIO | None = None
        self._backlog: list[str] = []
        self._bar: Any = None

    @contextmanager
    def logging_to(self, path: Path) -> Iterator[None]:
        """Append every line to this file too, starting with those that the check has printed."""
        with path.open("a", encoding="utf-8", buffering=1) as self._log:
            self._log.writelines(self._backlog)
            self._backlog = []
            try:
                yield
            finally:
                self._log = None

    def say(self, text: str, routine: bool = False) -> None:
        """Print and log a line. A `routine` one is not printed while the progress bar shows it."""
        line = printable(secrets.hide(text, self.known_secrets))
        self.note(line)
        if not self._quiet and not (routine and self._bar):
            print(line, file=sys.stderr, flush=True)

    def show(self, diagnostic: Diagnostic) -> None:
        self.note(render(diagnostic))
        if not self._quiet:
            print(render(diagnostic, color=wants_color()), file=sys.stderr, flush=True)

    def note(self, text: str) -> None:
        """Write to the log alone."""
        text = secrets.hide(text, self.known_secrets)
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}\n"
        if self._log is None:
            self._backlog = [*self._backlog[-200:], line]
        else:
            self._log.write(line)

    @contextmanager
    def progress(self, done: int, total: int | None) -> Iterator[None]:
        """On a terminal, show a progress bar. Our lines, prints and `logging` scroll above it."""
        if self._quiet or not sys.stderr.isatty():
            yield
            return
        from rich import console, progress

        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.TimeRemainingColumn(),
            # What users print is text, even if it looks like rich's markup.
            console=console.Console(
                stderr=True, soft_wrap=True, markup=False, emoji=False, highlight=False
            ),
            refresh_per_second=2,
            speed_estimate_period=600,
            redirect_stdout=sys.stdout.isatty(),
            transient=True,
        )
        streams = sys.stdout, sys.stderr
        try:
            with self._bar, _logging_redirected(streams):
                self._bar.add_task("", total=total, completed=done)
                yield
        finally:
            self._bar = None

    @property
    def has_bar(self) -> bool:
        return self._bar is not None

    def advance(self, done: int, description: str) -> None:
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done, description=description)


@contextmanager
def _logging_redirected(streams: tuple[TextIO, TextIO]) -> Iterator[None]:
    """Point logging's handlers at the bar's streams, or they would write across the bar."""
    stand_ins = sys.stdout, sys.stderr
    _move_handlers(streams, stand_ins)
    try:
        yield
    finally:
        _move_handlers(stand_ins, streams)
        for each in stand_ins:
            each.flush()  # A line without an end is held back.


def _move_handlers(old: tuple[TextIO, TextIO], new: tuple[TextIO, TextIO]) -> None:
    for logger in logging.root, *logging.root.manager.loggerDict.values():
        for handler in getattr(logger, "handlers", ()):
            for source, target in zip(old, new, strict=True):
                # Where `stream` is a property, it already follows `sys.stderr`.
                is_bound = vars(handler).get("stream") is source
                if isinstance(handler, logging.StreamHandler) and is_bound:
                    handler.setStream(target)

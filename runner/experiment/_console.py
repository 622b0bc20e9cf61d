"""Lines for people: on stderr, above a progress bar if that is a terminal, and in the log."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from runner.config.display import printable, render, wants_color
from runner.errors import Diagnostic


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())


class Console:
    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._log: TextIO | None = None
        self._backlog: list[str] = []
        self._bar: Any = None

    @contextmanager
    def logging_to(self, path: Path) -> Iterator[None]:
        """Also append every line to a file, those of the check before it included."""
        with path.open("a", encoding="utf-8", buffering=1) as self._log:
            self._log.writelines(self._backlog)
            self._backlog = []
            try:
                yield
            finally:
                self._log = None

    def say(self, text: str, routine: bool = False) -> None:
        """`routine` is what the progress bar already shows."""
        line = printable(text)
        self.note(line)
        if not self._quiet and not (routine and self._bar):
            print(line, file=sys.stderr, flush=True)

    def show(self, diagnostic: Diagnostic) -> None:
        self.note(render(diagnostic))
        if not self._quiet:
            print(render(diagnostic, color=wants_color()), file=sys.stderr, flush=True)

    def note(self, text: str) -> None:
        """Write to the log alone."""
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}\n"
        if self._log is None:
            self._backlog = [*self._backlog[-200:], line]
        else:
            self._log.write(line)

    @contextmanager
    def progress(self, done: int, total: int | None) -> Iterator[None]:
        """On a terminal, a bar that lines and users' prints scroll above."""
        if self._quiet or not sys.stderr.isatty():
            yield
            return
        from rich import console, progress

        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True, soft_wrap=True),
            refresh_per_second=2,
            speed_estimate_period=600,
            redirect_stdout=sys.stdout.isatty(),
            transient=True,
        )
        try:
            with self._bar:
                self._bar.add_task("", total=total, completed=done)
                yield
        finally:
            self._bar = None

    def advance(self, done: int, description: str) -> None:
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done, description=description)

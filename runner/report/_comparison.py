"""The Python interface to a comparison."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.errors import RunnerError
from runner.report._page import as_page
from runner.report._run import Run, Unscored, find_runs
from runner.report._significance import Significance, paired_tests
from runner.report._table import (
    Table,
    as_csv,
    as_latex,
    as_markdown,
    as_objects,
    as_terminal,
    reasons,
)


def compare(*folders: str | os.PathLike[str], group_seeds: bool = True) -> "Comparison":
    """Read runs, finished or live. One that is damaged, waiting or failed gets a row that says so.

    Args:
        folders: Run folders, sweep folders, or folders of either.
        group_seeds: Give one row to the finished runs that differ only in their seed.
    """
    if not folders:
        raise RunnerError("name at least one folder")
    return Comparison(*find_runs(list(map(Path, folders))), group_seeds)


class Comparison:
    """What `compare` gives. As a string, it is the table for a terminal."""

    def __init__(
        self, runs: Sequence[Run], unscored: Sequence[Unscored], group_seeds: bool
    ) -> None:
        self._runs, self._unscored = runs, unscored
        self._table = Table(runs, unscored, group_seeds)

    def __str__(self) -> str:
        return as_terminal(self._table)

    @property
    def folders(self) -> list[Path]:
        """The runs and trials that were found, healthy or not."""
        return [run.folder.path for runs in (self._runs, self._unscored) for run in runs]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """For each row: `runs`, `state`, `reason`, `settings` as INI text, and `numbers`."""
        return as_objects(self._table)

    def to_csv(self) -> str:
        return as_csv(self._table)

    def to_markdown(self) -> str:
        return as_markdown(self._table)

    def to_latex(self) -> str:
        """A `tabular` with the rules of the package `booktabs`."""
        return as_latex(self._table)

    def to_html(self, significance: Sequence[Significance] = ()) -> str:
        """One page that needs no other file and no network. It shows these tests too."""
        return as_page(self._table, significance)

    def significance(self, resamples: int = 1000) -> list[Significance]:
        """Paired bootstrap tests of the main metric. This runs the first run's evaluator."""
        if len(self._runs) != 2:
            message = f"a paired test takes two runs, not {len(self._runs)}"
            raise RunnerError("; ".join([message, *reasons(self._table)]))
        if resamples < 1:
            raise RunnerError(f"a paired test needs at least 1 resample, not {resamples}")
        return paired_tests(self._runs[0], self._runs[1], resamples)

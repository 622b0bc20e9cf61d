"""`runner compare`."""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path

from runner.cli._reporting import is_stdout, require_writable, write_result
from runner.config.diagnostics import printable
from runner.errors import RunnerError
from runner.report import Comparison, Significance, compare
from runner.run_folder.layout import is_run_file
from runner.run_folder.sweep import RECORD, STUDY, SweepFolder


def execute(options: argparse.Namespace) -> int:
    comparison = compare(*options.folders, group_seeds=not options.each)
    writers: dict[str, Callable[[], str]] = {
        "csv": comparison.to_csv,
        "json": lambda: json.dumps(comparison.rows, indent=1) + "\n",
        "markdown": comparison.to_markdown,
        "latex": comparison.to_latex,
        "html": lambda: comparison.to_html(tests),
    }
    paths = {name: path for name in writers if (path := getattr(options, name)) is not None}
    if len({Path(each).resolve() for each in paths.values()}) < len(paths):
        raise RunnerError("each format needs a file of its own")
    for path in paths.values():
        _require_free(path, comparison)
    shown = sys.stderr if any(map(is_stdout, paths.values())) else sys.stdout
    if shown is sys.stdout:
        print(comparison, end="", flush=True)
    tests = _tests(comparison, options.resamples)
    for test in tests:
        print(printable(f"Paired bootstrap: {test}"), file=shown)
    for name, path in paths.items():
        write_result(path, writers[name]())
    if all(row["state"] == "damaged" for row in comparison.rows):
        raise RunnerError("none of the runs can be read")
    return 0


def _require_free(path: str, comparison: Comparison) -> None:
    require_writable(path)
    target = Path(path).resolve()
    if any(is_run_file(each.resolve(), target) for each in comparison.folders):
        raise RunnerError(f"'{path}' is a name that a run folder needs")
    if target.name in (RECORD, STUDY) and SweepFolder(target.parent).holds_sweep:
        raise RunnerError(f"'{path}' is a name that its sweep needs")


def _tests(comparison: Comparison, resamples: int | None) -> list[Significance]:
    """Unless it is asked for, a test that cannot be made is no mistake."""
    if resamples is not None:
        return comparison.significance(resamples) if resamples else []
    try:
        return comparison.significance() if len(comparison.folders) == 2 else []
    except RunnerError as error:
        print(printable(f"No paired test: {error.diagnostics[0].message}"), file=sys.stderr)
        return []

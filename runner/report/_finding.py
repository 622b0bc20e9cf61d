"""Finding the runs in folders, and saying why the other trials have nothing to show."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner._run_folder import MANIFEST, METRICS, ORIGINAL_INI, RunFolder
from runner._sweep_folder import Entry, SweepFolder
from runner.errors import RunnerError
from runner.report._run import Run


@dataclass(eq=False)
class Unscored:
    """A run that is damaged, or a trial that has written no run."""

    folder: RunFolder
    entry: Entry | None
    state: str
    reason: str
    name: str = ""


def find_runs(folders: Sequence[Path]) -> tuple[list[Run], list[Unscored]]:
    """Each of these runs, the trials of these sweeps, and those in a folder of either."""
    by_path: dict[Path, Run | Unscored] = {}
    for folder in folders:
        if not folder.is_dir():
            raise RunnerError(f"there is no folder '{folder}'")
        found = list(_runs_of(folder))
        found = found or [run for each in sorted(folder.iterdir()) for run in _runs_of(each)]
        if not found:
            raise RunnerError(f"there is no run in '{folder}'")
        for run in found:
            by_path.setdefault(run.folder.path.resolve(), run)
    runs = list(by_path.values())
    paths = [run.folder.path.absolute().parts for run in runs]
    depth = 1  # As few of a path's last names as tell the runs apart.
    while len({each[-depth:] for each in paths}) < len(paths):
        depth += 1
    for run, parts in zip(runs, paths, strict=True):
        run.name = Path(*parts[-depth:]).as_posix()
    return [x for x in runs if isinstance(x, Run)], [x for x in runs if isinstance(x, Unscored)]


def _runs_of(folder: Path) -> Iterator[Run | Unscored]:
    try:
        if _has_run_files(folder):
            yield _read(folder)
        entries = SweepFolder(folder).read()
    except OSError as error:
        reason = f"cannot read '{error.filename}': {error.strerror}"
        yield Unscored(RunFolder(folder), None, "damaged", reason)
        return
    except RunnerError as error:
        yield Unscored(RunFolder(folder), None, "damaged", error.diagnostics[0].message)
        # The trials can be read without the sweep's record. The link is its `best`.
        trials = (each for each in sorted(folder.iterdir()) if not each.is_symlink())
        yield from map(_read, filter(_has_run_files, trials))
        return
    for entry in entries:
        path = folder / entry.name
        yield _read(path, entry) if _has_run_files(path) else _without_run(path, entry)


def _has_run_files(path: Path) -> bool:
    # Other programs write a `metrics.jsonl` too, so that file alone does not make a run.
    return (path / MANIFEST).is_file() or all((path / x).is_file() for x in (ORIGINAL_INI, METRICS))


def _read(path: Path, entry: Entry | None = None) -> Run | Unscored:
    try:
        run = Run(path, entry)
        run.verify()
    except RunnerError as error:
        return Unscored(RunFolder(path), entry, "damaged", error.diagnostics[0].message)
    return run


def _without_run(path: Path, entry: Entry) -> Unscored:
    if entry.state == "finished":
        return Unscored(RunFolder(path), entry, "damaged", f"'{path / MANIFEST}' is missing")
    reason = f"its job {entry.job} has written nothing yet" if entry.job else "it has not started"
    return Unscored(RunFolder(path), entry, entry.state, entry.error or reason)

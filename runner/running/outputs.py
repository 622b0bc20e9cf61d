"""The files that an experiment writes outside its own records, and what they may replace.

An output never replaces an input. Without `--overwrite`, it replaces only a file that one of the
same experiment's runs wrote. The cache keeps a small receipt of each such file.
"""

import glob
import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from runner.assembly import Assembly
from runner.config.document import Document
from runner.config.values import leaves
from runner.dataset import Dataset
from runner.errors import Problem, Setting, SettingError
from runner.run_folder.layout import RunFolder, is_run_file
from runner.run_folder.record import is_writing_key, read_recorded, written_paths
from runner.running.dataset_run import Outputs
from runner.storage import cache_folder, digest, is_stream, why_unwritable, write_text

# The values of these keys are no files, though a file may happen to have the same name.
_NAMING_KEYS = re.compile(
    r"name|series|evaluation|postprocess|output|freeze|learning_rates|var_scopes|.+_(ids?|series)"
)


@dataclass(frozen=True)
class OutputFiles:
    """Writes the outputs of a model's datasets.

    Attributes:
        overwrite: Whether any file but an input may be replaced.
        data_ini: The second file of `runner run`, if its datasets are the ones that are written.
    """

    assembly: Assembly
    overwrite: bool = False
    data_ini: Document | None = None

    def why_forbidden(self, path: str, tests: Sequence[Dataset] = ()) -> str | None:
        """Why this file must not be written, whoever asks for it."""
        if cause := why_unwritable(path):
            return f"cannot write '{path}': {cause}"
        target, folder = Path(path).resolve(), self._folder.path.resolve()
        if target.is_file() and any(map(target.samefile, self._inputs(tests))):
            return f"writing '{path}' would overwrite an input"
        if folder.is_relative_to(target) or is_run_file(folder, target):
            return f"'{path}' is a name that the run folder needs"
        return None

    def problem(self, path: str, setting: Setting, tests: Sequence[Dataset] = ()) -> Problem | None:
        """The mistake in writing a file that the INI names at `setting`, if there is one."""
        if cause := self.why_forbidden(path, tests):
            return Problem(cause, setting)
        is_taken = not is_stream(path) and Path(path).is_file() and Path(path).stat().st_size > 0
        if is_taken and not self.overwrite and not self._is_own(Path(path).resolve()):
            message = f"'{path}' exists, and no run of this experiment wrote it"
            return Problem(message, setting, "choose another path, or replace it with --overwrite")
        return None

    def rehearse(self, dataset: Dataset, outputs: Outputs) -> list[tuple[str, Setting]]:
        """The files that `write` would make. A writer may add a suffix, so each one is tried."""
        found = []
        for index, (series, path, _) in enumerate(dataset.outputs):
            if series in outputs:
                with tempfile.TemporaryDirectory() as scratch:
                    self._write_one(dataset, index, f"{scratch}/{Path(path).name}", outputs)
                    names = [each.name for each in Path(scratch).iterdir()]
                paths = [path] if is_stream(path) else [str(Path(path).parent / x) for x in names]
                found += [(each, Setting(dataset, "outputs", (index, 1))) for each in paths]
        return found

    def require_safe(self, dataset: Dataset, outputs: Outputs) -> None:
        """Refuse outputs that no check has seen."""
        targets = self.rehearse(dataset, {name: each[:2] for name, each in outputs.items()})
        if problems := [x for each in targets if (x := self.problem(*each, tests=[dataset]))]:
            raise SettingError.gather(problems)

    def write(self, dataset: Dataset, outputs: Outputs) -> list[str]:
        """Write the dataset's `outputs`, and return their paths."""
        written = []
        for index, (series, path, _) in enumerate(dataset.outputs):
            if series in outputs:
                with self.keeping_receipts(path):
                    self._write_one(dataset, index, path, outputs)
                written.append(path)
        return written

    @contextmanager
    def keeping_receipts(self, path: str) -> Iterator[None]:
        """Note the files that are written at this path, with any suffix, as the experiment's."""
        before = _stamps(path)
        yield
        for file, stamp in _stamps(path).items():
            if before.get(file) != stamp:
                with suppress(OSError):  # Without a receipt, the next run asks for --overwrite.
                    _receipt(file).parent.mkdir(parents=True, exist_ok=True)
                    write_text(_receipt(file), json.dumps([stamp, self._owners()]))

    def _write_one(self, dataset: Dataset, index: int, path: str, outputs: Outputs) -> None:
        series, _, writer = dataset.outputs[index]
        try:
            writer(path, outputs[series])
        except Exception as error:
            setting = Setting(dataset, "outputs", (index,))
            raise self.assembly.failure(error, f"writing series '{series}'", setting) from error

    @property
    def _folder(self) -> RunFolder:
        return RunFolder(self.assembly.main.output)

    def _inputs(self, tests: Sequence[Dataset]) -> Iterator[Path]:
        """A trained model does not build its datasets, so the INI's own texts count too."""
        folder, document = self._folder, self.assembly.builder.document
        yield from filter(Path.is_file, map(Path, self.assembly.input_files(tests)))
        names = list(_named_files(document))
        homes = {Path()}
        if self.data_ini is not None:
            names += _named_files(self.data_ini)
        if folder.holds_run:
            names += folder.manifest["ini_files"]
            homes |= {Path(start["directory"]) for start in folder.manifest["starts"]}
        for pattern in {str(home / name) for name in names for home in homes}:
            with suppress(OSError, ValueError):  # Not every text is a possible path.
                matches = [pattern, *glob.glob(pattern)]  # noqa: PTH207
                yield from (Path(each) for each in matches if Path(each).is_file())

    def _owners(self) -> list[str]:
        """Runs are of one experiment if they share their INI file or their folder."""
        document = self.data_ini or self.assembly.builder.document
        return [*map(str, document.files[:1]), str(self._folder.path.resolve())]

    def _is_own(self, file: Path) -> bool:
        home = self._folder.path.resolve()
        if self.assembly.main.overwrite_output_dir and file.is_relative_to(home):
            return True
        with suppress(OSError, ValueError):
            stamp, owners = json.loads(_receipt(file).read_bytes())
            if stamp == _stamp(file) and set(owners) & set(self._owners()):
                return True
        return self.data_ini is None and self._folder.holds_run and self._is_the_runs(file)

    def _is_the_runs(self, file: Path) -> bool:
        """Whether the run in the folder was to write the file, and began before it was written.

        This lets a run go on where the receipts are not at hand, as on another machine.
        """
        folder = self._folder
        if any(file == (folder / name).resolve() for name in folder.manifest["outputs"]):
            return True
        began = datetime.fromisoformat(folder.manifest["starts"][0]["date"]).timestamp()
        is_named = any(file in _stamps(path) for path in written_paths(read_recorded(folder)))
        return is_named and folder.has_checkpoint and file.stat().st_mtime >= began


def _named_files(document: Document) -> Iterator[str]:
    """The INI's own files, and each text in it that may name a file that is read."""
    yield from map(str, document.files)
    for values in document.plain().values():
        for key, value in values.items():
            if not _NAMING_KEYS.fullmatch(key.lower()) and not is_writing_key(key):
                yield from (str(x) for _, x in leaves(value) if isinstance(x, str | Path))


def _stamps(path: str) -> dict[Path, list[int]]:
    """The stamp of each file whose name is this path, with or without a suffix."""
    pattern = glob.escape(Path(path).name)
    files = [Path(path), *Path(path).parent.glob(f"{pattern}.*")] if not is_stream(path) else []
    return {file.resolve(): _stamp(file) for file in files if file.is_file()}


def _stamp(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]


def _receipt(file: Path) -> Path:
    return cache_folder("written") / digest(str(file))

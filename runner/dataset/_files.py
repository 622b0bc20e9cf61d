"""Series that are read by a reader: from files, from a pipe, or from lines that a caller gives."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from runner.dataset._series import InMemory, Series, behaviour_key, combined, picked
from runner.errors import Location, RunnerError, SettingError, did_you_mean
from runner.readers import (
    LineReader,
    ListedFiles,
    Reader,
    RecordReader,
    Table,
    at_line,
    line_blocks,
)
from runner.storage import digest, file_digest
from runner.writers import text_writer


def read_files(patterns: Sequence[str], reader: Reader) -> Series:
    """The series in the files that these paths or globs match."""
    paths = [path for pattern in patterns for path in matching_files(pattern)]
    if not paths:
        raise SettingError("the list of files is empty")
    if all(Path(path).is_file() for path in paths):
        return _InFiles(paths, reader)
    # A pipe can be read only once, so its examples are kept in memory.
    if isinstance(reader, LineReader):
        lines = list(reader.lines(paths))
        unsplit = None if reader.unsplit() is reader else lines
        label = paths[0] if len(paths) == 1 else None
        return InMemory(list(map(reader.parse, lines)), label, unsplit=unsplit)
    if isinstance(reader, RecordReader) and (exact := reader.unsplit()) is not reader:
        records = [(each, path, number) for path in paths for number, each in reader.records(path)]
        examples = [at_line(reader.parse, *each) for each in records]
        return InMemory(examples, unsplit=[at_line(exact.parse, *each) for each in records])
    return InMemory(list(reader(paths)))


class NumberedLines(list[str]):
    """Lines that know where they came from, so that messages can name the right file and line."""

    def __init__(self, lines: Iterable[str], first: int = 1, name: str | None = None) -> None:
        super().__init__(lines)
        self.first, self.name = first, name


def read_given_lines(lines: Sequence[str], reader: Reader, label: str) -> Series:
    """The series that `reader` makes of these lines. Messages call them `label`."""
    if isinstance(lines, str) or not all(isinstance(line, str) for line in lines):
        raise SettingError(f"{label} must be a list of strings, one for each example")
    first = 1
    if isinstance(lines, NumberedLines):
        first, label = lines.first, lines.name or label
    if isinstance(reader, LineReader | RecordReader):
        examples, exact = _parsed(lines, reader, label, first), reader.unsplit()
        unsplit = None if exact is reader else _parsed(lines, exact, label, first)
        return InMemory(examples, label, first, unsplit)
    # Any other reader takes only files, and suits only if it makes one example of each line.
    # A single line cannot show that: a reader of paragraphs would pass too. So it is given twice.
    given = [*lines, *lines] if len(lines) == 1 else lines
    hint = "name a file in the reader's format with --input SERIES=PATH, or give lists of tokens"
    with TemporaryDirectory() as folder:
        path = str(Path(folder, "input"))
        text_writer()(path, given)
        try:
            examples = list(reader([path])) if given else []
        except Exception as error:  # A user's code can raise anything.
            cause = error.diagnostics[0].message if isinstance(error, RunnerError) else repr(error)
            message = f"the reader of {label} cannot read plain lines: {cause.replace(path, label)}"
            raise SettingError(message, hint=hint) from error
    if len(examples) != len(given):
        message = f"the reader of {label} does not make one example of each plain line"
        raise SettingError(message, hint=hint)
    return InMemory(examples[: len(lines)], label, first)


def _parsed(
    lines: Sequence[str], reader: LineReader | RecordReader, label: str, first: int
) -> list[Any]:
    parse = reader.parse if isinstance(reader, LineReader) else reader.from_line
    return [at_line(parse, line, label, number) for number, line in enumerate(lines, first)]


class _InFiles(Series):
    """A series that stays in its files, and is read again for each pass."""

    def __init__(self, paths: list[str], reader: Reader) -> None:
        self._paths, self._reader = paths, reader
        self._folder = Path.cwd()
        self._stamps = list(map(_stamp, paths))
        self._digests = list(map(_digest, paths))
        self._counts: list[int] = []
        if isinstance(reader, LineReader):
            self._counts = [_count_lines(path, reader) for path in paths]
        elif isinstance(reader, RecordReader):
            self._counts = [_count_records(path, reader) for path in paths]
        self._length = sum(self._counts) if self._counts else sum(1 for _ in reader(list(paths)))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return iter(self._reader(self._unchanged_paths()))

    def pick(self, indices: Sequence[int]) -> list[Any]:
        if isinstance(reader := self._reader, RecordReader):
            records = (
                (record, path, number)
                for path in self._unchanged_paths()
                for number, record in reader.records(path)
            )
            return [at_line(reader.parse, *each) for each in picked(records, indices)]
        if not isinstance(self._reader, LineReader):
            return super().pick(indices)
        lines = picked(self._reader.lines(self._unchanged_paths()), indices)
        return list(map(self._reader.parse, lines))

    def unsplit(self) -> Series:
        if not isinstance(self._reader, LineReader | RecordReader):
            return self
        same_files = copy(self)
        same_files._reader = self._reader.unsplit()
        return same_files

    def files(self) -> list[str]:
        if Path.cwd() == self._folder:
            return list(self._paths)
        return [str(self._folder / path) for path in self._paths]

    def listed_files(self) -> list[str]:
        if not isinstance(reader := self._reader, ListedFiles):
            return []
        paths = self._unchanged_paths()
        return [str(reader.path_of(line)) for path in paths for _, line in reader.records(path)]

    def locate(self, index: int) -> Location | None:
        for path, count in zip(self.files(), self._counts, strict=False):
            if index < count and isinstance(self._reader, RecordReader):
                # Only messages need line numbers, so search for this one instead of storing all.
                found = next(islice(self._reader.records(path), index, None), None)
                return Location(path, found[0]) if found else None
            if index < count:
                return Location(path, index + 1)
            index -= count
        return None

    def fingerprint(self) -> str | None:
        return combined(self.content_hash(), behaviour_key(self._reader))

    def content_hash(self) -> str:
        return self._digests[0] if len(self._digests) == 1 else digest(*self._digests)

    def _unchanged_paths(self) -> list[str]:
        # A changed file would no longer match our length, the other series or the cache's key.
        paths = self.files()
        for number, path in enumerate(paths):
            if (stamp := _stamp(path)) != self._stamps[number]:
                if _digest(path) != self._digests[number]:
                    raise RunnerError(
                        f"{path} has changed since its dataset was loaded",
                        hint="data files are read as they are needed; leave them as they are",
                    )
                self._stamps[number] = stamp
        return paths


def series_of(table: Table, path: str, *options: Any) -> dict[str, Series]:
    """The table's columns as series. `options` are all that decided how it was read."""
    content = file_digest(path)
    return {
        name: _Column(cells, path, table.lines, content, digest(name, repr(options)))
        for name, cells in table.columns.items()
    }


class _Column(InMemory):
    """A column's cells. Text is trimmed, except for those who ask for it `unsplit`."""

    def __init__(
        self, cells: list[Any], path: str, lines: Sequence[int], content: str, options: str
    ) -> None:
        trimmed = [cell.strip() if isinstance(cell, str) else cell for cell in cells]
        super().__init__(trimmed)
        self._exact = trimmed if trimmed == cells else cells
        self._path, self._lines, self._content, self._options = path, lines, content, options
        self._folder = Path.cwd()

    def unsplit(self) -> Series:
        exact = copy(self)
        exact._examples, exact._options = self._exact, f"{self._options} exact"
        return exact

    def files(self) -> list[str]:
        return [self._path if Path.cwd() == self._folder else str(self._folder / self._path)]

    def locate(self, index: int) -> Location:
        return Location(self.files()[0], self._lines[index])

    def fingerprint(self) -> str:
        return digest(self._content, self._options)

    def content_hash(self) -> str:
        return self._content


def matching_files(pattern: str) -> list[str]:
    if os.path.exists(pattern):  # noqa: PTH110 - unlike Path's, it is False for an invalid name.
        if Path(pattern).is_dir():
            hint = f'name its files, as in "{Path(pattern, "*.txt")}"'
            raise SettingError(f"{pattern} is a folder, not a file", hint=hint)
        return [pattern]
    found = glob.glob(pattern)  # noqa: PTH207 - Path.glob takes no absolute pattern.
    if files := sorted(path for path in found if not Path(path).is_dir()):
        return files
    neighbours = glob.glob(str(Path(glob.escape(str(Path(pattern).parent)), "*")))  # noqa: PTH207
    raise SettingError(f"no file matches {pattern!r}", hint=did_you_mean(pattern, neighbours))


def _count_lines(path: str, reader: LineReader) -> int:
    if type(reader) is LineReader and reader.cache_key:
        # The built-in ways to parse accept every line, so there is nothing to check.
        return sum(map(len, line_blocks(path, reader.encoding)))
    count = 0
    for count, line in enumerate(reader.lines([path]), 1):
        at_line(reader.parse, line, path, count)
    return count


def _count_records(path: str, reader: RecordReader) -> int:
    count = 0
    for number, record in reader.records(path):
        at_line(reader.check, record, path, number)
        count += 1
    return count


def _stamp(path: str) -> tuple[int, int]:
    """The size and time of a file, which show cheaply that it may have changed."""
    try:
        status = Path(path).stat()
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}") from None
    return status.st_size, status.st_mtime_ns


def _digest(path: str) -> str:
    try:
        return file_digest(path)
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}") from None

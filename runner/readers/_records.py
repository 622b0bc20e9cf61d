"""Readers whose examples start at known lines, though not one at each."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

from runner.errors import DataError, SettingError

T = TypeVar("T")


class RecordReader:
    """Finds the records of a file, and makes an example of each.

    `parse`, `check` and `from_line` raise a ValueError, to which the file and line are added.
    """

    kind_description: ClassVar[str] = "a reader"

    def __call__(self, paths: list[str]) -> Iterator[Any]:
        for path in paths:
            for number, record in self.records(path):
                yield at_line(self.parse, record, path, number)

    def records(self, path: str) -> Iterator[tuple[int, Any]]:
        """Each record, after the number of its first line."""
        raise NotImplementedError

    def parse(self, record: Any) -> Any:
        """The example that a record stands for."""
        return record

    def check(self, record: Any) -> None:
        """As much of `parse` as is cheap enough to do whenever a dataset is loaded."""
        self.parse(record)

    def from_line(self, line: str) -> Any:
        """The example for a line of plain text, which is what a pipe or `predict` gives."""
        return self.parse(line)


def at_line(parse: Callable[[Any], T], record: Any, path: str, number: int) -> T:
    try:
        return parse(record)
    except ValueError as error:
        problem = error.problems[0] if isinstance(error, SettingError) else None
        message = f"cannot read line {number} of {path}: {problem.message if problem else error}"
        raise DataError(message, path, number, hint=problem.hint if problem else None) from error


def filled_lines(lines: Iterator[str]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, each after its number."""
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())

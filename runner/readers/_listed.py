"""Readers of list files, which name one file on each line."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import SettingError
from runner.readers._lines import read_lines
from runner.readers._records import RecordReader, filled_lines


@dataclass(frozen=True)
class ListedFiles(RecordReader):
    """It has no `cache_key`, since a list can stay the same while its files change."""

    prefix: str

    def records(self, path: str) -> Iterator[tuple[int, str]]:
        return filled_lines(read_lines(path))

    def path_of(self, record: str) -> Path:
        return Path(self.prefix, record.strip())

    def check(self, record: str) -> None:
        path = self.path_of(record)
        if not os.path.isfile(path):  # noqa: PTH113 - unlike Path's, it takes an overlong name.
            raise SettingError(
                f"there is no file {str(path)[:300]!r}",
                hint=f"each line is a path, which is joined to the reader's prefix {self.prefix!r}",
            )

    def parse(self, record: str) -> Any:
        self.check(record)
        path = self.path_of(record)
        try:
            return self.load(path)
        except SettingError:
            raise
        except Exception as error:  # Decoders raise all kinds of errors for a damaged file.
            reason = str(error).encode("unicode_escape").decode()
            raise SettingError(f"{str(path)!r} is unreadable: {reason}") from error

    def load(self, path: Path) -> Any:
        raise NotImplementedError

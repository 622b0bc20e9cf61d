"""Readers of one column of a CSV or TSV file."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Annotated

from runner.arguments import NonEmpty, PositiveInt
from runner.errors import DataError, SettingError, did_you_mean
from runner.readers._lines import check_encoding, excerpt, read_lines
from runner.readers._odd_rows import Row, example_rows
from runner.readers._records import RecordReader
from runner.readers._text import Reader

Column = PositiveInt | Annotated[str, NonEmpty()]

_DELIMITERS = {";": "semicolons", "\t": "tabs", ",": "commas", "|": "bars"}
_TITLE_ROWS = 10


def column_separated_reader(
    column: Column,
    delimiter: str = "\t",
    quotechar: str | None = None,
    encoding: str = "utf-8",
    tokenize: bool = True,
) -> Reader:
    """One column of a table. An empty cell is an empty example.

    Args:
        column: A name in the header row, or the number, from 1, in a file with no header.
        delimiter: The character between two cells.
        quotechar: Encloses cells that hold a delimiter or a line break. None: nothing does.
        encoding: The text encoding of the files.
        tokenize: Whether a cell is split at whitespace, or kept as one string.
    """
    check_encoding(encoding)
    for argument, character in ("delimiter", delimiter), ("quotechar", quotechar):
        if character is not None and (len(character) != 1 or character in "\r\n"):
            message = f"{argument} must be one character within a line, not {excerpt(character)}"
            raise SettingError(message, argument)
    if quotechar in (delimiter, " "):
        raise SettingError("quotechar cannot be the delimiter or a space", "quotechar")
    if isinstance(column, int) and column < 1:
        raise SettingError("columns are numbered from 1", "column")
    return _ColumnReader(column, delimiter, quotechar, encoding, tokenize)


def csv_reader(
    column: Column, delimiter: str = ",", encoding: str = "utf-8", tokenize: bool = True
) -> Reader:
    """One column of a CSV file, whose cells may be in double quotes.

    Args:
        column: A name in the header row, or the number, from 1, in a file with no header.
        delimiter: The character between two cells.
        encoding: The text encoding of the files.
        tokenize: Whether a cell is split at whitespace, or kept as one string.
    """
    return column_separated_reader(column, delimiter, '"', encoding, tokenize)


def tsv_reader(
    column: Column, quotechar: str | None = None, encoding: str = "utf-8", tokenize: bool = True
) -> Reader:
    """One column of a tab-separated file.

    Args:
        column: A name in the header row, or the number, from 1, in a file with no header.
        quotechar: Encloses cells, as in a spreadsheet's export. By default quotes are text.
        encoding: The text encoding of the files.
        tokenize: Whether a cell is split at whitespace, or kept as one string.
    """
    return column_separated_reader(column, "\t", quotechar, encoding, tokenize)


@dataclass(frozen=True)
class _ColumnReader(RecordReader):
    column: int | str
    delimiter: str
    quotechar: str | None
    encoding: str
    tokenize: bool

    @property
    def cache_key(self) -> str:
        return repr(self)

    def parse(self, record: str) -> str | list[str]:
        return record.split() if self.tokenize else record.strip()

    def from_line(self, line: str) -> str | list[str]:
        cells = [cell.strip('"') for cell in line.split(self.delimiter)]
        # A sentence may have commas too, but then it also has spaces.
        has_names = self.delimiter == "\t" or not any(" " in cell for cell in cells)
        if len(cells) > 1 and self.column in cells and has_names and self.delimiter != " ":
            message = "it is the header of a table, where plain text is expected"
            raise SettingError(message, hint="name a table with --input SERIES=PATH")
        return self.parse(line)

    def records(self, path: str) -> Iterator[tuple[int, str]]:
        rows = self._rows(path)
        if (first := next(rows, None)) is None:
            return
        header = None
        if isinstance(self.column, str):
            header = first[1]
            place = self._place_in_header(path, first, rows)
            least = max(index for index, name in enumerate(header, 1) if name.strip())
        else:
            place, least, rows = self.column - 1, self.column, chain([first], rows)
        rows = self._fitting(path, rows, first, header, least)
        for number, cells in example_rows(path, rows, place, has_header=header is not None):
            yield number, cells[place]

    def _fitting(
        self, path: str, rows: Iterator[Row], first: Row, header: list[str] | None, least: int
    ) -> Iterator[Row]:
        width = len(first[1])
        for number, cells in rows:
            if len(cells) < least or "".join(cells[width:]).strip():
                raise self._misfit(path, (number, cells), first)
            if cells == header and least > 1:
                hint = "remove it; to join tables, give the dataset a list of their files"
                raise DataError(
                    f"line {number} of {path} repeats the header", path, number, hint=hint
                )
            yield number, cells

    def _rows(self, path: str) -> Iterator[Row]:
        last_line = ""

        def lines() -> Iterator[str]:
            nonlocal last_line
            for last_line in read_lines(path, self.encoding):
                yield f"{last_line}\n"

        rows = csv.reader(
            lines(),
            delimiter=self.delimiter,
            quotechar=self.quotechar,
            quoting=csv.QUOTE_MINIMAL if self.quotechar else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        number, width = 1, 0
        blank_rows: list[tuple[int, int]] = []  # The line and the number of cells of each.
        try:
            for cells in rows:
                names_delimiter = number == 1 and re.fullmatch("sep=.?", "".join(cells))  # Excel's.
                is_quoted = self.quotechar is not None and self.quotechar in last_line
                is_empty_example = is_quoted and len(cells) == (width or 1)
                if ("".join(cells).strip() or is_empty_example) and not names_delimiter:
                    width = width or len(cells)
                    # A row of empty cells is saved as bare delimiters, or in a table of one column
                    # as a blank line. Skipping it would shift the outputs of the later rows.
                    yield from ((line, [""] * width) for line, size in blank_rows if size == width)
                    blank_rows = []
                    yield number, cells
                elif width or (isinstance(self.column, int) and not names_delimiter):
                    blank_rows.append((number, len(cells) or 1))
                number = rows.line_num + 1
        except csv.Error as error:
            line = next(islice(read_lines(path, self.encoding), number - 1, None))
            hint = self._delimiter_hint(line) if f'"{self.delimiter}' not in line else None
            raise DataError(
                f"cannot read the row at line {number} of {path}: {str(error).partition(' - ')[0]}",
                path,
                number,
                hint=hint
                or "a quoted cell must end in a quote, and a quote inside it is written twice",
            ) from None

    def _place_in_header(self, path: str, header: Row, rest: Iterator[Row]) -> int:
        number, names = header[0], [name.strip() for name in header[1]]
        column = str(self.column)
        if names.count(column) == 1:
            return names.index(column)
        if column in names:
            message = f"{path} has {names.count(column)} columns named {column!r}"
            raise DataError(message, path, number, hint="give each column its own name")
        hint = self._delimiter_hint(names[0]) if len(names) == 1 else None
        if f'"{column}"' in names:
            hint = "its cells are in quotes: give the reader quotechar='\"'"
        hint = hint or did_you_mean(column, filter(str.isprintable, names))
        later = (line for line, cells in islice(rest, _TITLE_ROWS) if column in cells)
        if hint is None and (line := next(later, None)):
            hint = f"the header seems to be line {line}: remove the lines above it"
        shown = ", ".join(map(excerpt, names[:12])) + (", ..." if len(names) > 12 else "")
        raise DataError(
            f"{path} has no column {column!r}; its first row has {shown}",
            path,
            number,
            hint=hint or "if the file has no header, give the column's number, from 1",
        )

    def _misfit(self, path: str, row: Row, first: Row) -> DataError:
        (number, cells), width = row, len(first[1])
        message = f"the row at line {number} of {path} has {len(cells)} column(s), and "
        message += (
            f"line {first[0]} has {width}" if len(cells) != width else f"no column {self.column}"
        )
        hint = self._delimiter_hint(first[1][0]) if width == 1 else None
        if hint is None and len(cells) != width:
            hint = "a cell with a delimiter or a line break in it must be in quotes"
            hint += "" if self.quotechar else ", and the reader needs that `quotechar`"
        return DataError(message, path, number, hint=hint)

    def _delimiter_hint(self, line: str) -> str | None:
        others = [each for each in _DELIMITERS if each != self.delimiter and each in line]
        if not others:
            return None
        found = max(others, key=line.count)
        fix = (
            "readers.tsv_reader"
            if found == "\t"
            else f'readers.csv_reader with delimiter="{found}"'
        )
        return f"its columns seem to be separated by {_DELIMITERS[found]}: use {fix}"

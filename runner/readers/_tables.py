"""Readers of one column of a CSV or TSV file.

Spreadsheets often have rows that are not examples, such as units or a total. The second half of
this module recognises those, so that they are reported instead of being trained on.
"""

import csv
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from typing import Annotated

from runner.arguments import NonEmpty, PositiveInt
from runner.errors import DataError, SettingError, did_you_mean
from runner.readers._cells import NO_NUMBER
from runner.readers._lines import Reader, RecordReader, check_encoding, excerpt, read_lines

# The number of a row's first line, and its cells.
Row = tuple[int, list[str]]

# This many rows are used to tell which columns are numeric, and whether the file is a table.
_SAMPLE_ROWS = 500
# To find a total row, this many other columns are summed too. More would slow a wide table down.
_OTHER_SUMS = 4
_SUMMARY = re.compile(
    r"(grand |sub-? ?)?(totals?|sum|average|mean)([\W\d]*| (of|for|all)\b.{0,20})|.{1,30} total",
    re.IGNORECASE,
)

Column = PositiveInt | Annotated[str, NonEmpty()]

_DELIMITERS = {";": "semicolons", "\t": "tabs", ",": "commas", "|": "bars"}
# If the first row lacks the column, this many more are searched for the real header.
TITLE_ROWS = 10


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
    return _ColumnReader(delimiter, quotechar, encoding, column, tokenize)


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
class Dialect:
    """How a table is written. It reads the rows, and checks the shape of each."""

    delimiter: str
    quotechar: str | None
    encoding: str

    def rows_that_fit(
        self, path: str, rows: Iterator[Row], first: Row, header: list[str] | None, least: int
    ) -> Iterator[Row]:
        width = len(first[1])
        for number, cells in rows:
            if len(cells) < least or "".join(cells[width:]).strip():
                raise self._width_error(path, (number, cells), first, least)
            if cells == header and least > 1:
                hint = "remove it; to join tables, give the dataset a list of their files"
                raise DataError(
                    f"line {number} of {path} repeats the header", path, number, hint=hint
                )
            yield number, cells

    def rows(self, path: str, has_header: bool) -> Iterator[Row]:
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
                # Excel may start a file with a line such as "sep=;".
                names_delimiter = number == 1 and re.fullmatch("sep=.?", "".join(cells))
                is_quoted = self.quotechar is not None and self.quotechar in last_line
                is_empty_example = is_quoted and len(cells) == (width or 1)
                if ("".join(cells).strip() or is_empty_example) and not names_delimiter:
                    width = width or len(cells)
                    # A row of empty cells is saved as bare delimiters, or in a table of one column
                    # as a blank line. Skipping it would shift the outputs of the later rows.
                    yield from ((line, [""] * width) for line, size in blank_rows if size == width)
                    blank_rows = []
                    yield number, cells
                elif width or not (has_header or names_delimiter):
                    blank_rows.append((number, len(cells) or 1))
                number = rows.line_num + 1
        except csv.Error as error:
            line = next(islice(read_lines(path, self.encoding), number - 1, None))
            hint = self.delimiter_hint(line) if f'"{self.delimiter}' not in line else None
            raise DataError(
                f"cannot read the row at line {number} of {path}: {str(error).partition(' - ')[0]}",
                path,
                number,
                hint=hint
                or "a quoted cell must end in a quote, and a quote inside it is written twice",
            ) from None

    def _width_error(self, path: str, row: Row, first: Row, least: int) -> DataError:
        (number, cells), width = row, len(first[1])
        message = f"the row at line {number} of {path} has {len(cells)} column(s), and "
        message += f"line {first[0]} has {width}" if len(cells) != width else f"no column {least}"
        hint = self.delimiter_hint(first[1][0]) if width == 1 else None
        if hint is None and len(cells) != width:
            hint = "a cell with a delimiter or a line break in it must be in quotes"
            hint += "" if self.quotechar else ", and the reader needs that `quotechar`"
        return DataError(message, path, number, hint=hint)

    def delimiter_hint(self, line: str) -> str | None:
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


@dataclass(frozen=True)
class _ColumnReader(Dialect, RecordReader):
    """Reads one column of a table."""

    column: int | str
    tokenize: bool
    is_exact: bool = False

    cache_key = property(repr)

    def parse(self, record: str) -> str | list[str]:
        if self.is_exact:
            return record
        return record.split() if self.tokenize else record.strip()

    def unsplit(self) -> RecordReader:
        return replace(self, is_exact=True)

    def from_line(self, line: str) -> str | list[str]:
        cells = [cell.strip('"') for cell in line.split(self.delimiter)]
        # Tell a piped header from a sentence with commas: only the sentence has spaces.
        has_names = self.delimiter == "\t" or not any(" " in cell for cell in cells)
        if len(cells) > 1 and self.column in cells and has_names and self.delimiter != " ":
            message = "it is the header of a table, where plain text is expected"
            raise SettingError(message, hint="name a table with --input SERIES=PATH")
        return self.parse(line)

    def records(self, path: str) -> Iterator[tuple[int, str]]:
        rows = self.rows(path, has_header=isinstance(self.column, str))
        if (first := next(rows, None)) is None:
            return
        header = None
        if isinstance(self.column, str):
            header = first[1]
            place = self._place_in_header(path, first, rows)
            least = max(index for index, name in enumerate(header, 1) if name.strip())
        else:
            place, least, rows = self.column - 1, self.column, chain([first], rows)
        rows = self.rows_that_fit(path, rows, first, header, least)
        for number, cells in example_rows(path, rows, place, has_header=header is not None):
            yield number, cells[place]

    def _place_in_header(self, path: str, header: Row, rest: Iterator[Row]) -> int:
        number, names = header[0], [name.strip() for name in header[1]]
        column = str(self.column)
        if names.count(column) == 1:
            return names.index(column)
        if column in names:
            message = f"{path} has {names.count(column)} columns named {column!r}"
            raise DataError(message, path, number, hint="give each column its own name")
        hint = self.delimiter_hint(names[0]) if len(names) == 1 else None
        if f'"{column}"' in names:
            hint = "its cells are in quotes: give the reader quotechar='\"'"
        hint = hint or did_you_mean(column, filter(str.isprintable, names))
        later = (line for line, cells in islice(rest, TITLE_ROWS) if column in cells)
        if hint is None and (line := next(later, None)):
            hint = f"the header seems to be line {line}: remove the lines above it"
        shown = ", ".join(map(excerpt, names[:12])) + (", ..." if len(names) > 12 else "")
        raise DataError(
            f"{path} has no column {column!r}; its first row has {shown}",
            path,
            number,
            hint=hint or "if the file has no header, give the column's number, from 1",
        )


def example_rows(path: str, rows: Iterator[Row], place: int, has_header: bool) -> Iterator[Row]:
    """Pass the rows on. Raise for a row of units or totals, or if each row is just one token."""
    first_rows = list(islice(rows, _SAMPLE_ROWS))
    sample = [row for row in first_rows if any(row[1])]  # Empty rows tell us nothing.
    _refuse_sentences(path, sample)
    numeric = numeric_columns(sample[1:-1] if len(sample) > 3 else sample[1:])
    if len(sample) > 3:
        _refuse_units(path, sample[0], numeric, has_header)
    others = [column for column in numeric if column != place][-_OTHER_SUMS:]
    sums = [_ColumnSum(column) for column in numeric if column == place or column in others]
    if not sums:
        yield from chain(first_rows, rows)
        return
    for row, following in pairwise(chain(first_rows, rows, [None])):
        assert row is not None
        for running in sums:
            if (value := _number(_cell(row, running.column))) is None:
                continue
            if running.is_total(value):
                _refuse_total(path, row, running, sample, is_last=following is None)
            elif following is None and running.is_summary(value) and _is_labelled(row, sample):
                raise _total_error(path, row, running.column, "summarises the rows above it")
            running.add(value)
        yield row


@dataclass
class _ColumnSum:
    """The running sum of one column, against which each new number is compared."""

    column: int
    total: float = 0.0
    count: int = 0
    nonzero: int = 0
    largest: float = 0.0

    def add(self, value: float) -> None:
        self.total += value
        self.count += 1
        self.nonzero += value != 0
        self.largest = max(self.largest, abs(value))

    def is_total(self, value: float) -> bool:
        # A spreadsheet sums the numbers before it rounds them for export.
        return abs(value) > self.largest > 0 and math.isclose(value, self.total, rel_tol=2e-3)

    def is_summary(self, value: float) -> bool:
        """Whether it could be their mean, or a total that counts other rows too."""
        if self.count < 2:
            return False
        is_mean = math.isclose(value, self.total / self.count, rel_tol=1e-2)
        return is_mean or abs(value) > self.largest


def _refuse_total(
    path: str, row: Row, running: _ColumnSum, sample: list[Row], is_last: bool
) -> None:
    # Among a few small numbers, such as 1, 2 and 3, one may be the sum of the others by chance.
    # So a total row must also have a label, or be the last of enough rows.
    if running.nonzero < 2:
        return
    has_gap = any(
        not cell.strip() and all(_cell(other, column) for other in sample if other is not row)
        for column, cell in enumerate(row[1])
    )
    if _is_labelled(row, sample) or (is_last and running.nonzero >= (3 if has_gap else 8)):
        raise _total_error(path, row, running.column, "is the sum of the rows above it")


def _is_labelled(row: Row, sample: list[Row]) -> bool:
    """Whether it has a word such as "Total", in a column where such words are not the rule."""
    for column, cell in enumerate(row[1]):
        if _SUMMARY.fullmatch(cell.strip()):
            earlier = [_cell(other, column) for other in sample if other[0] < row[0]]
            if not any(map(_SUMMARY.fullmatch, earlier)):
                return True
    return False


def _total_error(path: str, row: Row, column: int, fault: str) -> DataError:
    return DataError(
        f"line {row[0]} of {path} seems to be a total row: "
        f"its {excerpt(_cell(row, column))} {fault}",
        path,
        row[0],
        hint="remove it, or it would be an example; if it is one, move it to the top",
    )


def _refuse_units(path: str, first: Row, numeric: list[int], has_header: bool) -> None:
    cells = [_cell(first, column) for column in numeric]
    words = [cell for cell in cells if not NO_NUMBER.fullmatch(cell)]
    # A cell such as "<5" or "12kg" is a faulty number, and "1/s" or "m2" a unit.
    if not words or any(
        _number(each) is not None or re.match(r"[<>~]?\d+[^\d/]", each) for each in words
    ):
        return
    what = "a row of units or a second header" if has_header else "a header"
    raise DataError(
        f"line {first[0]} of {path} seems to be {what}: "
        f"it has {excerpt(words[0])} where the rows below have numbers",
        path,
        first[0],
        hint="remove it" if has_header else "give the column's name, not its number",
    )


def _refuse_sentences(path: str, sample: list[Row]) -> None:
    gaps = [above + 1 for (above, _), (below, _) in pairwise(sample) if below > above + 1]
    # A blank line after every row only spaces the table out.
    if not 2 <= len(gaps) <= 0.7 * (len(sample) - 1):
        return
    cells = [cell for _, row in sample for cell in row]
    if any("\n" in cell for cell in cells):
        return  # The gaps between the rows' lines are cells that span several lines.
    if all(len(cell.split()) <= 1 for cell in cells) and any(map(str.isalpha, cells)):
        raise DataError(
            f"{path} seems to hold sentences, with one token on each row and a blank line after "
            "each sentence, and this reader would make an example of each token",
            path,
            gaps[0],
            hint="read it with readers.conll_reader; if each row is an example, remove the blank "
            "lines",
        )


def numeric_columns(rows: list[Row]) -> list[int]:
    """The columns that have only numbers and marks for a missing value."""
    if not rows:
        return []
    numeric = []
    for column in range(len(rows[0][1])):
        cells = (_cell(row, column) for row in rows)
        numbers = (_number(cell) is not None for cell in cells if not NO_NUMBER.fullmatch(cell))
        if next(numbers, False) and all(numbers):
            numeric.append(column)
    return numeric


def _cell(row: Row, column: int) -> str:
    return row[1][column].strip() if column < len(row[1]) else ""


def _number(cell: str) -> float | None:
    """The number in a cell, which may have a currency, thousands separators or a decimal comma."""
    try:
        value = float(cell)
    except ValueError:
        plain = re.sub(r"[$\u20ac\u00a3%]|,(?=\d{3}\b)", "", cell).replace(",", ".")
        try:
            value = float(plain)
        except ValueError:
            return None
    return value if math.isfinite(value) else None

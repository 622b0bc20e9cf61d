"""Rows of a table that fit its columns, and still are no examples."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise

from runner.errors import DataError
from runner.readers._lines import excerpt

Row = tuple[int, list[str]]

# The kind of a table and of its columns is judged from this many rows.
_SAMPLE_ROWS = 500
# Besides the column that is read, this many are summed. More would slow a wide table down.
_OTHER_SUMS = 4
_NO_VALUE = re.compile(r"|[-?.\u2013\u2014]+|#?n/?a|nan|null|none|missing|[-+]?inf", re.IGNORECASE)
_SUMMARY = re.compile(
    r"(grand |sub-? ?)?(totals?|sum|average|mean)([\W\d]*| (of|for|all)\b.{0,20})|.{1,30} total",
    re.IGNORECASE,
)


def example_rows(path: str, rows: Iterator[Row], place: int, has_header: bool) -> Iterator[Row]:
    """The same rows. One of units or of totals is an error, and so are sentences set in rows."""
    first_rows = list(islice(rows, _SAMPLE_ROWS))
    sample = [row for row in first_rows if any(row[1])]  # An empty row says nothing of the others.
    _refuse_sentences(path, sample)
    numeric = _numeric_columns(sample[1:-1] if len(sample) > 3 else sample[1:])
    if len(sample) > 3:
        _refuse_units(path, sample[0], numeric, has_header)
    others = [column for column in numeric if column != place][-_OTHER_SUMS:]
    sums = [_Sum(column) for column in numeric if column == place or column in others]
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
class _Sum:
    """The numbers of one column so far."""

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


def _refuse_total(path: str, row: Row, running: _Sum, sample: list[Row], is_last: bool) -> None:
    """Among a few small numbers, such as 1, 2 and 3, one may be the sum of the others by chance."""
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
    words = [cell for cell in cells if not _NO_VALUE.fullmatch(cell)]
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
        hint="remove it" if has_header else "give the reader the column's name, not its number",
    )


def _refuse_sentences(path: str, sample: list[Row]) -> None:
    gaps = [above + 1 for (above, _), (below, _) in pairwise(sample) if below > above + 1]
    # A blank line after every row only spaces the table out.
    if not 2 <= len(gaps) <= 0.7 * (len(sample) - 1):
        return
    cells = [cell for _, row in sample for cell in row]
    if all(len(cell.split()) <= 1 for cell in cells) and any(map(str.isalpha, cells)):
        raise DataError(
            f"{path} seems to hold sentences, with one token on each row and a blank line after "
            "each sentence, and this reader would make an example of each token",
            path,
            gaps[0],
            hint="read it with readers.conll_reader; if each row is an example, remove the blank "
            "lines",
        )


def _numeric_columns(rows: list[Row]) -> list[int]:
    """Those that have numbers, and nothing else but marks for a missing one."""
    numeric = []
    for column in range(len(rows[0][1]) if rows else 0):
        cells = (_cell(row, column) for row in rows)
        numbers = (_number(cell) is not None for cell in cells if not _NO_VALUE.fullmatch(cell))
        if next(numbers, False) and all(numbers):
            numeric.append(column)
    return numeric


def _cell(row: Row, column: int) -> str:
    return row[1][column].strip() if column < len(row[1]) else ""


def _number(cell: str) -> float | None:
    """A spreadsheet may add a currency and separators of thousands, or use a decimal comma."""
    try:
        value = float(cell)
    except ValueError:
        plain = re.sub(r"[$\u20ac\u00a3%]|,(?=\d{3}\b)", "", cell).replace(",", ".")
        try:
            value = float(plain)
        except ValueError:
            return None
    return value if math.isfinite(value) else None

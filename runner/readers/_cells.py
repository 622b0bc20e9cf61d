"""What a cell of a table means: a number, however it is written, or a missing value."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time
from decimal import Decimal
from numbers import Real
from typing import Any

from runner.errors import DataError
from runner.readers._lines import excerpt

# These mean "missing" in any column. More do among numbers, where "None" cannot be a category.
MISSING = re.compile(r"|\?|#?n/?a|<na>|nan|nat|null", re.IGNORECASE)
NO_NUMBER = re.compile(
    rf"{MISSING.pattern}|[-?.\u2013\u2014]+|none|missing|[-+]?inf|#[a-z/0]+[!?]", re.IGNORECASE
)

_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WHOLE = re.compile(r"([-+]?\d+)\.0*")
_CURRENCY = r"[$\u20ac\u00a3\u00a5]"
_FORMATTED = re.compile(
    rf"(?P<sign>[-+\u2212]?){_CURRENCY}?\s?(?P<digits>[-+]?[\d.,][\d.,\s'\u2019]*?)"
    rf"(?P<exponent>[eE][-+]?\d{{1,3}})?\s?(?:(?P<percent>%)|{_CURRENCY})?"
)
_ACCOUNTANTS_MINUS = re.compile(r"^\((.+)\)$|^(.+)-$")
# The digits of a number, by its decimal mark. Thousands may be set apart in several ways.
_DIGITS = {
    mark: re.compile(
        rf"[-+]?(\d+|[1-9]\d{{0,2}}([{other}\s'\u2019]\d{{3}})+|(?=[{mark}]\d))"
        rf"([{mark}]\d*)?"
    )
    for mark, other in (".,", ",.")
}
_ITEM = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|-?\d[\d.]*""")
_LIST = re.compile(rf"\[\s*+(?:(?>{_ITEM.pattern}),?\s*+)*+\]")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_LONGEST_NUMBER = 64
_SECONDS_A_DAY = 86_400


def cell_text(value: Any) -> Any:
    """A single value as a CSV file would have it. Lists and dicts stay as they are."""
    if isinstance(value, str | list | tuple | dict):
        return value
    if isinstance(value, date | time):
        return "" if value != value else value.isoformat()  # pandas has a date that is NaN.
    if getattr(value, "ndim", 0):
        return value
    text = "" if value is None else str(value)
    return "" if MISSING.fullmatch(text) else plain_number(text)


def written_list(cell: Any) -> list[str] | None:
    """The items of a list that Python, NumPy or JSON wrote into a cell, as in ['a', 'b']."""
    if not isinstance(cell, str) or not _LIST.fullmatch(cell.strip()):
        return None
    # Each item is read alone: NumPy writes no commas, and Python would then join the strings.
    try:
        return [_unquoted(item) for item in _ITEM.findall(cell)]
    except (SyntaxError, ValueError):
        return None


def _unquoted(item: str) -> str:
    if item[0] not in "'\"":
        return plain_number(item)
    if "\\" not in item:
        return item[1:-1]
    with suppress(ValueError):
        return str(json.loads(item))
    with warnings.catch_warnings(action="ignore"):  # Of an unknown escape, which stays as it is.
        return str(ast.literal_eval(item))


def is_missing(example: Any) -> bool:
    """Whether a cell is empty. An empty list is not, since it may say that no label applies."""
    return isinstance(text := cell_text(example), str) and not text.strip()


def plain_number(text: str) -> str:
    """pandas writes 1 as 1.0 once a column has a gap. Any other text stays as it is."""
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def as_number(cell: Any) -> float | None:
    """NaN for a missing value, and None for what is no number. An ISO date counts its days."""
    if isinstance(cell, str) and _PLAIN.fullmatch(cell):  # Nearly all cells take this short way.
        return float(cell)
    if isinstance(cell, Real):
        return float(cell) if math.isfinite(cell) else math.nan
    if not isinstance(text := cell_text(cell), str):
        is_one_token = isinstance(cell, list) and len(cell) <= 1
        return as_number(cell[0] if cell else "") if is_one_token else None
    if _PLAIN.fullmatch(text := text.strip()):
        return float(text)
    if NO_NUMBER.fullmatch(text):
        return math.nan
    if _DATE.match(text):
        with suppress(ValueError):
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / _SECONDS_A_DAY
    return None


def with_plain_numbers(
    columns: Mapping[str, list[Any]], decimal: str | None, path: str, lines: Sequence[int]
) -> dict[str, list[Any]]:
    """The columns, with those that hold only numbers and gaps written as Python writes them.

    A column's own cells decide its decimal mark. Where they could have either, as 1,234 could,
    `decimal` does, or else the other columns.
    """
    numerals = {name: found for name, cells in columns.items() if (found := _numerals(cells))}
    marks = {name: _possible_marks(found) for name, found in numerals.items()}
    certain = {each for each in marks.values() if len(each) == 1}
    usual = decimal or (certain.pop() if len(certain) == 1 else None)
    plain = dict(columns)
    for name, found in numerals.items():
        if not marks[name]:
            continue  # It holds lists or versions, such as 1,2,3.
        mark = marks[name] if len(marks[name]) == 1 else usual
        if mark is None and (unclear := next((each for each in found if "," in each), None)):
            line = lines[columns[name].index(unclear)]
            raise DataError(
                f"line {line} of {path} has {excerpt(unclear)} in column {name!r}, "
                "where the comma may mark decimals or thousands",
                path,
                line,
                hint='say which with decimal="," or decimal="."',
            )
        rewritten = {cell: _rewritten(match, mark or ".") for cell, match in found.items()}
        plain[name] = [rewritten.get(cell, "") for cell in columns[name]]
    return plain


def _numerals(cells: list[Any]) -> dict[str, re.Match[str]]:
    """Each distinct number of a column, or none if the column has anything else but gaps."""
    found = {}
    for cell in cells:
        if not isinstance(cell, str) or len(cell) > _LONGEST_NUMBER:
            return {}
        if cell not in found and not NO_NUMBER.fullmatch(cell.strip()):
            if not (match := _FORMATTED.fullmatch(_ACCOUNTANTS_MINUS.sub(r"-\1\2", cell.strip()))):
                return {}
            found[cell] = match
    # In a column of labels, such as 0, 1 and "none", a word may be a class of its own.
    is_mostly_words = len(found) < 3 and any(
        cell not in found and not MISSING.fullmatch(cell.strip()) for cell in set(cells)
    )
    return {} if is_mostly_words else found


def _possible_marks(numerals: Mapping[str, re.Match[str]]) -> str:
    return "".join(
        mark
        for mark, form in _DIGITS.items()
        if all(form.fullmatch(each["digits"]) for each in numerals.values())
    )


def _rewritten(match: re.Match[str], mark: str) -> str:
    digits = re.sub(rf"[^-\d{mark}]", "", match["digits"]).replace(mark, ".")
    text = match["sign"].replace("\u2212", "-") + digits + (match["exponent"] or "")
    if match["percent"] and _PLAIN.fullmatch(text):
        text = f"{Decimal(text).scaleb(-2).normalize():f}"
    return plain_number(text)

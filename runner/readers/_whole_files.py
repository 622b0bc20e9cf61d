"""Reads all the columns of a file at once, after working out its format, delimiter and header."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from dataclasses import field as attribute
from itertools import chain, islice
from pathlib import Path
from statistics import median
from typing import Any, Literal, NamedTuple

from runner.errors import DataError, SettingError, require
from runner.readers._cells import NO_NUMBER, as_number, cell_text, with_plain_numbers, written_list
from runner.readers._json import TURN_FIELDS, conversation_reader, json_objects
from runner.readers._lines import RecordReader, excerpt, read_lines, text_blocks
from runner.readers._structured import (
    CONLLU_COLUMNS,
    Sentence,
    conll_groups,
    conll_sentences,
    conllu_sentences,
)
from runner.readers._tables import TITLE_ROWS, Dialect, Row, example_rows, numeric_columns

Format = Literal["csv", "json", "parquet", "conllu", "conll", "lines"]

_BY_SUFFIX: dict[str, Format] = {
    **dict.fromkeys([".csv", ".tsv", ".tab"], "csv"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".conll", ".iob", ".iob2", ".bio"], "conll"),
    ".conllu": "conllu",
}
# In order of preference, since a table with semicolons may have a decimal comma in each row.
_DELIMITERS = "\t;,|"
_SAMPLE_LINES = 500
_ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
# JSON objects whose keys are all different would make a table that is nearly all gaps.
_MOST_FIELDS = 10_000


class Table(NamedTuple):
    """A file's columns by name, and the line on which each row begins."""

    columns: dict[str, list[Any]]
    lines: Sequence[int]
    has_header: bool = True


def format_of_name(path: str) -> Format | None:
    return _BY_SUFFIX.get(_suffix(path))


@dataclass(frozen=True)
class FileReader:
    """The options of `dataset.from_file` that say how a file is read. None means "look"."""

    format: Format | None = None
    columns: Sequence[str] | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8"
    lists: Mapping[str, str] = attribute(default_factory=dict)
    replacements: Mapping[str, Mapping[str, str]] = attribute(default_factory=dict)
    field: str | None = None

    def read(self, path: str, inputs: Collection[str] = (), targets: Collection[str] = ()) -> Table:
        """A trained model names its `inputs` and `targets`. A new file may lack the latter."""
        if Path(path).exists() and not Path(path).is_file():
            hint = "its start is read twice, so save a pipe to a file first"
            raise SettingError(f"{path} is not a regular file", hint=hint)
        kind = self.format or _format_of(path, self.encoding)
        if kind == "conllu":
            table = _of_sentences(conllu_sentences(path, self.encoding), CONLLU_COLUMNS)
        elif kind == "conll":
            table = _of_sentences(conll_sentences(path, self.encoding))
        elif kind == "json":
            table = _of_objects(json_objects(path, self.encoding, self.field), path)
        elif kind == "parquet":
            table = _of_parquet(path)
        elif kind == "lines":
            lines = list(read_lines(path, self.encoding))
            table = _of_lines(lines, () if self.format else inputs)
        else:
            table = self._of_rows(path, {*inputs, *targets})
        columns = self._renamed(table, path, inputs, targets)
        for name in columns.keys() & self.replacements.keys():
            columns[name] = [replaced(cell, self.replacements[name]) for cell in columns[name]]
        for name in columns.keys() & self.lists.keys():
            columns[name] = [self._items(name, cell) for cell in columns[name]]
        return table._replace(columns=with_plain_numbers(columns, self.decimal, path, table.lines))

    def column(self, name: str) -> RecordReader:
        """The reader of one series, for `runner run --input` and for plain lines."""
        return _OneColumn(self, name)

    def _items(self, name: str, cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        return replaced(items_of(cell, self.lists[name]), self.replacements.get(name, {}))

    def _of_rows(self, path: str, known: set[str]) -> Table:
        delimiter = self.delimiter or _delimiter_of(path, self.encoding)
        is_quoted = delimiter != "\t" or _has_quoted_cells(path, self.encoding)
        dialect = Dialect(delimiter, '"' if is_quoted else None, self.encoding)
        rows = dialect.rows(path, has_header=self.header is not False)
        if not (sample := list(islice(rows, _SAMPLE_LINES))):
            return Table({}, [])
        start = self._header_place(sample, {*known, *(self.columns or ())})
        first = sample[start or 0]
        header = None if start is None else first[1]
        # Spreadsheets may save empty columns after the last one.
        width = _filled_width(header) if header else len(first[1])
        later = chain(sample[0 if start is None else start + 1 :], rows)
        body = dialect.rows_that_fit(path, later, first, header, width)
        lines: list[int] = []
        columns: list[list[str]] = [[] for _ in first[1]]
        shared: dict[str, str] = {}  # Most cells repeat others, and need no memory of their own.
        for number, cells in example_rows(path, body, width - 1, has_header=header is not None):
            lines.append(number)
            for column, cell in zip(
                columns, cells + [""] * (len(columns) - len(cells)), strict=False
            ):
                column.append(shared.setdefault(cell, cell))
        while len(columns) > (width if header else 1) and not "".join(columns[-1]).strip():
            columns.pop()
        names = _names(first, path) if header else _numbers(len(columns))
        return Table(dict(zip(names, columns, strict=False)), lines, header is not None)

    def _header_place(self, sample: list[Row], known: set[str]) -> int | None:
        """Which row is the header, if any. Those above it are a title."""
        if self.header is False:
            return None
        names = {name for name in known if not name.isdecimal()}
        width = Counter(_filled_width(cells) for _, cells in sample).most_common(1)[0][0]
        for place, (_, cells) in enumerate(sample[:TITLE_ROWS]):
            is_named = bool(names & set(map(str.strip, cells)))
            # A header that pandas wrote may be as short as a title, but begins with an empty cell.
            is_title = _filled_width(cells) <= width // 2 and cells[0].strip()
            if not is_named and (is_title or not _filled_width(cells)):
                continue
            if is_named or (self.header and not place):
                return place
            if (self.header or self.columns is None) and _is_header(sample[place:]):
                return place
            break
        return 0 if self.header else None

    def _renamed(
        self, table: Table, path: str, inputs: Collection[str], targets: Collection[str]
    ) -> dict[str, list[Any]]:
        given, found = self.columns, table.columns
        if given is None or not found or (table.has_header and set(given) & found.keys()):
            return dict(found)
        without_targets = [name for name in given if name not in targets]
        only_inputs = [name for name in given if name in inputs]
        for names in given, without_targets, only_inputs:
            if len(names) == len(found):
                return dict(zip(names, found.values(), strict=True))
        message = f"{path} has {len(found)} column(s), and `columns` names {len(given)}"
        raise SettingError(message, "columns")


@dataclass(frozen=True)
class _OneColumn(RecordReader):
    """One series of a `FileReader`."""

    whole: FileReader
    name: str
    is_exact: bool = False

    def records(self, path: str) -> Iterator[tuple[int, Any]]:
        table = self.whole.read(path, [self.name])
        is_plain_text = len(table.columns) == 1 and not table.has_header
        if self.name not in table.columns and not is_plain_text:
            shown = ", ".join(map(excerpt, islice(table.columns, 12)))
            raise DataError(f"{path} has no column {self.name!r}; it has {shown}", path, 1)
        return zip(
            table.lines,
            table.columns["1" if is_plain_text and "1" in table.columns else self.name],
            strict=True,
        )

    def parse(self, record: Any) -> Any:
        return record.strip() if isinstance(record, str) and not self.is_exact else record

    def from_line(self, line: str) -> Any:
        if self.name in TURN_FIELDS:
            return conversation_reader(self.name).from_line(line)  # type: ignore[attr-defined]
        cells = [cell.strip('"') for cell in re.split(f"[{_DELIMITERS}]", line)]
        # Tell a piped header from a sentence with commas: only the sentence has spaces.
        has_names = len(cells) > 1 and ("\t" in line or " " not in line)
        if has_names and self.name in cells and not self.name.isdecimal():
            message = "it is the header of a table, where plain text is expected"
            raise SettingError(message, hint="name the file, as in: runner run DIR FILE")
        return self.parse(replaced(line, self.whole.replacements.get(self.name, {})))

    def unsplit(self) -> RecordReader:
        return replace(self, is_exact=True)


def items_of(cell: str, separator: str) -> list[str]:
    """The items of a cell such as a|b. One such as ['a', 'b'] needs no separator."""
    if (items := written_list(cell)) is not None:
        return items
    return list(filter(None, map(str.strip, cell.split(separator))))


def replaced(cell: Any, replacements: Mapping[str, str]) -> Any:
    if isinstance(cell, list):
        return [replaced(item, replacements) for item in cell]
    return replacements.get(cell.strip(), cell) if isinstance(cell, str) else cell


def _numbers(count: int) -> list[str]:
    return [str(number + 1) for number in range(count)]


def _names(header: Row, path: str) -> list[str]:
    """A column without a name, such as the index that pandas writes, has its number."""
    line, cells = header
    names = [
        " ".join(cell.split()) or number
        for cell, number in zip(cells, _numbers(len(cells)), strict=True)
    ]
    if not cells[0].strip() and "1" in names[1:]:
        names[0] = "index"
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        message = f"{path} has {count} columns named {excerpt(name)}"
        raise DataError(message, path, line, hint="give each column its own name")
    return names


def _of_lines(lines: list[str], known: Collection[str]) -> Table:
    """Only a known name in the first line can show that plain lines have a header."""
    if lines and (name := lines[0].strip()) in known and not name.isdecimal():
        return Table({name: lines[1:]}, range(2, len(lines) + 1))
    return Table({"1": lines}, range(1, len(lines) + 1), has_header=False)


def _of_sentences(sentences: Iterable[Sentence], names: Sequence[str] | None = None) -> Table:
    lines, rows = [], []
    for line, tokens in sentences:
        lines.append(line)
        rows.append(list(map(list, zip(*tokens, strict=True))))
    columns = list(map(list, zip(*rows, strict=True)))
    return Table(
        dict(zip(names or _numbers(len(columns)), columns, strict=False)), lines, bool(names)
    )


def _of_objects(objects: Iterable[tuple[int, dict[str, Any]]], path: str) -> Table:
    """A field that an object lacks is an empty cell."""
    lines: list[int] = []
    columns: dict[str, list[Any]] = {}
    for line, fields in objects:
        for name in (each for each in fields if each not in columns):
            columns[name] = [""] * len(lines)
            if len(columns) > _MOST_FIELDS:
                raise DataError(f"{path} has over {_MOST_FIELDS:,} different fields", path, line)
        for name, column in columns.items():
            column.append(cell_text(fields.get(name)))
        lines.append(line)
    return Table(columns, lines, has_header=list(columns) != _numbers(len(columns)))


def _of_parquet(path: str) -> Table:
    """Parquet has no lines, so messages give the number of a row instead."""
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    try:
        compression = "gzip" if path.lower().endswith(".gz") else None
        with arrow.input_stream(str(Path(path).resolve()), compression) as stream:
            stored = parquet.read_table(arrow.BufferReader(stream.read_buffer()))
    except (OSError, arrow.ArrowException) as error:
        raise SettingError(f"cannot read {path} as Parquet: {error}") from None
    columns = {
        name: list(map(cell_text, values))
        for name, values in stored.to_pydict().items()
        if not name.startswith("__index_level_")
    }
    return Table(columns, range(1, stored.num_rows + 1))


# Working out how a file is written.


def _suffix(path: str) -> str:
    return Path(path.lower().removesuffix(".gz")).suffix


def _format_of(path: str, encoding: str) -> Format:
    named = format_of_name(path)
    if _suffix(path) in (".xlsx", ".xls", ".ods"):
        raise SettingError(f"{path} is a workbook", hint="save its sheet as CSV")
    if named in ("json", "parquet", "conllu") or _suffix(path) == ".csv":
        return named or "csv"
    if named is None and re.match(r'\s*(\[\s*)?\{\s*"', next(text_blocks(path, encoding))):
        return "json"
    lines = list(islice(read_lines(path, encoding), _SAMPLE_LINES))
    rows = [line.split("\t") for line in lines if line.strip() and not line.startswith("#")]
    is_numbered = bool(rows) and re.fullmatch(r"1(-\d)?", rows[0][0])
    if is_numbered and len(rows[0]) == len(CONLLU_COLUMNS) and len(rows) < len(lines):
        return "conllu"
    if named == "conll" or _are_sentences(lines):
        return "conll"
    delimiter, width = _likeliest_delimiter(lines)
    # Sentences may each have a comma by chance, but hardly all the same several.
    is_table = delimiter == "\t" or width > 2 or not any(f"{delimiter} " in x for x in lines)
    return "csv" if named or (delimiter and is_table) else "lines"


def _are_sentences(lines: list[str]) -> bool:
    """Whether each row is a token with its tags, and not a table's row or a line of text."""
    groups = [[cells for _, cells in group] for group in conll_groups(lines)]
    rows = [cells for group in groups for cells in group]
    # A blank line after every row only spaces a table out.
    if not rows or len(rows) < 1.5 * len(groups):
        return False
    has_entities = all(_ENTITY_TAG.fullmatch(cells[-1]) for cells in rows if len(cells) > 1)
    if lines[0].startswith("-DOCSTART-") or (has_entities and len(rows[0]) > 1):
        return True
    width = Counter(map(len, rows)).most_common(1)[0][0]
    tokens = [cells for cells in rows if len(cells) == width and " " not in "".join(cells)]
    words = sum(bool(re.fullmatch(r"[^,;]*[^\W\d][^,;]*", cells[0])) for cells in tokens)
    is_numbered = all(group[0][0] in ("0", "1") for group in groups)
    is_divided = len(groups) > 2 and median(map(len, groups)) <= 100
    return is_divided and len(tokens) >= 0.9 * len(rows) and (is_numbered or words > len(rows) / 2)


def _delimiter_of(path: str, encoding: str) -> str:
    lines = list(islice(read_lines(path, encoding), _SAMPLE_LINES))
    if lines and (stated := re.fullmatch("sep=(.)", lines[0])):
        return stated[1]
    return _likeliest_delimiter(lines)[0] or ("\t" if _suffix(path) in (".tsv", ".tab") else ",")


def _likeliest_delimiter(lines: list[str]) -> tuple[str | None, int]:
    """The delimiter that gives the most rows the same number of cells, and that number."""
    best: tuple[float, str | None, int] = (0.6, None, 1)
    for delimiter in _DELIMITERS:
        quoting = (
            csv.QUOTE_NONE
            if delimiter == "\t" and '\t"' not in "".join(lines)
            else csv.QUOTE_MINIMAL
        )
        rows = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True)  # type: ignore[arg-type]
        try:
            widths = Counter(len(cells) for cells in rows if "".join(cells).strip())
        except csv.Error:
            continue
        for width, count in widths.most_common(1):
            if width > 1 and count / widths.total() > best[0]:
                best = count / widths.total(), delimiter, width
    return best[1:]


def _has_quoted_cells(path: str, encoding: str) -> bool:
    """Whether the quotes of a tab-separated file enclose cells, or are part of the text."""
    widths, has_stray_quote = set(), False
    for line in filter(str.strip, read_lines(path, encoding)):
        widths.add(line.count("\t"))
        if '"' in line and not has_stray_quote:
            cells = (cell for cell in line.split("\t") if cell.startswith('"'))
            has_stray_quote = not all(map(_QUOTED.fullmatch, cells))
    # A cell with a tab or a line break in it also looks like a stray quote, but upsets the widths.
    return not has_stray_quote or len(widths) > 1


def _filled_width(cells: list[str]) -> int:
    return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _is_header(rows: list[Row]) -> bool:
    """Whether the first row is unlike the others. Without any sign, it counts as a header."""
    first, below = [cell.strip() for cell in rows[0][1]], rows[1:]
    # pandas numbers the columns that have no names from 0, and leaves that of its index empty.
    counted = first if first[0] else first[1:]
    if len(first) > 2 and counted == ["0", *_numbers(len(counted) - 1)]:
        return True
    numeric, votes = numeric_columns(below), 0
    for column, name in enumerate(first):
        cells = [row[column].strip() for _, row in below if column < len(row)]
        if not name or not cells:
            continue
        if column in numeric:
            if not NO_NUMBER.fullmatch(name) and not re.search(r"^\W*\d[\d\W]*$", name):
                return as_number(name) is None
            votes -= 1
        elif name in cells:
            votes -= 2
        elif len(set(cells)) <= len(cells) // 5:
            votes += 2
        elif (usual := median(len(cell.split()) for cell in cells)) >= 3:
            votes += 1 if len(name.split()) < min(usual, 3) else -1
    return votes >= 0

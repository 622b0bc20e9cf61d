"""`from_file`: a dataset with a series for each column of a file."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Annotated, Any, Literal

from runner.arguments import Count, InputGlob, NonEmpty, PositiveInt
from runner.dataset._dataset import BatchingScheme, Dataset, OutputEntry
from runner.dataset._files import matching_files, series_of
from runner.dataset._load import is_unopened, make_series
from runner.dataset._series import (
    FromAll,
    InMemory,
    Joined,
    PerExample,
    Preprocessor,
    Read,
    Recipe,
    Series,
    SeriesFunction,
)
from runner.errors import DataError, Problem, Setting, SettingError, did_you_mean
from runner.readers import FileReader, Format, Table, check_encoding, is_missing

_Text = Annotated[str, NonEmpty()]


def from_file(
    name: str,
    path: InputGlob | Annotated[list[InputGlob], NonEmpty()],
    columns: Annotated[list[_Text], NonEmpty()] | None = None,
    header: bool | None = None,
    format: Format | None = None,
    delimiter: str | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str = "utf-8",
    field: str | None = None,
    required: list[str] | None = None,
    replace: dict[str, dict[str, str]] | None = None,
    lists: dict[str, _Text] | None = None,
    derived: dict[str, tuple[Preprocessor, str] | SeriesFunction] | None = None,
    batching: BatchingScheme | None = None,
    outputs: list[OutputEntry] | None = None,
    shuffled: bool | None = None,
    max_length: PositiveInt | None = None,
    min_length: Count | None = None,
) -> Dataset:
    """A series for each column or field of a CSV, TSV, JSON, Parquet or CoNLL file.

    The file is read once, and held in memory. What is not given here is worked out from the file.

    Args:
        name: What logs and messages call it.
        path: The file, or a glob or a list of files with the same columns. It may be gzipped.
        columns: Names for the columns of a file without a header, in place of "1", "2" and so on.
        header: Whether the first row of a table names its columns.
        format: "csv" is any table with a delimiter, and "json" an array or JSON Lines.
        delimiter: The character between the cells of a table.
        decimal: The decimal mark of numbers such as 1,234, which could have either.
        encoding: The text encoding of the files.
        field: In a JSON file that is one object, the key of its list of examples.
        required: Rows are left out if one of these columns is empty.
        replace: For a column, texts and what to read in their place, as {"label": {"Yes": "yes"}}.
        lists: For a column whose cells hold several labels, what separates them.
            A cell such as ['a', 'b'] is read as that list, whatever the separator.
        derived: More series, each `(preprocessor, "series")` or a function, as in `load`.
        batching: Takes the place of the experiment's batch size for this dataset.
        outputs: What to write: `(series, path)` or `(series, path, writer)`.
        shuffled: Whether training shuffles the examples. It does unless this is False.
        max_length: Training drops an example if one of its series has more tokens.
        min_length: Training drops an example if one of its series has fewer tokens.
    """
    check_encoding(encoding)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '\r\n"'):
        raise SettingError("the delimiter must be one character, and no quote", "delimiter")
    if columns and len(set(columns)) < len(columns):
        raise SettingError("each column needs a name of its own", "columns")
    reader = FileReader(
        format, columns, header, delimiter, decimal, encoding, lists or {}, replace or {}, field
    )
    if field is not None and format not in (None, "json"):
        raise SettingError("only a JSON file has fields", "field")
    recipes: dict[str, Recipe] = {
        key: PerExample(*entry) if isinstance(entry, tuple) else FromAll(entry, None)
        for key, entry in (derived or {}).items()
    }
    series: dict[str, Series]
    if is_unopened():
        sources = [source for recipe in recipes.values() for source in recipe.sources()]
        series = {key: InMemory([]) for key in [*sources, *recipes]}
    else:
        named = {"required": required or [], "replace": replace or {}, "lists": lists or {}}
        series = _columns([path] if isinstance(path, str) else path, reader, named)
        series |= _derived(series, recipes)
    dataset = Dataset(name, series, batching, outputs, None, shuffled, max_length, min_length)
    reads = {key: Read(reader=reader.column(key)) for key in series if key not in recipes}
    dataset.recipes, dataset.file_reader = reads | recipes, reader
    return dataset


def _columns(
    patterns: Sequence[Any], reader: FileReader, named: Mapping[str, Collection[str]]
) -> dict[str, Series]:
    """`named` has the columns that each argument mentions, which must all exist."""
    parts: list[dict[str, Series]] = []
    for path in (each for pattern in patterns for each in matching_files(str(pattern))):
        table = _read(reader, path)
        for argument, names in named.items():
            for column in (each for each in names if each not in table.columns):
                hint = did_you_mean(column, table.columns) or f"it has {list(table.columns)[:20]}"
                raise SettingError(f"{path} has no column {column!r}", argument, hint=hint)
        if parts and (odd := parts[0].keys() ^ table.columns.keys()):
            message = f"{path} and the first file differ in the column {min(odd)!r}"
            raise DataError(message, path, 1)
        table = _with_all_of(named["required"], table)
        parts.append(series_of(table, path, reader, list(named["required"])))
    if len(parts) == 1:
        return parts[0]
    return {name: Joined([part[name] for part in parts]) for name in parts[0]}


def _read(reader: FileReader, path: str) -> Table:
    """Read the file, and blame a fault of its content on the argument `path`."""
    try:
        table = reader.read(path)
    except SettingError as error:
        here = Setting(None, "path")
        placed = (x if x.setting.argument else replace(x, setting=here) for x in error.problems)
        raise SettingError.gather(list(placed)) from None
    if not table.lines:
        raise SettingError(f"{path} has no examples", "path")
    return table


def _with_all_of(required: Collection[str], table: Table) -> Table:
    if not required:
        return table
    rows = zip(*(table.columns[name] for name in required), strict=True)
    kept = [not any(map(is_missing, row)) for row in rows]
    columns = {name: list(compress(cells, kept)) for name, cells in table.columns.items()}
    return table._replace(columns=columns, lines=list(compress(table.lines, kept)))


def _derived(columns: Mapping[str, Series], recipes: Mapping[str, Recipe]) -> dict[str, Series]:
    if taken := [name for name in recipes if name in columns]:
        raise SettingError(f"the file has a column {taken[0]!r} already", "derived")
    settings = {name: Setting(None, "derived") for name in [*columns, *recipes]}
    problems: list[Problem] = []
    made = make_series(recipes, settings, problems, columns)
    if problems:
        raise SettingError.gather(problems)
    return made

"""What a table's columns hold: their categories, and how their numbers are spread."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from runner.arguments import PositiveInt
from runner.dataset import Dataset
from runner.errors import Setting, SettingError, did_you_mean
from runner.readers import MISSING, as_number, cell_text, excerpt, plain_number
from runner.vocabulary._vocabulary import Datasets, Vocabulary

NUMBER_HINT = "empty the cell if its number is missing, or list the column as categorical"


class Columns(Vocabulary):
    """Each categorical column has an id for each of its categories, and one for all others.

    Attributes:
        edges: For each numeric column, the rising numbers that cut it into bins.
        categories: For each categorical column, its categories. A missing cell is "".
    """

    kind_description = "a vocabulary of a table's columns"
    savable = True
    saved_kind = "columns"

    def __init__(
        self, edges: Mapping[str, list[float]], categories: Mapping[str, list[str]]
    ) -> None:
        self.edges, self.categories = dict(edges), dict(categories)
        entries = [(name, each) for name, known in categories.items() for each in [None, *known]]
        super().__init__(name if each is None else f"{name}={each}" for name, each in entries)
        self._entry_ids = {
            entry: id_ for id_, entry in enumerate(entries, len(self) - len(entries))
        }

    def id_of(self, column: str, category: str | None) -> int:
        """None, and a category that training did not show, give the id for all others."""
        return self._entry_ids.get((column, category), self._entry_ids[column, None])

    def _content(self) -> dict[str, Any]:
        return {"edges": self.edges, "categories": self.categories}

    @classmethod
    def restore(cls, document: Mapping[str, Any]) -> Vocabulary:
        return cls(document["edges"], document["categories"])


def columns(
    datasets: Datasets,
    numeric: list[str] | None = None,
    categorical: list[str] | None = None,
    bins: PositiveInt = 48,
    min_freq: PositiveInt = 2,
) -> Columns:
    """The categories and the scales of a table's columns, for `encoders.TableEncoder`.

    Args:
        datasets: Where they are learned from. Give the training data alone.
        numeric: The series of numbers or ISO dates.
        categorical: The series of categories.
        bins: Into how many equally full ranges each numeric column is cut, at most.
        min_freq: Rarer categories share an id with those that training never shows.
    """
    named = {"numeric": numeric or [], "categorical": categorical or []}
    everything = [*named["numeric"], *named["categorical"]]
    if not everything:
        raise SettingError("list the table's columns as numeric or categorical")
    for argument, names in named.items():
        for index, name in enumerate(names):
            setting = Setting(None, argument, (index,))
            if everything.count(name) > 1:
                raise SettingError(f"column '{name}' is listed twice", setting)
            for dataset in (each for each in datasets if name not in each):
                hint = did_you_mean(name, dataset.series) or f"it has {dataset.series[:20]}"
                raise SettingError(f"'{dataset.name}' has no series '{name}'", setting, hint=hint)
    edges = {
        name: _edges(np.fromiter(_numbers(datasets, name, index), np.float64), bins)
        for index, name in enumerate(named["numeric"])
    }
    categories = {}
    for name in named["categorical"]:
        counts = Counter(x for each in datasets for x in categories_of(each.get_series(name)))
        categories[name] = sorted(each for each, count in counts.items() if count >= min_freq)
    return Columns(edges, categories)


def categories_of(cells: Iterable[Any]) -> Iterator[str]:
    """Each cell's category, which is the same whether or not a reader has split the cell."""
    known: dict[str, str] = {}
    for cell in cells:
        text = cell if isinstance(cell, str) else _as_text(cell)
        if text not in known:
            spaced = " ".join(text.split())
            known[text] = "" if MISSING.fullmatch(spaced) else plain_number(spaced)
        yield known[text]


def not_a_number(cell: Any) -> str:
    return f"expected a number, found {excerpt(_as_text(cell))}"


def _as_text(cell: Any) -> str:
    return " ".join(map(str, cell)) if isinstance(cell, list) else str(cell_text(cell))


def _numbers(datasets: Sequence[Dataset], name: str, place: int) -> Iterator[float]:
    for dataset in datasets:
        for index, cell in enumerate(dataset.get_series(name)):
            if (number := as_number(cell)) is None:
                raise SettingError(
                    f"in column '{name}' of '{dataset.name}': {not_a_number(cell)}",
                    Setting(None, "numeric", (place,)),
                    hint=NUMBER_HINT,
                    location=dataset.locate(name, index),
                )
            yield number


def _edges(numbers: np.ndarray, bins: int) -> list[float]:
    """Quantiles, as float32 can tell them apart."""
    with np.errstate(over="ignore"):
        rounded = numbers.astype(np.float32)
    values, counts = np.unique(rounded[np.isfinite(rounded)], return_counts=True)
    if len(values) <= bins + 1:
        return values.tolist() or [0.0]
    # One value may fill most of a column, as 0 often does. It must not use up all the bins.
    weights = counts
    for _ in range(bins):
        weights = np.minimum(counts, weights.sum() / bins)
    filled = weights.cumsum()
    places = filled.searchsorted(np.linspace(0, filled[-1], bins + 1)).clip(max=len(values) - 1)
    return np.unique(values[places]).tolist()

"""`TableEncoder`, which reads the numeric and categorical columns of a table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.arguments import Fraction, PositiveInt
from runner.errors import Setting
from runner.feeding import Cell, ExampleError
from runner.graph import VectorPart
from runner.nn import Dropout
from runner.readers import as_number
from runner.vocabulary import NUMBER_HINT, Columns, categories_of, not_a_number


class TableEncoder(VectorPart):
    """A vector for each column of a table, side by side. Give it to a decoder that has `layers`.

    A number has a piecewise-linear embedding (Gorishniy et al. 2022) over its column's bins, so its
    scale and its outliers do not matter. A missing one is the median, plus a vector of its own.

    Args:
        vocabulary: The columns, from `vocabulary.columns`.
        embedding_size: The width of each column's vector.
        dropout: Applies to the result.
    """

    def __init__(
        self, vocabulary: Columns, embedding_size: PositiveInt = 16, dropout: Fraction = 0.0
    ) -> None:
        edges, categorical = vocabulary.edges, list(vocabulary.categories)
        super().__init__(
            numbers=[Number(name) for name in edges],
            categories=[Category(name, vocabulary) for name in categorical],
        )
        self.vocabulary, self.data_ids = vocabulary, [*edges, *categorical]
        self.size = embedding_size * len(self.data_ids)
        self.size_source = Setting(self, "embedding_size")
        self.numbers = _PiecewiseLinear(list(edges.values()), embedding_size) if edges else None
        self.categories = nn.Embedding(len(vocabulary), embedding_size) if categorical else None
        if self.categories is not None:
            nn.init.normal_(self.categories.weight, std=embedding_size**-0.5)
            # Training may never show an unknown category, which must then be neutral.
            others = [vocabulary.id_of(name, None) for name in categorical]
            self.categories.weight.data[others] = 0
        self.dropout = Dropout(dropout)

    def forward(self, numbers: list[Tensor], categories: list[Tensor]) -> Tensor:
        vectors = []
        if self.numbers is not None:
            vectors.append(self.numbers(torch.stack(numbers, dim=1)))
        if self.categories is not None:
            vectors.append(self.categories(torch.stack(categories, dim=1)))
        return self.dropout(torch.cat(vectors, dim=1).flatten(1))


class _PiecewiseLinear(nn.Module):
    """Numbers [batch, columns] to vectors [batch, columns, size].

    Each bin says how much of it lies below the number, from 0 to 1, and has a vector of its own.
    """

    starts: Tensor
    widths: Tensor
    medians: Tensor

    def __init__(self, edges: list[list[float]], size: int) -> None:
        super().__init__()
        shape = len(edges), max(1, *(len(each) - 1 for each in edges))
        # A column with fewer bins than the others gets some of endless width, which stay at 0.
        starts, widths = torch.zeros(shape), torch.full(shape, torch.inf)
        for column, points in enumerate(map(torch.tensor, edges)):
            starts[column, : len(points) - 1] = points[:-1]
            widths[column, : len(points) - 1] = points.diff()
        medians = torch.tensor([each[(len(each) - 1) // 2] for each in edges])
        for name, tensor in ("starts", starts), ("widths", widths), ("medians", medians):
            self.register_buffer(name, tensor, persistent=False)  # The vocabulary stores them.
        # Each column starts as one direction times the number's rank, which is as smooth as can be.
        bins = widths.isfinite().sum(dim=1).clamp(min=1)
        direction = torch.randn(len(edges), 1, size) * 3 / size**0.5 / bins[:, None, None]
        self.weight = nn.Parameter(direction.repeat(1, shape[1], 1))
        self.missing = nn.Parameter(torch.zeros(len(edges), size))

    def forward(self, numbers: Tensor) -> Tensor:
        is_missing = numbers.isnan()
        # Measuring from the median centres the vectors on zero, where the missing numbers stay.
        filled = self._filled(torch.where(is_missing, self.medians, numbers))
        shares = filled - self._filled(self.medians)
        vectors = torch.einsum("bcn,cns->bcs", shares, self.weight)
        return vectors + is_missing[..., None] * self.missing

    def _filled(self, numbers: Tensor) -> Tensor:
        return ((numbers[..., None] - self.starts) / self.widths).clamp(0, 1)


@dataclass(frozen=True)
class Number(Cell):
    """A number for each example, or NaN where it is missing."""

    def values(self, examples: list[Any]) -> np.ndarray:
        numbers = list(map(as_number, examples))
        if None in numbers:
            index = numbers.index(None)
            raise ExampleError(not_a_number(examples[index]), index, hint=NUMBER_HINT)
        largest = np.finfo(np.float32).max / 2
        return np.array(numbers, np.float64).clip(-largest, largest).astype(np.float32)


@dataclass(frozen=True)
class Category(Cell):
    """The id of each example's category."""

    vocabulary: Columns

    def values(self, examples: list[Any]) -> np.ndarray:
        ids = (self.vocabulary.id_of(self.series, each) for each in categories_of(examples))
        return np.fromiter(ids, np.int64, len(examples))

"""What parts give one another. Every tensor is batch-first."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class States:
    """A sequence: `values` [batch, time, size], zero where the boolean `mask` is False."""

    values: Tensor
    mask: Tensor


@dataclass(frozen=True)
class Encoded(States):
    """A sequence, and one vector `output` [batch, output_size] that sums it up."""

    output: Tensor


@dataclass(frozen=True)
class Grid:
    """A spatial map: `values` [batch, height, width, size], its `mask`, and a vector `output`."""

    values: Tensor
    mask: Tensor
    output: Tensor


class Loss(NamedTuple):
    """A sum, and the number of tokens or examples that it covers.

    Apart, they let any split into batches or workers give the same mean.
    """

    total: Tensor
    size: Tensor | float


def vector_of(value: Tensor | Encoded | Grid) -> Tensor:
    """The vector [batch, size] that a `VectorPart` gave."""
    return value if isinstance(value, Tensor) else value.output


def states_of(value: States | Grid) -> States:
    """What a `SequencePart` gave, or a spatial map read row by row."""
    if isinstance(value, Grid):
        return States(value.values.flatten(1, 2), value.mask.flatten(1, 2))
    return value

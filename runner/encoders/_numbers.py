"""Parts that take ready-made numbers from the data."""

import torch
from torch import Tensor, nn

from runner.arguments import Fraction, PositiveInt
from runner.errors import Setting, SettingError
from runner.feeding import Array, Frames
from runner.graph import Grid, SequencePart, SpatialPart, States, VectorPart
from runner.nn import Dropout, dense


def whole_grid(values: Tensor, output: Tensor | None = None) -> Grid:
    """A map without padding. Its vector is by default its spatial mean."""
    mask = values.new_ones(values.shape[:3], dtype=torch.bool)
    return Grid(values, mask, values.mean(dim=(1, 2)) if output is None else output)


class StatefulFiller(VectorPart):
    """One vector for each example.

    Args:
        dimension: The width of the vectors in the data.
        data_id: The series.
        output_shape: Another width, to which a dense layer projects them.
    """

    def __init__(
        self, dimension: PositiveInt, data_id: str, output_shape: PositiveInt | None = None
    ) -> None:
        super().__init__(vectors=Array(data_id, (dimension,)))
        self.dimension, self.data_id = dimension, data_id
        self.size = output_shape or dimension
        self.size_source = Setting(self, "output_shape" if output_shape else "dimension")
        self.projection = nn.Identity() if self.size == dimension else dense(dimension, self.size)

    def forward(self, vectors: Tensor) -> Tensor:
        return self.projection(vectors)


class TemporalFiller(SequencePart):
    """An array [time, input_size] for each example, such as the features of speech.

    Args:
        data_id: The series.
        input_size: The width of a frame.
        max_input_len: Longer examples are cut.
        dropout: Applies to the frames.
    """

    def __init__(
        self,
        data_id: str,
        input_size: PositiveInt,
        max_input_len: PositiveInt | None = None,
        dropout: Fraction = 0.0,
    ) -> None:
        super().__init__(frames=Frames(data_id, input_size, max_input_len))
        self.data_id, self.input_size, self.max_input_len = data_id, input_size, max_input_len
        self.size, self.size_source = input_size, Setting(self, "input_size")
        self.dropout = Dropout(dropout)

    def forward(self, frames: tuple[Tensor, Tensor]) -> States:
        values, mask = frames
        return States(self.dropout(values), mask)


class SpatialFiller(SpatialPart, VectorPart):
    """A map for each example, such as the features of an image. Its vector is the spatial mean.

    Args:
        input_shape: Height, width and channels.
        data_id: The series.
        projection_dim: The width of a linear projection of each position.
        ff_hidden_dim: The width of a ReLU layer before that.
    """

    def __init__(
        self,
        input_shape: list[PositiveInt] | tuple[PositiveInt, PositiveInt, PositiveInt],
        data_id: str,
        projection_dim: PositiveInt | None = None,
        ff_hidden_dim: PositiveInt | None = None,
    ) -> None:
        if len(input_shape) != 3:
            message = f"expected [height, width, channels], not {len(input_shape)} numbers"
            raise SettingError(message, "input_shape")
        super().__init__(maps=Array(data_id, tuple(input_shape)))
        self.input_shape, self.data_id = input_shape, data_id
        self.size, self.size_source = input_shape[2], Setting(self, "input_shape", (2,))
        self.layers = nn.Sequential()
        if ff_hidden_dim is not None:
            self.layers.append(dense(self.size, ff_hidden_dim)).append(nn.ReLU())
            self.size, self.size_source = ff_hidden_dim, Setting(self, "ff_hidden_dim")
        if projection_dim is not None:
            self.layers.append(dense(self.size, projection_dim))
            self.size, self.size_source = projection_dim, Setting(self, "projection_dim")

    def forward(self, maps: Tensor) -> Grid:
        return whole_grid(self.layers(maps))

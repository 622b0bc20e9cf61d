"""A convolutional network over images, trained from scratch."""

from math import prod
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from runner.arguments import Fraction, NonEmpty, PositiveInt
from runner.encoders._image_layers import (
    Convolution,
    Padding,
    Pooling,
    ResidualBlock,
    Windows,
    activation,
)
from runner.errors import Setting, SettingError
from runner.feeding import Array, Field
from runner.graph import Encoded, Grid, SequencePart, SpatialPart, VectorPart
from runner.nn import lengths_of
from runner.nn._layers import Perceptron

ImageLayer = (
    tuple[Literal["C"], PositiveInt, PositiveInt, Padding, PositiveInt]
    | tuple[Literal["M", "A"], PositiveInt, PositiveInt, Padding]
    | tuple[Literal["R"], PositiveInt, PositiveInt]
)


class CNNEncoder(SpatialPart, VectorPart):
    """A convolutional network over pixels from 0 to 255.

    Black is padding: the mask leaves out the positions that see nothing else.

    Args:
        data_id: The series of images [image_height, image_width, pixel_dim].
        convolutions: The layers. `("C", kernel, stride, padding, channels)` is a convolution and
            a ReLU, `("M", size, stride, padding)` a maximum, `("A", size, stride, padding)` a mean,
            and `("R", kernel, channels)` a residual block. `padding` is "same" or "valid".
        image_height: In pixels.
        image_width: In pixels.
        pixel_dim: The number of channels.
        fully_connected: The sizes of ReLU layers that make the vector from the whole map.
            Without them, it is the spatial mean.
        batch_normalize: Normalise before each ReLU of the map.
        dropout: Applies after each fully connected layer.
    """

    kind_description = "a CNNEncoder"

    def __init__(
        self,
        data_id: str,
        convolutions: Annotated[list[ImageLayer], NonEmpty()],
        image_height: PositiveInt,
        image_width: PositiveInt,
        pixel_dim: PositiveInt,
        fully_connected: list[PositiveInt] | None = None,
        batch_normalize: bool = False,
        dropout: Fraction = 0.5,
    ) -> None:
        super().__init__(images=Array(data_id, (image_height, image_width, pixel_dim)))
        self.data_id, self.pixel_dim, self.batch_normalize = data_id, pixel_dim, batch_normalize
        self.image_height, self.image_width = image_height, image_width
        self.map_shape: tuple[int, ...] = (image_height, image_width)
        self.size, self.size_source = pixel_dim, Setting(self, "pixel_dim")
        self._windows: list[Windows] = []
        self.layers = nn.Sequential(*(self._layer(*each) for each in enumerate(convolutions)))
        self.fully_connected = None
        if fully_connected:
            flat = prod(self.map_shape) * self.size
            self.fully_connected = Perceptron(flat, fully_connected, torch.relu, dropout)
            self.output_size = fully_connected[-1]

    def _layer(self, index: int, spec: ImageLayer) -> nn.Module:
        setting = Setting(self, "convolutions", (index,))
        before, norm = self.size, self.batch_normalize
        if spec[0] == "R":
            self.size, self.size_source = spec[2], setting
            windows = self._lay(setting, spec[1], 1, "same")
            self._windows.append(windows)  # The block has two convolutions.
            return ResidualBlock(windows, before, self.size, norm)
        windows = self._lay(setting, spec[1], spec[2], spec[3])
        if spec[0] == "C":
            self.size, self.size_source = spec[4], setting
            convolution = Convolution(windows, before, self.size)
            return nn.Sequential(convolution, activation(self.size, norm))
        return Pooling(windows, average=spec[0] == "A")

    def _lay(self, setting: Setting, kernel: int, stride: int, padding: Padding) -> Windows:
        windows = Windows.over(self.map_shape, kernel, stride, padding)
        if min(windows.shape) < 1:
            height, width = self.map_shape
            raise SettingError(
                f"a kernel of {kernel} does not fit this layer's input of {height} by {width}",
                setting,
                hint='use "same" padding, smaller strides or larger images',
                related=[Setting(self, "image_height", remark="the images' size is set here")],
            )
        self.map_shape = windows.shape
        self._windows.append(windows)
        return windows

    def tolerates_rounding(self, field: Field) -> bool:
        return True  # Pixels have 8 bits, which a 16-bit type keeps.

    def forward(self, images: Tensor) -> Grid:
        values = self.layers(images.permute(0, 3, 1, 2) / 255).permute(0, 2, 3, 1)
        seen = images.any(dim=3)[:, None].float()
        for windows in self._windows:
            seen = windows.maximum(seen)
        mask = seen[:, 0] > 0
        if self.fully_connected is None:
            output = values.mean(dim=(1, 2))
        else:
            output = self.fully_connected(values.flatten(1))
        return Grid(values * mask[..., None], mask, output)


class CNNTemporalView(SequencePart, VectorPart):
    """The columns of the map of `cnn` as a sequence, for reading text from images.

    It ends at the last column that is not padding. Its vector is that of `cnn`.

    Args:
        cnn: The image encoder whose map it reads.
    """

    def __init__(self, cnn: CNNEncoder) -> None:
        super().__init__(grid=cnn)
        self.cnn = cnn
        self.states_per_input = None
        self.size, self.size_source = cnn.map_shape[0] * cnn.size, cnn.size_source
        self.output_size = cnn.output_size

    def forward(self, grid: Grid) -> Encoded:
        # A black gap between two words is a part of the line.
        lengths = lengths_of(grid.mask.any(dim=1))[:, None]
        mask = torch.arange(grid.mask.shape[2], device=lengths.device) < lengths
        return Encoded(grid.values.transpose(1, 2).flatten(2), mask, grid.output)

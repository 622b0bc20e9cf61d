"""A convolutional network over images, trained from scratch."""

from dataclasses import dataclass
from math import prod
from typing import Annotated, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, batch_norm, max_pool2d, pad

from runner.arguments import Fraction, NonEmpty, PositiveInt
from runner.errors import Setting, SettingError
from runner.feeding import Array, Field
from runner.graph import Encoded, Grid, SequencePart, SpatialPart, VectorPart
from runner.nn import Perceptron, lengths_of

Padding = Literal["same", "valid"]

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
        """Build one entry of `convolutions`, and update `size` and `map_shape` to its output."""
        setting = Setting(self, "convolutions", (index,))
        before, norm = self.size, self.batch_normalize
        if spec[0] == "R":
            self.size, self.size_source = spec[2], setting
            windows = self._add_windows(setting, spec[1], 1, "same")
            self._windows.append(windows)  # Once more, for the block's second convolution.
            return ResidualBlock(windows, before, self.size, norm)
        windows = self._add_windows(setting, spec[1], spec[2], spec[3])
        if spec[0] == "C":
            self.size, self.size_source = spec[4], setting
            convolution = MapConvolution(windows, before, self.size)
            return nn.Sequential(convolution, activation(self.size, norm))
        return MapPooling(windows, average=spec[0] == "A")

    def _add_windows(
        self, setting: Setting, kernel: int, stride: int, padding: Padding
    ) -> "Windows":
        """Slide a kernel over the current map. The windows are kept, to compute the mask."""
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
        # Only trailing black columns are padding. A gap between two words belongs to the line.
        lengths = lengths_of(grid.mask.any(dim=1))[:, None]
        mask = torch.arange(grid.mask.shape[2], device=lengths.device) < lengths
        return Encoded(grid.values.transpose(1, 2).flatten(2), mask, grid.output)


@dataclass(frozen=True)
class Windows:
    """How a square kernel slides over a map: the padding `margins`, and the result's `shape`."""

    kernel: int
    stride: int
    margins: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def over(cls, shape: tuple[int, ...], kernel: int, stride: int, padding: Padding) -> Self:
        """With "same" padding, a length becomes length / stride, rounded up."""
        margins: tuple[int, ...] = ()
        counts = []
        for length in shape:
            overhang = max(kernel - (length % stride or stride), 0) if padding == "same" else 0
            margins = (overhang // 2, overhang - overhang // 2, *margins)
            counts.append((length + overhang - kernel) // stride + 1)
        return cls(kernel, stride, margins, tuple(counts))

    def padded(self, maps: Tensor, value: float = 0.0) -> Tensor:
        return pad(maps, self.margins, value=value) if any(self.margins) else maps

    def maximum(self, maps: Tensor) -> Tensor:
        return max_pool2d(self.padded(maps, -torch.inf), self.kernel, self.stride)

    def mean(self, maps: Tensor) -> Tensor:
        """The mean of each window, not counting the positions that are padding."""
        means, inside = (
            avg_pool2d(self.padded(each), self.kernel, self.stride)
            for each in (maps, torch.ones_like(maps[:1, :1]))
        )
        return means / inside


class BatchNorm(nn.BatchNorm2d):
    """Batch normalisation that falls back on its running statistics for one value per channel."""

    def forward(self, input: Tensor) -> Tensor:
        if input.numel() > self.num_features:
            return super().forward(input)
        assert self.running_mean is not None and self.running_var is not None
        # Copy the statistics, since another batch may update them before the backward pass.
        mean, variance = self.running_mean.clone(), self.running_var.clone()
        return batch_norm(input, mean, variance, self.weight, self.bias, eps=self.eps)


class MapConvolution(nn.Conv2d):
    """A convolution that pads its input as `windows` says."""

    def __init__(self, windows: Windows, input_channels: int, channels: int) -> None:
        super().__init__(input_channels, channels, windows.kernel, windows.stride)
        self.windows = windows
        nn.init.xavier_uniform_(self.weight)
        assert self.bias is not None
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self.windows.padded(input))


class MapPooling(nn.Module):
    """The maximum or the mean of each window."""

    def __init__(self, windows: Windows, average: bool) -> None:
        super().__init__()
        self.windows, self.average = windows, average

    def forward(self, maps: Tensor) -> Tensor:
        return self.windows.mean(maps) if self.average else self.windows.maximum(maps)


class ResidualBlock(nn.Module):
    """Two convolutions, each after its activation (He et al., 2016)."""

    def __init__(self, windows: Windows, input_channels: int, channels: int, norm: bool) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            activation(input_channels, norm),
            MapConvolution(windows, input_channels, channels),
            activation(channels, norm),
            MapConvolution(windows, channels, channels),
        )
        changes = channels != input_channels
        self.shortcut = nn.Conv2d(input_channels, channels, 1) if changes else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        return self.branch(maps) + self.shortcut(maps)


def activation(channels: int, norm: bool) -> nn.Module:
    return nn.Sequential(BatchNorm(channels), nn.ReLU()) if norm else nn.ReLU()

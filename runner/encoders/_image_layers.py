"""The layers of `CNNEncoder`. Each maps [batch, channels, height, width] to another such."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, batch_norm, max_pool2d, pad

Padding = Literal["same", "valid"]


@dataclass(frozen=True)
class Windows:
    """Where a square kernel is laid on a map, and the `shape` of the result."""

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
        """The margins do not count."""
        means, inside = (
            avg_pool2d(self.padded(each), self.kernel, self.stride)
            for each in (maps, torch.ones_like(maps[:1, :1]))
        )
        return means / inside


class BatchNorm(nn.BatchNorm2d):
    """Batch normalisation that uses its running statistics for one value, which has no spread."""

    def forward(self, input: Tensor) -> Tensor:
        if input.numel() > self.num_features:
            return super().forward(input)
        assert self.running_mean is not None and self.running_var is not None
        # Copies, since another batch may update them before this one's backward pass.
        mean, variance = self.running_mean.clone(), self.running_var.clone()
        return batch_norm(input, mean, variance, self.weight, self.bias, eps=self.eps)


class Convolution(nn.Conv2d):
    def __init__(self, windows: Windows, input_channels: int, channels: int) -> None:
        super().__init__(input_channels, channels, windows.kernel, windows.stride)
        self.windows = windows
        nn.init.xavier_uniform_(self.weight)
        assert self.bias is not None
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(self.windows.padded(input))


class Pooling(nn.Module):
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
            Convolution(windows, input_channels, channels),
            activation(channels, norm),
            Convolution(windows, channels, channels),
        )
        changes = channels != input_channels
        self.shortcut = nn.Conv2d(input_channels, channels, 1) if changes else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        return self.branch(maps) + self.shortcut(maps)


def activation(channels: int, norm: bool) -> nn.Module:
    return nn.Sequential(BatchNorm(channels), nn.ReLU()) if norm else nn.ReLU()

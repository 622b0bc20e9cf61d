"""Fashion-MNIST as an ordinary torch dataset, and an ordinary network."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn


class Images(torch.utils.data.Dataset):
    """The images from `start` to `stop` of the "train" or "t10k" files in `folder`."""

    def __init__(self, folder: str, split: str, start: int = 0, stop: int | None = None) -> None:
        def read(kind: str, header: int) -> np.ndarray:
            content = gzip.decompress(Path(folder, f"{split}-{kind}-ubyte.gz").read_bytes())
            return np.frombuffer(content, np.uint8, offset=header)

        self.images = read("images-idx3", 16).reshape(-1, 1, 28, 28)[start:stop]
        self.labels = read("labels-idx1", 8)[start:stop]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.tensor(self.images[index]) / 255, int(self.labels[index])


def network(channels: int = 32, hidden_size: int = 128, dropout: float = 0.1) -> nn.Module:
    def block(before: int, after: int) -> list[nn.Module]:
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        return [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU()]

    layers = nn.Sequential(
        *block(1, channels),
        *block(channels, 2 * channels),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(2 * channels * 7 * 7, hidden_size),
        nn.ReLU(),
        nn.Linear(hidden_size, 10),
    )
    return layers.to(memory_format=torch.channels_last)  # Convolutions are faster that way.

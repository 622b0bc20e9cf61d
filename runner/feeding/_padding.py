"""Examples of different lengths as one tensor."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor


def padded(
    rows: Sequence[np.ndarray],
    filler: int,
    dtype: DTypeLike = np.int64,
    shape: tuple[int, ...] = (),
) -> tuple[Tensor, Tensor]:
    """Values [rows, time, *shape] with at least one position, and the mask of the real ones."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    mask = np.arange(lengths.max(initial=1)) < lengths[:, None]
    values = np.full((*mask.shape, *shape), filler, dtype)
    if rows:
        values[mask] = np.concatenate(rows)
    return torch.from_numpy(values), torch.from_numpy(mask)

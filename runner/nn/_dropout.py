"""Dropout that is cheap on a CPU."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

# Below this many elements, `bernoulli_` costs too little to matter.
_FEW = 8192
# How many places in the noise a mask may begin at, and how long it may be.
_STARTS = 1 << 20
_LONGEST = 1 << 22


class Dropout(nn.Dropout):
    """`torch.nn.Dropout`, whose masks on a CPU are random stretches of noise that is drawn once.

    Torch's seed chooses them. The elements of a mask are independent, as usual.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        if not input.is_cpu or torch.compiler.is_compiling():
            return super().forward(input)
        if input.numel() < _FEW or self.p > 0.99:
            return super().forward(input)
        return input * _mask(input, self.p)


def _mask(like: Tensor, probability: float) -> Tensor:
    noise, size = _noise(probability, like.dtype), like.numel()
    starts = torch.randint(_STARTS, (-(-size // _LONGEST),)).tolist()
    pieces = [noise[at : at + min(_LONGEST, size - n * _LONGEST)] for n, at in enumerate(starts)]
    return (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).view(like.shape)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _noise(probability: float, dtype: torch.dtype) -> Tensor:
    kept = np.random.default_rng(0).random(_STARTS + _LONGEST, np.float32) >= probability
    return torch.from_numpy(kept).to(dtype).div_(1 - probability)

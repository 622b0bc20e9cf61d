"""Dropout that is cheap on a CPU."""

import numpy as np
import torch
from torch import Tensor, nn

# Below this many elements, seeding a generator costs more than `bernoulli_` does.
_FEW = 8192


class Dropout(nn.Dropout):
    """`torch.nn.Dropout`, with masks cut from random bytes on a CPU. Torch's seed governs it."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        if not input.is_cpu or torch.compiler.is_compiling():
            return super().forward(input)
        if input.numel() < _FEW or self.p > 0.99:
            return super().forward(input)
        return input * _noise(input, self.p)


def _noise(like: Tensor, probability: float) -> Tensor:
    seed = int(torch.randint(1 << 62, ()))
    # A byte gives rates in steps of 1/256. Rounding at random makes the mean rate exact.
    threshold = int(probability * 256 + seed / (1 << 62))
    words = np.random.SFC64(seed).random_raw(like.numel() // 8 + 1)
    kept = words.view(np.uint8)[: like.numel()] >= threshold
    mask = torch.from_numpy(kept.view(np.uint8)).view(like.shape)
    return mask.to(like.dtype).mul_(256 / (256 - threshold))

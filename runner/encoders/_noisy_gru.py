"""A GRU with noisy activation functions (Gulcehre et al., 2016)."""

import math

import torch
from torch import Tensor, nn

from runner.nn import RecurrentLayer, dense

# The paper's alpha and c.
_HARD_SHARE, _NOISE_SCALE = 1.1, 0.5


class NoisyActivation(nn.Module):
    """A hard sigmoid or tanh, with half-normal noise that grows as the unit saturates."""

    def __init__(self, slope: float, low: float, high: float) -> None:
        super().__init__()
        self.slope, self.low, self.high = slope, low, high
        self.sharpness = nn.Parameter(torch.ones(1))

    def forward(self, inputs: Tensor) -> Tensor:
        linear = self.slope * inputs + (self.low + self.high) / 2
        hard = linear.clamp(self.low, self.high)
        deviation = _NOISE_SCALE * ((self.sharpness * (hard - linear)).sigmoid() - 0.5) ** 2
        noise = torch.randn_like(inputs).abs() if self.training else math.sqrt(2 / math.pi)
        return _HARD_SHARE * hard + (1 - _HARD_SHARE) * linear + inputs.sign() * deviation * noise


class NoisyGRU(nn.Module):
    """One direction, called as a batch-first `torch.nn.GRU` is."""

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.input = dense(input_size, 3 * size)
        self.gates = dense(size, 2 * size, bias=False)
        self.candidate = dense(size, size, bias=False)
        self.sigmoid, self.tanh = NoisyActivation(0.25, 0, 1), NoisyActivation(1, -1, 1)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        state, states = inputs.new_zeros(len(inputs), self.size), []
        for step in self.input(inputs).unbind(dim=1):
            gates, candidate = step.split([2 * self.size, self.size], dim=1)
            reset, keep = self.sigmoid(gates + self.gates(state)).chunk(2, dim=1)
            candidate = self.tanh(candidate + self.candidate(reset * state))
            states.append(state := keep * state + (1 - keep) * candidate)
        return torch.stack(states, dim=1), state


def bidirectional_noisy_gru(input_size: int, size: int) -> RecurrentLayer:
    layer = RecurrentLayer(input_size, size)
    for direction in "ahead", "back":
        layer.add_module(direction, NoisyGRU(input_size, size))
    return layer

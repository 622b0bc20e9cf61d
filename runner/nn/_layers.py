"""Dense layers, embeddings and norms, with our initialisation."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from runner.nn._dropout import Dropout
from runner.nn._linear import Linear

Activation = Callable[..., Tensor]


def dense(input_size: int, output_size: int, bias: bool = True) -> nn.Linear:
    """A linear layer with Glorot-uniform weights and zero biases."""
    layer = Linear(input_size, output_size, bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def embedding_table(words: int, size: int, scaled: bool = False) -> nn.Embedding:
    """A table that also suits an output layer. `scaled`: its user multiplies by sqrt(size)."""
    # Unscaled vectors must be heard beside a position signal, yet give moderate logits if tied.
    weight = torch.randn(words, size) * size ** (-0.5 if scaled else -0.25)
    return nn.Embedding.from_pretrained(weight, freeze=False)


def sinusoids(start: int, length: int, size: int, device: torch.device) -> Tensor:
    """The position signal [length, size] from position `start` on: all sines, then all cosines."""
    half = size // 2
    rates = 10000.0 ** (-torch.arange(half, device=device) / max(half - 1, 1))
    angles = torch.arange(start, start + length, device=device)[:, None] * rates
    return nn.functional.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, size % 2))


class Block(nn.Module):
    """A repeated layer: the unit that `compile` and `recompute_activations` apply to."""


class LayerNorm(nn.LayerNorm):
    """Layer normalisation of the last axis, with an epsilon of 1e-6."""

    def __init__(self, size: int) -> None:
        super().__init__(size, eps=1e-6)

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cuda or input.dtype == self.weight.dtype:
            return super().forward(input)
        # Autocast would widen the input and the output. The kernel sums in float32 anyway.
        weight, bias = self.weight.to(input.dtype), self.bias.to(input.dtype)
        with torch.autocast("cuda", enabled=False):
            return nn.functional.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class FeedForward(nn.Module):
    """Two dense layers with a ReLU and dropout between them."""

    def __init__(self, size: int, hidden_size: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.expand = dense(size, hidden_size)
        self.dropout = Dropout(dropout)
        self.contract = dense(hidden_size, size)

    def forward(self, rows: Tensor) -> Tensor:
        return self.contract(self.dropout(self.expand(rows).relu_()))


class Perceptron(nn.Module):
    """Dense layers of these sizes, each followed by the activation and dropout."""

    def __init__(
        self, input_size: int, sizes: Sequence[int], activation: Activation, dropout: float = 0.0
    ) -> None:
        super().__init__()
        widths = [input_size, *sizes]
        self.layers = nn.ModuleList(dense(*pair) for pair in pairwise(widths))
        self.activation, self.dropout = activation, Dropout(dropout)
        self.size = widths[-1]

    def forward(self, inputs: Tensor) -> Tensor:
        for layer in self.layers:
            inputs = self.dropout(self.activation(layer(inputs)))
        return inputs

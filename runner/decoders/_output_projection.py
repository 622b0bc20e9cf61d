"""How the recurrent decoder makes the vector before the logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor, nn

from runner.arguments import Fraction, NonEmpty, PositiveInt
from runner.nn import Activation, Dropout, dense
from runner.nn._layers import Perceptron


@dataclass(frozen=True)
class OutputProjection:
    """A way to make the recurrent decoder's vector before the logits.

    Args:
        build: Makes the module from the width of the joined inputs.
        size: The width of what the module gives.
    """

    kind_description = "an output projection"
    build: Callable[[int], nn.Module]
    size: int


def mlp_output(
    layer_sizes: Annotated[list[PositiveInt], NonEmpty()],
    activation: Activation = torch.tanh,
    dropout: Fraction = 0.0,
) -> OutputProjection:
    """Dense layers, each followed by the activation and dropout.

    Args:
        layer_sizes: The width of each layer.
        activation: Follows each layer.
        dropout: Follows each activation.
    """
    return OutputProjection(
        lambda width: Perceptron(width, layer_sizes, activation, dropout), layer_sizes[-1]
    )


def nonlinear_output(
    output_size: PositiveInt, activation_fn: Activation = torch.tanh, dropout: Fraction = 0.0
) -> OutputProjection:
    """One dense layer, the activation and dropout.

    Args:
        output_size: The width of the layer.
        activation_fn: Follows the layer.
        dropout: Follows the activation.
    """
    return mlp_output([output_size], activation_fn, dropout)


# A sum of dense maps of the three inputs is one dense map of them joined.
nematus_output = nonlinear_output


def maxout_output(maxout_size: PositiveInt, dropout: Fraction = 0.0) -> OutputProjection:
    """The greater of the two halves of a dense layer of twice the size.

    Args:
        maxout_size: The width of the result.
        dropout: Applies to the result.
    """
    return OutputProjection(lambda width: _Maxout(width, maxout_size, dropout), maxout_size)


class _Maxout(nn.Module):
    def __init__(self, input_size: int, size: int, dropout: float) -> None:
        super().__init__()
        self.dense, self.dropout = dense(input_size, 2 * size), Dropout(dropout)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.dropout(torch.maximum(*self.dense(inputs).chunk(2, dim=-1)))

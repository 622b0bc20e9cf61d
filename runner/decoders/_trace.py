"""What a decoder computed on its way through given tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from runner.vocabulary import PAD


@dataclass(frozen=True)
class Trace:
    """One pass of an autoregressive decoder.

    Attributes:
        tokens: [batch, time], padded with PAD.
        hidden: [batch, time, size], what the output layer reads to predict each token.
        exposed: Named values [batch, time, ...].
        positions: For a value whose last axis is an encoder's positions, their mask.
    """

    tokens: Tensor
    hidden: Tensor
    exposed: Mapping[str, Tensor] = field(default_factory=dict)
    positions: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def mask(self) -> Tensor:
        return self.tokens != PAD

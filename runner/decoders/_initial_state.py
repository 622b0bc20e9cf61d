"""How the recurrent decoder gets its first state from the encoders."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runner.arguments import Fraction
from runner.errors import SettingError
from runner.graph import Part, SequencePart, VectorPart, vector_of
from runner.nn import Dropout, dense


@dataclass(frozen=True)
class EncoderProjection:
    """A way to make the recurrent decoder's first state from its encoders.

    Args:
        build: Makes, from the encoders and `rnn_size`, a module of the list of their values. If it
            makes None, the first state is zeros.
    """

    kind_description = "an encoder projection"
    build: Callable[[list[Part], int], nn.Module | None]


def joined_size(encoders: list[Part]) -> int:
    """The width of the encoders' vectors side by side."""
    for encoder in encoders:
        if not isinstance(encoder, VectorPart):
            raise SettingError(
                f"the first state needs a vector from each encoder, and '{encoder.name}' has none",
                "encoders",
                hint="an attention can read it without its being listed here",
            )
    if not encoders:
        raise SettingError("this projection needs at least one encoder", "encoder_projection")
    return sum(encoder.output_size for encoder in encoders)


def _concatenation(encoders: list[Part], size: int) -> nn.Module:
    if joined_size(encoders) != size:
        raise SettingError(
            f"the encoders' vectors have a joint width of {joined_size(encoders)}, not {size}",
            "rnn_size",
        )
    return _Joined()


empty_initial_state = EncoderProjection(lambda encoders, size: None)
concat_encoder_projection = EncoderProjection(_concatenation)


def linear_encoder_projection(dropout: Fraction = 0.0) -> EncoderProjection:
    """A dense map of the encoders' vectors side by side.

    Args:
        dropout: Applies to the result.
    """
    return EncoderProjection(
        lambda encoders, size: nn.Sequential(
            _Joined(), dense(joined_size(encoders), size), Dropout(dropout)
        )
    )


def nematus_projection(dropout: Fraction = 0.0) -> EncoderProjection:
    """The tanh of a dense map of one encoder's mean state.

    Args:
        dropout: Applies to the mean state.
    """

    def build(encoders: list[Part], size: int) -> nn.Module:
        if len(encoders) != 1 or not isinstance(encoders[0], SequencePart):
            raise SettingError("nematus_projection needs exactly one sequence encoder", "encoders")
        return nn.Sequential(_Mean(), Dropout(dropout), dense(encoders[0].size, size), nn.Tanh())

    return EncoderProjection(build)


class _Joined(nn.Module):
    def forward(self, encoders: list[Any]) -> Tensor:
        return torch.cat(list(map(vector_of, encoders)), dim=1)


class _Mean(nn.Module):
    def forward(self, encoders: list[Any]) -> Tensor:
        states = encoders[0]
        return states.values.sum(dim=1) / states.mask.sum(dim=1, keepdim=True).clamp(min=1)

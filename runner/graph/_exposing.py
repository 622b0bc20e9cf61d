"""A part's value with named extras."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from runner.graph._values import Encoded


@dataclass(frozen=True)
class Exposing(Encoded):
    """An `Encoded` with `exposed` values [batch, time, ...], for runners and objectives to name."""

    exposed: Mapping[str, Tensor]

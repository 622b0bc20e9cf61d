"""Initializers by name."""

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn import init

from runner.arguments import Deferred, PositiveFloat
from runner.errors import SettingError, did_you_mean

InitializerName = Literal[
    "zeros",
    "ones",
    "identity",
    "orthogonal",
    "uniform",
    "normal",
    "truncated_normal",
    "glorot_uniform",
    "glorot_normal",
    "he_uniform",
    "he_normal",
    "lecun_uniform",
    "lecun_normal",
]

_FILLS: dict[str, Callable[[Tensor], Tensor]] = {
    "zeros": init.zeros_,
    "ones": init.ones_,
    "identity": init.eye_,
    "orthogonal": init.orthogonal_,
    "uniform": partial(init.uniform_, a=-1.0, b=1.0),
    "normal": init.normal_,
    "truncated_normal": init.trunc_normal_,
    "glorot_uniform": init.xavier_uniform_,
    "glorot_normal": init.xavier_normal_,
    "he_uniform": partial(init.kaiming_uniform_, nonlinearity="relu"),
    "he_normal": partial(init.kaiming_normal_, nonlinearity="relu"),
    "lecun_uniform": partial(init.kaiming_uniform_, nonlinearity="linear"),
    "lecun_normal": partial(init.kaiming_normal_, nonlinearity="linear"),
}


def get_initializer(spec: InitializerName | float, scale: PositiveFloat = 1.0) -> Deferred[Tensor]:
    """A function that fills a tensor in place, and returns it.

    Args:
        spec: A scheme's name, or a constant. "uniform" is within ±1, "normal" has deviation 1,
            and "truncated_normal" is that within ±2.
        scale: Multiplies the values.
    """
    if isinstance(spec, str) and spec in _FILLS:
        fill = _FILLS[spec]
    elif isinstance(spec, int | float) and math.isfinite(spec):
        fill = partial(init.constant_, val=spec)
    else:
        hint = did_you_mean(str(spec), _FILLS) or f"give a number, or one of {', '.join(_FILLS)}"
        raise SettingError(f"{spec!r} is not an initializer", "spec", hint=hint)
    return Deferred(_scaled, fill=fill, scale=scale)


def _scaled(tensor: Tensor, fill: Callable[[Tensor], Tensor], scale: float) -> Tensor:
    with torch.no_grad():
        return fill(tensor).mul_(scale)

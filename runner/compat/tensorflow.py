"""TensorFlow 1's optimizers, initializers and activations, as torch's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from runner.arguments import Deferred, Fraction, NonNegativeFloat, PositiveFloat, PositiveInt
from runner.schedules import InverseSquareRoot, Schedule

relu, elu, sigmoid, tanh = torch.relu, torch.nn.functional.elu, torch.sigmoid, torch.tanh


@dataclass(frozen=True)
class DecayingRate:
    """A learning rate that an old optimizer takes in place of a number."""

    kind_description = "a decaying learning rate"
    peak: float
    schedule: Schedule


def noam_decay(
    learning_rate: PositiveFloat, model_dimension: PositiveInt, warmup_steps: PositiveInt
) -> DecayingRate:
    """The rate of "Attention Is All You Need"."""
    peak = learning_rate * (model_dimension * warmup_steps) ** -0.5
    rate = DecayingRate(peak, InverseSquareRoot(warmup_steps))
    rate.schedule.built_by = rate
    return rate


class _OldOptimizer(Deferred[Optimizer]):
    def __init__(self, kind: type[Optimizer], rate: float | DecayingRate, **keywords: Any) -> None:
        self.schedule = rate.schedule if isinstance(rate, DecayingRate) else None
        super().__init__(kind, lr=rate.peak if isinstance(rate, DecayingRate) else rate, **keywords)


# `name` and `use_locking` concerned TensorFlow's graph and threads, and never changed a result.


def adam(
    learning_rate: NonNegativeFloat | DecayingRate = 0.001,
    beta1: Fraction = 0.9,
    beta2: Fraction = 0.999,
    epsilon: PositiveFloat = 1e-8,
    use_locking: bool = False,
    name: str | None = None,
) -> Deferred[Optimizer]:
    """`torch.optim.Adam`."""
    betas = float(beta1), float(beta2)
    return _OldOptimizer(torch.optim.Adam, learning_rate, betas=betas, eps=epsilon)


def adadelta(
    learning_rate: NonNegativeFloat | DecayingRate = 0.001,
    rho: Fraction = 0.95,
    epsilon: PositiveFloat = 1e-8,
    use_locking: bool = False,
    name: str | None = None,
) -> Deferred[Optimizer]:
    """`torch.optim.Adadelta`, with TensorFlow's defaults."""
    return _OldOptimizer(torch.optim.Adadelta, learning_rate, rho=rho, eps=epsilon)


def gradient_descent(
    learning_rate: NonNegativeFloat | DecayingRate,
    use_locking: bool = False,
    name: str | None = None,
) -> Deferred[Optimizer]:
    """`torch.optim.SGD`."""
    return _OldOptimizer(torch.optim.SGD, learning_rate)


def random_uniform_initializer(
    minval: float = 0,
    maxval: float | None = None,
    seed: int | None = None,
    dtype: Literal["float32"] = "float32",
) -> Deferred[Tensor]:
    """`torch.nn.init.uniform_`."""
    return _initializer(torch.nn.init.uniform_, seed, a=minval, b=1.0 if maxval is None else maxval)


def random_normal_initializer(
    mean: float = 0.0,
    stddev: NonNegativeFloat = 1.0,
    seed: int | None = None,
    dtype: Literal["float32"] = "float32",
) -> Deferred[Tensor]:
    """`torch.nn.init.normal_`."""
    return _initializer(torch.nn.init.normal_, seed, mean=mean, std=stddev)


def _initializer(
    fill: Callable[..., Tensor], seed: int | None, **keywords: Any
) -> Deferred[Tensor]:
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return Deferred(fill, generator=generator, **keywords)


float32 = "float32"

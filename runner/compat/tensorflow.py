"""TensorFlow 1's optimizers, schedules, initializers and activations, as torch's."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from runner.arguments import Count, Deferred, Fraction, NonNegativeFloat, PositiveFloat, PositiveInt
from runner.errors import Setting, SettingError
from runner.schedules import InverseSquareRoot, Schedule

relu, elu, sigmoid, tanh = torch.relu, torch.nn.functional.elu, torch.sigmoid, torch.tanh
relu6, selu, swish = torch.nn.functional.relu6, torch.selu, torch.nn.functional.silu
softplus, softsign = torch.nn.functional.softplus, torch.nn.functional.softsign

float32 = "float32"
_DType = Literal["float32"]


def leaky_relu(features: Tensor) -> Tensor:
    """With TensorFlow's slope of 0.2."""
    return torch.nn.functional.leaky_relu(features, 0.2)


def identity(features: Tensor) -> Tensor:
    """No activation."""
    return features


@dataclass(frozen=True)
class DecayingRate:
    """A learning rate that an old optimizer takes in place of a number."""

    kind_description = "a decaying learning rate"
    peak: float
    schedule: Schedule

    def __post_init__(self) -> None:
        self.schedule.built_by = self


# An old optimizer's `learning_rate`.
_Rate = NonNegativeFloat | DecayingRate


def noam_decay(
    learning_rate: PositiveFloat, model_dimension: PositiveInt, warmup_steps: PositiveInt
) -> DecayingRate:
    """The rate of "Attention Is All You Need"."""
    peak = learning_rate * (model_dimension * warmup_steps) ** -0.5
    return DecayingRate(peak, InverseSquareRoot(warmup_steps))


class GlobalStep:
    """Stands for the number of updates made so far."""

    kind_description = "the step, tf.train.get_or_create_global_step"


class _OfStep(Schedule):
    def __init__(self, share: Callable[[int], float]) -> None:
        super().__init__()
        self._share = share

    def decay(self, update: int, planned: int | None) -> float:
        return self._share(update - 1)


def inverse_sigmoid_decay(
    param: GlobalStep | type[GlobalStep],
    rate: PositiveFloat,
    min_value: NonNegativeFloat = 0.0,
    max_value: NonNegativeFloat = 1.0,
    name: str | None = None,
    dtype: _DType = "float32",
) -> DecayingRate:
    """rate / (rate + exp(step / rate)), rescaled to run from `max_value` to `min_value`."""

    def value(step: int) -> float:
        falling = rate * math.exp(-step / rate)
        return min_value + (max_value - min_value) * falling / (falling + 1)

    return _rate(value, max(min_value, max_value))


def piecewise_function(
    param: GlobalStep | type[GlobalStep],
    values: list[NonNegativeFloat],
    changepoints: list[Count],
    name: str | None = None,
    dtype: _DType = "float32",
) -> DecayingRate:
    """`values[i]` while the step is below `changepoints[i]`, and then the last value."""
    if len(values) != len(changepoints) + 1:
        raise SettingError(
            f"there must be one value more than changepoints: {len(changepoints) + 1}, "
            f"not {len(values)}",
            "values",
            related=[Setting(None, "changepoints", remark="they are listed here")],
        )
    if changepoints != sorted(changepoints):
        raise SettingError("these must be in rising order", "changepoints")
    return _rate(lambda step: values[bisect_right(changepoints, step)], max(values))


def _rate(value: Callable[[int], float], peak: float) -> DecayingRate:
    return DecayingRate(peak, _OfStep(lambda step: value(step) / (peak or 1)))


class _OldOptimizer(Deferred[Optimizer]):
    def __init__(self, kind: type[Optimizer], rate: float | DecayingRate, **keywords: Any) -> None:
        self.schedule = rate.schedule if isinstance(rate, DecayingRate) else None
        super().__init__(kind, lr=rate.peak if isinstance(rate, DecayingRate) else rate, **keywords)


# `name` and `use_locking` concerned TensorFlow's graph and threads, and never changed a result.


def adam(
    learning_rate: _Rate = 0.001,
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
    learning_rate: _Rate = 0.001,
    rho: Fraction = 0.95,
    epsilon: PositiveFloat = 1e-8,
    use_locking: bool = False,
    name: str | None = None,
) -> Deferred[Optimizer]:
    """`torch.optim.Adadelta`, with TensorFlow's defaults."""
    return _OldOptimizer(torch.optim.Adadelta, learning_rate, rho=rho, eps=epsilon)


def gradient_descent(
    learning_rate: _Rate, use_locking: bool = False, name: str | None = None
) -> Deferred[Optimizer]:
    """`torch.optim.SGD`."""
    return _OldOptimizer(torch.optim.SGD, learning_rate)


def momentum(
    learning_rate: _Rate,
    momentum: Fraction,
    use_locking: bool = False,
    name: str | None = None,
    use_nesterov: bool = False,
) -> Deferred[Optimizer]:
    """`torch.optim.SGD` with momentum."""
    nesterov = use_nesterov and momentum > 0
    return _OldOptimizer(torch.optim.SGD, learning_rate, momentum=momentum, nesterov=nesterov)


def rms_prop(
    learning_rate: _Rate,
    decay: Fraction = 0.9,
    momentum: Fraction = 0.0,
    epsilon: PositiveFloat = 1e-10,
    use_locking: bool = False,
    centered: bool = False,
    name: str | None = None,
) -> Deferred[Optimizer]:
    """`torch.optim.RMSprop`. TensorFlow adds `epsilon` under the root, so torch gets its root."""
    options = {"alpha": decay, "momentum": momentum, "eps": epsilon**0.5, "centered": centered}
    return _OldOptimizer(torch.optim.RMSprop, learning_rate, **options)


def adagrad(
    learning_rate: _Rate,
    initial_accumulator_value: PositiveFloat = 0.1,
    use_locking: bool = False,
    name: str | None = None,
) -> Deferred[Optimizer]:
    """`torch.optim.Adagrad`, with TensorFlow's defaults."""
    return _OldOptimizer(
        torch.optim.Adagrad, learning_rate, initial_accumulator_value=initial_accumulator_value
    )


def _usable_bare(make: Callable[..., Deferred[Tensor]]) -> Callable[..., Any]:
    """Let a factory also act as an initializer with its defaults, as TensorFlow's classes do."""

    @wraps(make)
    def initializer(*arguments: Any, **keywords: Any) -> Any:
        if arguments and isinstance(arguments[0], Tensor):
            return make()(arguments[0])
        return make(*arguments, **keywords)

    return initializer


@_usable_bare
def random_uniform_initializer(
    minval: float = 0,
    maxval: float | None = None,
    seed: int | None = None,
    dtype: _DType = "float32",
) -> Deferred[Tensor]:
    """`torch.nn.init.uniform_`."""
    return _initializer(torch.nn.init.uniform_, seed, a=minval, b=1.0 if maxval is None else maxval)


@_usable_bare
def random_normal_initializer(
    mean: float = 0.0,
    stddev: NonNegativeFloat = 1.0,
    seed: int | None = None,
    dtype: _DType = "float32",
) -> Deferred[Tensor]:
    """`torch.nn.init.normal_`."""
    return _initializer(torch.nn.init.normal_, seed, mean=mean, std=stddev)


@_usable_bare
def truncated_normal_initializer(
    mean: float = 0.0,
    stddev: PositiveFloat = 1.0,
    seed: int | None = None,
    dtype: _DType = "float32",
) -> Deferred[Tensor]:
    """`torch.nn.init.trunc_normal_`, within two deviations."""
    bounds = {"a": mean - 2 * stddev, "b": mean + 2 * stddev}
    return _initializer(torch.nn.init.trunc_normal_, seed, mean=mean, std=stddev, **bounds)


@_usable_bare
def glorot_uniform_initializer(
    seed: int | None = None, dtype: _DType = "float32"
) -> Deferred[Tensor]:
    """`torch.nn.init.xavier_uniform_`."""
    return _initializer(torch.nn.init.xavier_uniform_, seed)


@_usable_bare
def glorot_normal_initializer(
    seed: int | None = None, dtype: _DType = "float32"
) -> Deferred[Tensor]:
    """`torch.nn.init.xavier_normal_`."""
    return _initializer(torch.nn.init.xavier_normal_, seed)


@_usable_bare
def xavier_initializer(
    uniform: bool = True, seed: int | None = None, dtype: _DType = "float32"
) -> Deferred[Tensor]:
    """Either of Glorot's."""
    return (glorot_uniform_initializer if uniform else glorot_normal_initializer)(seed=seed)


@_usable_bare
def orthogonal_initializer(
    gain: float = 1.0, seed: int | None = None, dtype: _DType = "float32"
) -> Deferred[Tensor]:
    """`torch.nn.init.orthogonal_`."""
    return _initializer(torch.nn.init.orthogonal_, seed, gain=gain)


@_usable_bare
def constant_initializer(value: float = 0.0, dtype: _DType = "float32") -> Deferred[Tensor]:
    """`torch.nn.init.constant_`."""
    return Deferred(torch.nn.init.constant_, val=value)


@_usable_bare
def zeros_initializer(dtype: _DType = "float32") -> Deferred[Tensor]:
    """`torch.nn.init.zeros_`."""
    return Deferred(torch.nn.init.zeros_)


@_usable_bare
def ones_initializer(dtype: _DType = "float32") -> Deferred[Tensor]:
    """`torch.nn.init.ones_`."""
    return Deferred(torch.nn.init.ones_)


def _initializer(
    fill: Callable[..., Tensor], seed: int | None, **keywords: Any
) -> Deferred[Tensor]:
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return Deferred(fill, generator=generator, **keywords)

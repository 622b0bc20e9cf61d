"""Neural Monkey's functions of the step, as learning rates."""

import math
from bisect import bisect_right
from collections.abc import Callable
from typing import Literal

from runner.arguments import Count, NonNegativeFloat, PositiveFloat
from runner.compat.tensorflow import DecayingRate
from runner.errors import Setting, SettingError
from runner.schedules import Schedule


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
    dtype: Literal["float32"] = "float32",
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
    dtype: Literal["float32"] = "float32",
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
    rate = DecayingRate(peak, _OfStep(lambda step: value(step) / (peak or 1)))
    rate.schedule.built_by = rate
    return rate

"""How the learning rate moves. The optimizer's own rate is the peak."""

import math

from runner.arguments import Count, PositiveFloat, PositiveInt
from runner.errors import SettingError

__all__ = ["Constant", "CosineDecay", "InverseSquareRoot", "LinearDecay", "Schedule"]


class Schedule:
    """A linear warm-up over `warmup_steps` updates, and then whatever `decay` says.

    Args:
        warmup_steps: The updates over which the rate rises in a straight line to its peak.
        warmup_epochs: The same in epochs, in its place.
    """

    kind_description = "a learning rate schedule"
    # The object that made this schedule. Messages point at its section if this has none.
    built_by: object = None
    warmup_epochs: float | None = None

    def __init__(self, warmup_steps: Count = 0, warmup_epochs: PositiveFloat | None = None) -> None:
        if warmup_steps and warmup_epochs:
            raise SettingError("give warmup_steps or warmup_epochs, not both", "warmup_epochs")
        self.warmup_steps, self.warmup_epochs = warmup_steps, warmup_epochs

    def factor(self, update: int, planned: int | None) -> float:
        """The share of the peak rate for this update, counted from 1, of `planned` in the run."""
        if update <= self.warmup_steps:
            return update / self.warmup_steps
        return self.decay(update, planned)

    def decay(self, update: int, planned: int | None) -> float:
        """The share of the peak rate for an update after the warm-up."""
        raise NotImplementedError


class Constant(Schedule):
    """Warm up, and stay at the peak."""

    def decay(self, update: int, planned: int | None) -> float:
        return 1.0


class InverseSquareRoot(Schedule):
    """Warm up, and fall with the square root of the number of updates."""

    def __init__(
        self, warmup_steps: PositiveInt | None = None, warmup_epochs: PositiveFloat | None = None
    ) -> None:
        if not (warmup_steps or warmup_epochs):
            raise SettingError("this schedule needs warmup_steps or warmup_epochs")
        super().__init__(warmup_steps or 0, warmup_epochs)

    def decay(self, update: int, planned: int | None) -> float:
        return math.sqrt(self.warmup_steps / update)


class LinearDecay(Schedule):
    """Warm up, and fall in a straight line to zero after `total_steps` updates.

    By default that is the end of the run, as `epochs` or `max_steps` sets it.

    Args:
        total_steps: The updates, warm-up included, after which the rate is zero.
    """

    def __init__(
        self,
        warmup_steps: Count = 0,
        total_steps: PositiveInt | None = None,
        warmup_epochs: PositiveFloat | None = None,
    ) -> None:
        super().__init__(warmup_steps, warmup_epochs)
        self.total_steps = total_steps

    def decay(self, update: int, planned: int | None) -> float:
        total = self.total_steps or planned
        if total is None:
            raise ValueError("the run has no set length, so its schedule needs total_steps")
        return max(0.0, (total + 1 - update) / max(1, total - self.warmup_steps))


class CosineDecay(LinearDecay):
    """As `LinearDecay`, along half a cosine wave."""

    def decay(self, update: int, planned: int | None) -> float:
        return (1 - math.cos(math.pi * super().decay(update, planned))) / 2

"""Schedulers of torch's: whether each counts updates or epochs, and how long the run is."""

import inspect
import math
from typing import Any, Literal, NamedTuple

from torch.optim import lr_scheduler

from runner.arguments import Deferred
from runner.errors import Problem, Setting, warning
from runner.trainers import GenericTrainer

Unit = Literal["update", "epoch"]

_PER_UPDATE = lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR
# The arguments that say after how many of its steps a scheduler has had its first full effect.
_HORIZONS = "step_size", "milestones", "T_max", "T_0", "total_iters"
# A horizon of at least this share of the run's updates was hardly meant to count epochs.
_SHARE_OF_UPDATES = 0.1


class Pace(NamedTuple):
    """How many updates a trainer makes in the run, and in an epoch, where that is known."""

    updates: int | None
    per_epoch: float | None


def is_a(schedule: object, kinds: Any) -> bool:
    kind = getattr(schedule, "function", None)
    return isinstance(kind, type) and issubclass(kind, kinds)


def waits_for_plateaus(trainer: GenericTrainer) -> bool:
    """Whether its scheduler follows the validation scores."""
    return is_a(trainer.schedule, lr_scheduler.ReduceLROnPlateau)


def unit_of(trainer: GenericTrainer, pace: Pace) -> tuple[Unit, bool]:
    """How often the trainer's scheduler is stepped, and whether that is beyond doubt."""
    schedule = trainer.schedule
    if trainer.schedule_unit is not None:
        return trainer.schedule_unit, True
    if (
        not isinstance(schedule, Deferred)
        or is_a(schedule, _PER_UPDATE)
        or waits_for_plateaus(trainer)
    ):
        return "update", True
    if pace.per_epoch is None:
        return "update", True
    if (horizon := _horizon(schedule)) is None:
        return "update", False
    if pace.updates is None:
        return "epoch", False
    if horizon <= math.ceil(pace.updates / pace.per_epoch):
        return "epoch", True
    # torch's defaults, and a recipe that is tried for fewer epochs, go beyond the run.
    is_long = horizon >= _SHARE_OF_UPDATES * pace.updates
    return "update" if is_long else "epoch", False


def _horizon(schedule: Deferred[Any]) -> float | None:
    """How many of its steps the scheduler takes to do what it does, or None if it does not say."""
    if not getattr(schedule.function, "__module__", "").startswith("torch."):
        return None
    defaults = inspect.signature(schedule.function).parameters.items()
    given = {name: each.default for name, each in defaults} | schedule.keywords
    if is_a(schedule, lr_scheduler.ExponentialLR):
        # The steps in which it takes a hundredth off the rate.
        return 0.01 / abs(math.log(given["gamma"])) if 0 < given["gamma"] != 1 else None
    if inner := given.get("schedulers"):
        horizons = [_horizon(each) for each in inner if isinstance(each, Deferred)]
        return max(filter(None, horizons), default=None)
    found = next((given[name] for name in _HORIZONS if name in given), None)
    return min(found, default=None) if isinstance(found, list | tuple) else found


def unit_problem(trainer: GenericTrainer, pace: Pace) -> Problem | None:
    unit, is_certain = unit_of(trainer, pace)
    if is_certain:
        return None
    other = "epoch" if unit == "update" else "update"
    return warning(
        f"this scheduler is stepped after each {unit}, and its settings leave open whether they "
        f"count those or {other}s",
        Setting(trainer, "schedule"),
        f'say which with schedule_unit="{unit}" or "{other}"',
    )


def length_arguments(schedule: Deferred[Any], unit: Unit, pace: Pace) -> dict[str, int]:
    """What `OneCycleLR` needs to know of the run, unless its section says so itself."""
    if not is_a(schedule, lr_scheduler.OneCycleLR) or schedule.keywords.get("total_steps"):
        return {}
    per_epoch = 1 if unit == "epoch" else pace.per_epoch and math.ceil(pace.per_epoch)
    if schedule.keywords.get("epochs"):
        return {"steps_per_epoch": per_epoch} if per_epoch else {}
    if pace.updates is None:
        return {}
    steps = pace.updates / pace.per_epoch if unit == "epoch" and pace.per_epoch else pace.updates
    return {"total_steps": max(1, math.ceil(steps))}

"""What is minimised, and how."""

from runner.trainers._exposed import ExposedValueObjective
from runner.trainers._objective import CostObjective, Objective
from runner.trainers._trainers import (
    CrossEntropyTrainer,
    DelayedUpdateTrainer,
    GenericTrainer,
    MultitaskTrainer,
    Trainer,
)

__all__ = [
    "CostObjective",
    "CrossEntropyTrainer",
    "DelayedUpdateTrainer",
    "ExposedValueObjective",
    "GenericTrainer",
    "MultitaskTrainer",
    "Objective",
    "Trainer",
]

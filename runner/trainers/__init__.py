"""Objectives say what training minimises, and trainers say how."""

from runner.trainers._objectives import (
    CostObjective,
    ExposedValueObjective,
    GeneratorObjective,
    Objective,
)
from runner.trainers._preferences import Comparison, PreferenceObjective, Reference, side_by_side
from runner.trainers._reinforcement import (
    ReinforceObjective,
    SelfCriticalObjective,
    sentence_bleu,
    sentence_gleu,
)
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
    "GeneratorObjective",
    "GenericTrainer",
    "MultitaskTrainer",
    "Objective",
    "PreferenceObjective",
    "ReinforceObjective",
    "SelfCriticalObjective",
    "Trainer",
    "sentence_bleu",
    "sentence_gleu",
]

"""Experiments: checking, training and running one, and its run folder."""

from runner.experiment._experiment import Experiment
from runner.experiment._inference import RunnerResult
from runner.experiment._signals import Interrupted

__all__ = ["Experiment", "Interrupted", "RunnerResult"]

"""`runner init`: `_survey` finds the task that a data file holds, and `_recipes` writes its INI."""

from runner.starting._recipes import experiment_text
from runner.starting._survey import Request, Survey

__all__ = ["Request", "Survey", "experiment_text"]

"""Hooks, which are told what happens in training, and trackers, which pass that on."""

from runner.hooks._hook import EVENTS, Hook, Record, Run
from runner.hooks._trackers import MLflow, WandB

# What users may name. The other imports above are for runner's own packages.
__all__ = ["Hook", "MLflow", "Record", "Run", "WandB"]

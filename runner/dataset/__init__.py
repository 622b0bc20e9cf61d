"""Datasets: named series of equal length, read from files or derived from one another."""

from runner.dataset._dataset import Dataset
from runner.dataset._load import load, unopened
from runner.dataset._mixture import mix
from runner.dataset._options import BatchingScheme, Output
from runner.dataset._torch import from_torch

__all__ = [
    "BatchingScheme",
    "Dataset",
    "Output",
    "from_torch",
    "load",
    "mix",
    "unopened",
]

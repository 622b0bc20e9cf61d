"""Datasets as tensors: fields say how a series is read, a corpus encodes it, a feed batches it."""

from runner.feeding._arrays import Array, Frames
from runner.feeding._batch import Batch
from runner.feeding._corpus import Corpus
from runner.feeding._feed import TrainingFeed
from runner.feeding._fields import ExampleError, Field, Tokens
from runner.feeding._statistics import Statistics

__all__ = [
    "Array",
    "Batch",
    "Corpus",
    "ExampleError",
    "Field",
    "Frames",
    "Statistics",
    "Tokens",
    "TrainingFeed",
]

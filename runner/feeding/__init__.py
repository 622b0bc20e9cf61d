"""Datasets as tensors: fields say how a series is read, a corpus encodes it, a feed batches it."""

from runner.feeding._arrays import Array, Frames
from runner.feeding._fields import ExampleError, Field, Tokens

__all__ = [
    "Array",
    "ExampleError",
    "Field",
    "Frames",
    "Tokens",
]

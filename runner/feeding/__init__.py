"""Datasets as tensors: fields say how a series is read, a corpus encodes it, a feed batches it."""

from runner.feeding._batching import Batch, Window
from runner.feeding._corpus import Corpus, Statistics
from runner.feeding._feed import Feed, TrainingFeed
from runner.feeding._fields import (
    Array,
    Arrays,
    ExampleError,
    Field,
    Frames,
    Tokens,
    padded,
    text_tokens,
)

# What users may name. The other imports above are for runner's own packages.
__all__ = [
    "Array",
    "ExampleError",
    "Field",
    "Frames",
    "Tokens",
]

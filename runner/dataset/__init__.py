"""Datasets: named series of equal length, read from files or derived from one another."""

from runner.dataset._dataset import BatchingScheme, Dataset, LengthFilter, Output
from runner.dataset._files import NumberedLines, read_given_lines
from runner.dataset._from_file import from_file
from runner.dataset._load import Mixture, load, mix, unopened
from runner.dataset._loading import Examples, Loaded, Loading, Task, is_loader
from runner.dataset._series import InMemory, Read
from runner.dataset._split import Split, split
from runner.dataset._torch import IndexedDataset, IterableItems, LoaderDataset, from_torch
from runner.dataset._windows import TextWindow, from_text

# What users may name. The other imports above are for runner's own packages.
__all__ = [
    "BatchingScheme",
    "Dataset",
    "Output",
    "from_file",
    "from_text",
    "from_torch",
    "load",
    "mix",
    "split",
    "unopened",
]

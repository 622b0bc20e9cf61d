"""A declarative experiment runner on PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.experiment import Experiment

__all__ = ["Experiment"]


def __getattr__(name: str) -> Any:
    # Imported on use, so that `runner --help` and `runner.config` do not wait for torch.
    if name == "Experiment":
        return import_module("runner.experiment").Experiment
    raise AttributeError(f"module 'runner' has no attribute {name!r}")

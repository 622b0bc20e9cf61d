"""The INI language: reading, checking and building experiments. It never imports torch."""

from runner.config.builder import (
    ConfigBuildException,
    ConfigInvalidValueException,
    build_object,
    instantiate_class,
)
from runner.config.values import ClassSymbol, ObjectRef

__all__ = [
    "ClassSymbol",
    "ConfigBuildException",
    "ConfigInvalidValueException",
    "ObjectRef",
    "build_object",
    "instantiate_class",
]

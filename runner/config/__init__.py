"""The INI language: reading, checking and building experiments. It never imports torch."""

from runner.config._planning import gets_name
from runner.config._sections import is_bare
from runner.config._syntax import REFERENCE
from runner.config.builder import (
    ConfigBuildException,
    ConfigInvalidValueException,
    build_object,
    instantiate_class,
)
from runner.config.values import ClassSymbol, ObjectRef

# What users may name. The other imports above are for runner's own packages.
__all__ = [
    "ClassSymbol",
    "ConfigBuildException",
    "ConfigInvalidValueException",
    "ObjectRef",
    "build_object",
    "instantiate_class",
]

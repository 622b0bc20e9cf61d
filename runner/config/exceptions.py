"""What building raises. Each exception carries its `diagnostics`."""

from runner.errors import RunnerError


class ConfigBuildException(RunnerError):
    """An experiment, or a section of it, could not be built."""


class ConfigInvalidValueException(ConfigBuildException):
    """`build_object` or `instantiate_class` found a mistake before building anything."""

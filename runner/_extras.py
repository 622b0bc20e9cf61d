"""Libraries that only some experiments need."""

from importlib import import_module
from typing import Any

from runner.errors import SettingError


def require(module: str, extra: str) -> Any:
    """Import a module, or say which extra brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise SettingError(
            f"this needs the package '{error.name}', which is not installed",
            hint=f"install runner with its '{extra}' extra: pip install '.[{extra}]' in its folder",
        ) from None

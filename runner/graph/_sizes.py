"""Sizes that do not fit, blamed on the settings of both sides."""

from dataclasses import replace

from runner.errors import Setting, SettingError
from runner.graph._part import Part


def require_equal_sizes(what: str, size: int, setting: str | Setting, other: Part) -> None:
    """Refuse a `size`, described as `what`, that is not the width of `other`."""
    if size != other.size:
        remark = f"the width of '{other.name}' is set here"
        raise SettingError(
            f"{what} is {size}, but '{other.name}' has width {other.size}; they must be equal",
            setting,
            related=[replace(other.size_source, remark=remark)],
        )


def require_divisible(size: int, source: Setting, heads: int, setting: str | Setting) -> None:
    """Refuse a number of heads that does not divide the `size` that `source` sets."""
    if size % heads:
        divisors = [str(each) for each in range(1, min(size, 32) + 1) if size % each == 0]
        raise SettingError(
            f"a width of {size} cannot be split evenly among {heads} heads",
            setting,
            hint=f"use one of {', '.join(divisors)}",
            related=[replace(source, remark="the width is set here")],
        )

"""The INI language's own kinds of value, and helpers that walk through nested values."""

import enum
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Final

# The positions that lead to an item of nested lists, tuples and dicts.
Index = tuple[int, ...]

_REFERENCE = re.compile(r"<([^\W\d][\w-]*(?:\.[^\W\d_]\w*)*)>")


@dataclass(frozen=True)
class ObjectRef:
    """`<section>` or `<section.attribute>`: the object that another section builds."""

    expression: str

    @staticmethod
    def parse(text: object) -> "ObjectRef | None":
        """The reference that a string such as "<encoder>" spells, or None for anything else."""
        match = _REFERENCE.fullmatch(text) if isinstance(text, str) else None
        return ObjectRef(match[1]) if match else None

    @property
    def name(self) -> str:
        return self.expression.partition(".")[0]

    @property
    def attributes(self) -> tuple[str, ...]:
        return tuple(self.expression.split(".")[1:])

    def __str__(self) -> str:
        return f"<{self.expression}>"


@dataclass(frozen=True)
class ClassSymbol:
    """A dotted name, such as `torch.optim.AdamW`, that is not imported yet."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class WithSecrets:
    """A value whose secrets are replaced by variables, as in `"db://me:{PASSWORD}@host"`.

    `parts` alternates between text and a variable's name, and starts and ends with text. If the
    value is no string (`is_text` is False), it is one whole variable, as in `$PIN`.
    """

    parts: tuple[str, ...]
    is_text: bool = True


class _Invalid(enum.Enum):
    INVALID = enum.auto()

    def __repr__(self) -> str:
        return "INVALID"


# Replaces a value whose mistake is already reported, so that it causes no further messages.
INVALID: Final = _Invalid.INVALID


def leaves(value: Any, index: Index = ()) -> Iterator[tuple[Index, Any]]:
    """Each item that is not itself a list, tuple or dict, with the index that leads to it."""
    if type(value) not in (list, tuple, dict):
        yield index, value
        return
    for position, item in enumerate(value.values() if type(value) is dict else value):
        yield from leaves(item, (*index, position))


def references(value: Any) -> list[tuple[Index, ObjectRef]]:
    return [(index, leaf) for index, leaf in leaves(value) if isinstance(leaf, ObjectRef)]


def map_leaves(value: Any, change: Callable[[Index, Any], Any], index: Index = ()) -> Any:
    if type(value) is dict:
        return {
            key: map_leaves(item, change, (*index, position))
            for position, (key, item) in enumerate(value.items())
        }
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, change, (*index, at)) for at, item in enumerate(value))
    return change(index, value)


def item_at(value: Any, index: Index) -> tuple[Any, Index]:
    """Follow `index` as far as the value is nested. Return that item and the unused positions."""
    while index and type(value) in (list, tuple, dict):
        value, index = list(value.values() if type(value) is dict else value)[index[0]], index[1:]
    return value, index

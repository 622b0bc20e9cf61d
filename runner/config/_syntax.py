"""What the parsers produce: values as they were written, before variables are expanded."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.errors import Diagnostic, Location

KEY = re.compile(r"[\w.-]+")
SECTION_NAME = re.compile(r"[^\s\[\]:](?:[^\[\]:\r\n]*[^\s\[\]:])?")
VARIABLE_NAME = re.compile(r"[^\W\d][\w-]*")
DOTTED_NAME = re.compile(r"[^\W\d]\w*(?:\.[^\W\d]\w*)+")
REFERENCE = re.compile(r"<([^\W\d][\w-]*(?:\.[^\W\d_]\w*)*)>")
CHARACTERS = {"TAB": "\t", "NEWLINE": "\n", "QUOTE": '"'}
DICT_KEY_TYPES = (str, int, float, type(None))

VARS, DEFAULT, INCLUDE = SPECIAL_SECTIONS = ("vars", "DEFAULT", "include")


@dataclass(frozen=True, slots=True)
class Constant:
    """A value that needs no expansion. `spelling` is how it was written, if without quotes."""

    value: Any
    location: Location
    spelling: str | None = None


@dataclass(frozen=True, slots=True)
class Variable:
    """`$name`, or `{name!conversion:spec}` in a string."""

    name: str
    location: Location
    conversion: str = ""
    spec: tuple["str | Variable", ...] = ()


@dataclass(frozen=True, slots=True)
class Template:
    """A string with variables in it."""

    parts: tuple[str | Variable, ...]
    location: Location


@dataclass(frozen=True, slots=True)
class Collection:
    """A list, a tuple or a dict. Only a dict has `keys`."""

    kind: type
    items: tuple["Node", ...]
    keys: tuple["Node", ...]
    location: Location


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A value with mistakes. They wait here, since an override may replace the value."""

    mistakes: tuple[Diagnostic, ...]
    location: Location


Node = Constant | Variable | Template | Collection | Unreadable


@dataclass(frozen=True, slots=True)
class BareText:
    """An override without quotes or brackets, which is a string if its argument takes one.

    Attributes:
        mistakes: Why it is no other value either, if it is none.
    """

    text: str
    mistakes: tuple[Diagnostic, ...] = ()


@dataclass(frozen=True, eq=False, slots=True)
class Assignment:
    """`key[variant]=value`. `folder` is what `{HERE}` means in it."""

    key: str
    variant: str | None
    location: Location
    node: Node
    folder: Path
    from_override: bool = False
    bare: BareText | None = None


@dataclass
class Block:
    """A section as written. `assignments` is keyed by lower-case key and by variant."""

    name: str
    location: Location
    parent: str | None = None
    parent_location: Location | None = None
    assignments: dict[tuple[str, str | None], Assignment] = field(default_factory=dict)
    damaged: bool = False
    from_override: bool = False

    def assign(self, assignment: Assignment) -> None:
        self.assignments[assignment.key.lower(), assignment.variant] = assignment


def variables_in(node: Node | str) -> Iterator[str]:
    """The names of the variables that a value uses, or, if it is unreadable, seems to use."""
    match node:
        case Variable(name=name, spec=children):
            yield name
            yield from (inner for child in children for inner in variables_in(child))
        case Template(parts=parts):
            yield from (name for part in parts for name in variables_in(part))
        case Collection(items=items, keys=keys):
            yield from (name for item in (*keys, *items) for name in variables_in(item))
        case Unreadable(location=location):
            yield from re.findall(r"[${](\w+)", location.text)

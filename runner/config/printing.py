"""From values to INI text that reads back as the same values."""

import numbers
import re
import sys
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import PurePath
from typing import Any

from runner.config._syntax import (
    CHARACTERS,
    DICT_KEY_TYPES,
    DOTTED_NAME,
    KEY,
    REFERENCE,
    SECTION_NAME,
    SPECIAL_SECTIONS,
)
from runner.config.limits import MAX_NESTING
from runner.config.values import ClassSymbol, ObjectRef, WithSecrets

_WIDTH = 100
_NAMES = {character: name for name, character in CHARACTERS.items()}


def format_value(value: Any) -> str:
    """A value as one line of INI text.

    A path becomes a string, and a class or module-level function its dotted name.

    Raises:
        ValueError: If the language has no way to write the value.
    """
    return _format(value, 0)


def format_document(sections: Mapping[str, Mapping[str, Any]]) -> str:
    """A flat INI file, without variables, includes or inheritance, from `Document.plain()`.

    Raises:
        ValueError: If the language has no way to write a name or a value.
    """
    paragraphs = []
    for name, values in sections.items():
        if not SECTION_NAME.fullmatch(name) or name in SPECIAL_SECTIONS:
            raise ValueError(f"{name!r} cannot be the name of an ordinary section")
        lines = [f"[{name}]"]
        for key, value in values.items():
            try:
                lines.append(_assignment(key, value))
            except ValueError as error:
                raise ValueError(f"[{name}] {key}: {error}") from None
        paragraphs.append("\n".join(lines) + "\n")
    return "\n".join(paragraphs)


def _assignment(key: str, value: Any) -> str:
    if not KEY.fullmatch(key):
        raise ValueError("this is not a valid key")
    text = format_value(value)
    if len(key) + len(text) >= _WIDTH and isinstance(value, list | tuple | dict):
        rows = "".join(f"    {item},\n" for item in _items(value, 0))
        text = f"{text[0]}\n{rows}{text[-1]}"
    return f"{key}={text}"


def _format(value: Any, depth: int) -> str:
    if value is None or isinstance(value, bool):
        return str(value)
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value))
    if isinstance(value, str | PurePath):
        return _string([value if isinstance(value, str) else str(value)])
    if isinstance(value, WithSecrets):
        return _string(value.parts) if value.is_text else f"${value.parts[1]}"
    if isinstance(value, ObjectRef | ClassSymbol):
        pattern = REFERENCE if isinstance(value, ObjectRef) else DOTTED_NAME
        if not pattern.fullmatch(str(value)):
            raise ValueError(f"'{value}' is not a valid name")
        return str(value)
    if not isinstance(value, list | tuple | dict):
        return _dotted_name(value)
    inside = ", ".join(_items(value, depth))
    if isinstance(value, tuple):
        return f"({inside},)" if len(value) == 1 else f"({inside})"
    return f"[{inside}]" if isinstance(value, list) else f"{{{inside}}}"


def _items(value: list[Any] | tuple[Any, ...] | dict[Any, Any], depth: int) -> list[str]:
    if depth == MAX_NESTING:
        raise ValueError(f"the value is nested more than {MAX_NESTING} deep")
    if not isinstance(value, dict):
        return [_format(item, depth + 1) for item in value]
    if not all(isinstance(key, DICT_KEY_TYPES) for key in value):
        raise ValueError("a dict's key must be a string, a number or a constant")
    return [f"{_format(key, 0)}: {_format(item, depth + 1)}" for key, item in value.items()]


def _string(parts: Sequence[str]) -> str:
    """A quoted string of texts and the names of variables, in turns."""
    text = "".join(parts)
    quote = "'" if '"' in text and "'" not in text else '"'

    def spell(character: str) -> str:
        if character in "{}":
            return character * 2
        if character.isprintable() and character != quote:
            return character
        return "{" + _NAMES.get(character, f"U+{ord(character):04X}") + "}"

    def escape(part: str) -> str:
        # A lone % stands for itself, but %% reads as one.
        return "".join(map(spell, re.sub(r"%{2,}", r"\g<0>\g<0>", part)))

    written = (f"{{{part}}}" if index % 2 else escape(part) for index, part in enumerate(parts))
    return quote + "".join(written) + quote


def _dotted_name(value: Any) -> str:
    module = getattr(value, "__module__", None)
    # Functions that torch writes in C have a qualified name that leads nowhere.
    for name in (getattr(value, "__qualname__", None), getattr(value, "__name__", None)):
        if isinstance(module, str) and name and DOTTED_NAME.fullmatch(f"{module}.{name}"):
            pieces = name.split(".")
            found = reduce(lambda on, key: getattr(on, key, None), pieces, sys.modules.get(module))
            if found is value:
                return f"{module}.{name}"
    raise ValueError(f"an object of type {type(value).__name__} cannot be written in an INI file")

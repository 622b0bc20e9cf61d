"""From values back to INI text that reads as the same values, with secrets left out."""

import inspect
import numbers
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import PurePath
from typing import Any

from runner import secrets
from runner.config._syntax import (
    CHARACTERS,
    DICT_KEY_TYPES,
    DOTTED_NAME,
    KEY,
    MAX_NESTING,
    SECTION_NAME,
    SPECIAL_SECTIONS,
)
from runner.config.document import Document, OutsideValue
from runner.config.names import current_name, is_built_in, public_name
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
        parse = ObjectRef.parse if isinstance(value, ObjectRef) else DOTTED_NAME.fullmatch
        if not parse(str(value)):
            raise ValueError(f"'{value}' is not a valid name")
        return current_name(str(value))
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
    is_defined = inspect.isclass(value) or inspect.isfunction(value)
    is_ready_evaluator = str(module).startswith("runner.evaluators")
    if (
        (is_defined or is_ready_evaluator)
        and is_built_in(module)
        and (public := public_name(value))
    ):
        return f"runner.{public}"
    # Functions that torch writes in C have a qualified name that leads nowhere.
    for name in (getattr(value, "__qualname__", None), getattr(value, "__name__", None)):
        if isinstance(module, str) and name and DOTTED_NAME.fullmatch(f"{module}.{name}"):
            pieces = name.split(".")
            found = reduce(lambda on, key: getattr(on, key, None), pieces, sys.modules.get(module))
            if found is value:
                return f"{module}.{name}"
    raise ValueError(f"an object of type {type(value).__name__} cannot be written in an INI file")


@dataclass
class Withheld:
    """An experiment's values as they may be stored or shown.

    Attributes:
        sections: As `Document.plain()`, with a `WithSecrets` for each value that held a secret.
        secrets: The text of each secret, by the name of the variable that stands for it.
    """

    sections: dict[str, dict[str, Any]] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)


def withhold_secrets(document: Document) -> Withheld:
    """Replace each secret in a document by a variable.

    A secret that came from a variable keeps that name. Others get one like `DB_URL_SECRET`.
    """
    # A variable that is a secret in one place is a secret everywhere, so look twice.
    return _withhold(document, set(_withhold(document, set()).secrets.values()))


def _withhold(document: Document, known: set[str]) -> Withheld:
    result = Withheld()
    for name, section in (document.sections | document.set_aside).items():
        result.sections[name] = {}
        for key, entry in section.entries.items():
            new_name = re.sub(r"\W|^(?=\d)", "_", f"{name}_{key}_secret").upper()
            withholder = _Withholder(entry.outside_values, new_name, known, result.secrets)
            result.sections[name][key] = withholder.withhold(key, entry.value)
    result.sections = {name: result.sections[name] for name in document.sections}
    return result


@dataclass
class _Withholder:
    """Takes the secrets out of one entry's value, and collects them in `found`."""

    outside_values: tuple[OutsideValue, ...]
    new_name: str
    known: set[str]
    found: dict[str, str]

    def withhold(self, key: str, value: Any) -> Any:
        hidden = [
            each for each in self.outside_values if each.text in self.known or _is_secret(each, key)
        ]
        if isinstance(value, str | PurePath):
            return self._withhold_in_text(key, value, hidden)
        for each in reversed(hidden):
            if type(each.value) is type(value) and each.value == value:
                return WithSecrets(("", self._name(each.text, each.name), ""), is_text=False)
        if type(value) is dict:
            return {
                name: self.withhold(str(name) if secrets.is_secret_name(str(name)) else key, item)
                for name, item in value.items()
            }
        if type(value) in (list, tuple):
            return type(value)(self.withhold(key, item) for item in value)
        return value

    def _withhold_in_text(self, key: str, value: str | PurePath, hidden: list[OutsideValue]) -> Any:
        text = str(value)
        spans = [
            match.span() for each in hidden for match in re.finditer(re.escape(each.text), text)
        ]
        if not spans and secrets.is_secret(key, text):
            spans = [(0, len(text))]
        names = {each.text: each.name for each in self.outside_values}
        parts, done = [], 0
        # Of two secrets that start together, the longer one holds the other.
        for start, end in sorted(spans + secrets.find(text), key=lambda span: (span[0], -span[1])):
            if start >= done:
                secret = text[start:end]
                parts += [text[done:start], self._name(secret, names.get(secret, self.new_name))]
                done = end
        return WithSecrets((*parts, text[done:])) if parts else value

    def _name(self, secret: str, wanted: str) -> str:
        """The wanted name, with a number if another secret has it already."""
        name, number = wanted, 1
        while self.found.setdefault(name, secret) != secret:
            number += 1
            name = f"{wanted}_{number}"
        return name


def _is_secret(variable: OutsideValue, key: str) -> bool:
    names = variable.name, key
    if not variable.text or variable.value is None or isinstance(variable.value, bool):
        return False
    if secrets.HIDDEN in variable.text:  # This stands in for a secret that was not given again.
        return True
    if secrets.find(variable.text) or any(map(secrets.is_certain_name, names)):
        return True
    # A small number, as in `MAX_TOKEN=512`, is a setting and not a secret.
    is_small_number = isinstance(variable.value, int | float) and len(variable.text) < 8
    return any(map(secrets.is_secret_name, names)) and not is_small_number

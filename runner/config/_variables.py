"""Turns the syntax tree of a value into the value, by expanding its variables."""

import os
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner import secrets
from runner.config._syntax import (
    CHARACTERS,
    DICT_KEY_TYPES,
    MAX_FORMAT_WIDTH,
    MAX_NESTING,
    MAX_VARIABLE_DEPTH,
    Assignment,
    BareText,
    Collection,
    Mistake,
    Node,
    PlainValue,
    Report,
    SourceText,
    Template,
    Unreadable,
    Variable,
    brief,
)
from runner.config._value_parser import parse_whole
from runner.config.document import OutsideValue, Place
from runner.config.values import INVALID, ClassSymbol, ObjectRef
from runner.errors import respell

_ITEM_SIZE = 10  # Each value counts this much towards MAX_EXPANSION, plus its characters.
_CONVERSIONS = {"r": repr, "s": str, "a": ascii}


@dataclass(frozen=True, slots=True)
class Expanded:
    """A value. `spelling` is how it was written, so that "{version}" keeps the zero of 1.10."""

    value: Any
    place: Place
    uses_time: bool = False
    size: int = _ITEM_SIZE
    nesting: int = 0
    spelling: str | None = None
    outside_values: tuple[OutsideValue, ...] = ()
    bare: BareText | None = None


class Scope:
    """The variables of an experiment. Each assignment is expanded once, on first use.

    Args:
        definitions: The entries of `[vars]`; of two with one name, the later counts.
        complete: False if definitions were lost, in which case unknown names are not reported.
        withheld: Secrets that may be missing. Those that are get a stand-in for a value, and
            are listed in `missing_secrets`.
    """

    def __init__(
        self,
        definitions: Iterable[Assignment],
        time: str,
        report: Report,
        complete: bool = True,
        withheld: Container[str] = (),
    ) -> None:
        self.environment: dict[str, str] = {}
        self.missing_secrets: set[str] = set()
        self._withheld = withheld
        self._definitions = {definition.key.lower(): definition for definition in definitions}
        self._predefined = {"TIME": time, **CHARACTERS}
        self._report = report
        self._complete = complete
        self._environment_values: dict[str, Assignment] = {}
        self._done: dict[Assignment, Expanded] = {}
        self._active: list[Assignment] = []

    def expand(self, assignment: Assignment, depth: int = 0) -> Expanded:
        """The value of an assignment, which is `INVALID` after a mistake in any part of it."""
        if assignment not in self._done:
            self._active.append(assignment)
            found = self._node(assignment.node, depth)
            self._done[assignment] = replace(found, bare=assignment.bare or found.bare)
            self._active.pop()
        return self._done[assignment]

    def _node(self, node: Node, depth: int) -> Expanded:
        try:
            match node:
                case PlainValue(value=value, spelling=spelling):
                    place = Place(node.location, spelling=spelling)
                    size = max(_size(value), len(spelling or ""))
                    return Expanded(value, place, size=size, spelling=spelling)
                case Variable():
                    return self._variable(node, depth)
                case Template():
                    text, used = self._join(node.parts, depth)
                    return _made_of(used, text, Place(node.location), _size(text))
                case Collection():
                    return self._collection(node, depth)
        except Mistake as mistake:
            self._report.add(mistake.diagnostic)
        return _invalid(node)

    def _collection(self, node: Collection, depth: int) -> Expanded:
        keys = [self._node(key, depth + 1) for key in node.keys]
        items = [self._node(item, depth + 1) for item in node.items]
        parts = keys + items
        if any(part.value is INVALID for part in parts):
            return _invalid(node)
        nesting = 1 + max((item.nesting for item in items), default=0)
        if nesting > MAX_NESTING:
            raise Mistake(f"this value is nested more than {MAX_NESTING} deep", node.location)
        values = [item.value for item in items]
        return _made_of(
            parts,
            _dictionary(keys, values) if node.kind is dict else node.kind(values),
            Place(node.location, tuple(item.place for item in items)),
            _ITEM_SIZE + sum(part.size for part in parts),
            nesting,
        )

    def _variable(self, use: Variable, depth: int) -> Expanded:
        definition = self._find(use)
        if definition is None:
            return _invalid(use)
        if isinstance(definition, str):
            found = Expanded(definition, Place(use.location), use.name == "TIME", _size(definition))
        else:
            found = self._follow(use, definition, depth)
        if self._could_be_secret(use.name, definition):
            text = found.spelling or str(found.value)
            outside = OutsideValue(use.name, text, found.value)
            # The innermost variable comes last, so its name is the one that a run asks for.
            found = replace(found, outside_values=(outside, *found.outside_values))
        return found if self._report.may_copy(found.size, use.location) else _invalid(use)

    def _could_be_secret(self, name: str, definition: Assignment | str) -> bool:
        if isinstance(definition, str):
            return name in self.missing_secrets
        is_outside = definition.from_override or definition is self._environment_values.get(name)
        return is_outside or secrets.is_certain_name(name)

    def _follow(self, use: Variable, definition: Assignment, depth: int) -> Expanded:
        if definition in self._active:
            path = [*self._active[self._active.index(definition) :], definition]
            cycle = " → ".join(brief(step.key) for step in path)
            raise Mistake(f"variables form a cycle: {cycle}", use.location)
        if definition not in self._done and depth > MAX_VARIABLE_DEPTH:
            message = f"variables depend on each other more than {MAX_VARIABLE_DEPTH} deep"
            raise Mistake(message, use.location, "define each variable above its uses")
        found = self.expand(definition, depth + 1)
        found = replace(found, place=replace(found.place, use_site=use.location))
        from_environment = definition is self._environment_values.get(use.name)
        if from_environment and not isinstance(found.value, str):
            return replace(found, spelling=self.environment[use.name])
        return found

    def _find(self, use: Variable) -> Assignment | str | None:
        name, user = use.name, self._active[-1]
        defined = self._definitions.get(name.lower())
        # A variable never refers to itself: `PATH="{PATH}:bin"` reads the environment.
        if defined and defined is not user and name in (defined.key, defined.key.lower()):
            return defined
        if name == "HERE":
            return str(user.folder)
        if name in self._predefined:
            return self._predefined[name]
        if name in os.environ:
            if name not in self._environment_values:
                text = self.environment[name] = os.environ[name]
                self._environment_values[name] = _from_environment(name, text, user.folder)
            return self._environment_values[name]
        if defined:
            return defined
        if name in self._withheld:
            self.missing_secrets.add(name)
            return f"{secrets.HIDDEN}{name}{secrets.HIDDEN}"
        if not self._complete:
            return None
        known = (definition.key for definition in self._definitions.values())
        meant = self._report.nearest(name, known)
        meant = meant or self._report.nearest(name, ["HERE", *self._predefined])
        advice = f"define it in [vars], with -v {brief(name)}=..., or in the environment"
        hint = f"did you mean '{meant}'?" if meant else advice
        fix = respell(use.location, name, meant)
        raise Mistake(f"unknown variable '{brief(name)}'", use.location, hint, fix)

    def _join(self, parts: tuple[str | Variable, ...], depth: int) -> tuple[Any, list[Expanded]]:
        """The text of a string or of a format spec, or `INVALID`, and the variables in it."""
        pieces, used = [], []
        for part in parts:
            if isinstance(part, str):
                pieces.append(part)
                continue
            found = self._node(part, depth)
            spec, used_in_spec = self._join(part.spec, depth + 1)
            used += [found, *used_in_spec]
            valid = found.value is not INVALID and spec is not INVALID
            text = _format(found, part, spec) if valid else None
            if text is not None and self._report.may_copy(len(text) if spec else 0, part.location):
                pieces.append(text)
        return "".join(pieces) if len(pieces) == len(parts) else INVALID, used


def _made_of(
    parts: list[Expanded], value: Any, place: Place, size: int, nesting: int = 0
) -> Expanded:
    """Combine expanded parts into one value, which inherits their secrets and use of `{TIME}`."""
    outside = dict.fromkeys(each for part in parts for each in part.outside_values)
    uses_time = any(part.uses_time for part in parts)
    return Expanded(value, place, uses_time, size, nesting, outside_values=tuple(outside))


def _format(found: Expanded, field: Variable, spec: str) -> str:
    if found.spelling is not None and not spec and not field.conversion:
        return found.spelling
    if any(float(number) > MAX_FORMAT_WIDTH for number in re.findall(r"\d+", spec)):
        raise Mistake(f"a width or precision may be at most {MAX_FORMAT_WIDTH}", field.location)
    try:
        value = _CONVERSIONS[field.conversion](found.value) if field.conversion else found.value
        return format(value, spec)
    except (ValueError, TypeError, OverflowError):
        kind = type(found.value).__name__
        message = f"the format '{brief(spec)}' does not suit '{brief(field.name)}', of type {kind}"
        raise Mistake(message, field.location) from None


def _dictionary(keys: list[Expanded], values: list[Any]) -> dict[Any, Any]:
    result = {}
    for key, value in zip(keys, values, strict=True):
        location = key.place.use_site or key.place.location
        if not isinstance(key.value, DICT_KEY_TYPES):
            raise Mistake("a dict's key must be a string, a number or a constant", location)
        if key.value in result:
            raise Mistake(f"duplicate key {brief(repr(key.value))} in a dict", location)
        result[key.value] = value
    return result


def _from_environment(name: str, text: str, folder: Path) -> Assignment:
    source = SourceText("<environment>", f"{name}={text}", folder)
    node = parse_whole(source, len(name) + 1)
    # Some tokens have the form `a.b.c`, and would be taken for the name of a class.
    is_name = isinstance(node, PlainValue) and isinstance(node.value, ClassSymbol)
    if isinstance(node, Unreadable) or (is_name and secrets.is_secret(name, text)):
        node = PlainValue(text, source.locate(0, len(name) + 1, len(source.lines[0])))
    return Assignment(name, None, source.locate(0, 0, len(name)), node, folder)


def _size(value: Any) -> int:
    if isinstance(value, int):
        return _ITEM_SIZE + value.bit_length() // 3
    return _ITEM_SIZE + (len(str(value)) if isinstance(value, str | ClassSymbol | ObjectRef) else 0)


def _invalid(node: Node) -> Expanded:
    return Expanded(INVALID, Place(node.location))

"""Saying what is wrong with a value, and how to fix it."""

import inspect
import re
from collections.abc import Iterator
from typing import Any, Literal, get_args

from runner.arguments import Deferred
from runner.config._annotations import (
    SCALARS,
    bare_alternatives,
    base_of,
    class_in_words,
    in_words,
    is_plain,
    may_be,
)
from runner.config._files import file_hint
from runner.config._items import item_at
from runner.config._placing import at_value
from runner.config._signatures import result_of
from runner.config._typecheck import Fault, Judge, Unbuilt
from runner.config.document import Document, Entry
from runner.config.printing import format_value
from runner.config.values import ClassSymbol, ObjectRef
from runner.errors import Diagnostic, RunnerError, did_you_mean

_MAX_SHOWN = 80
_CONSTANTS = {"true": True, "false": False, "none": None, "yes": True, "no": False}


def explain_fault(fault: Fault, entry: Entry, judge: Judge, document: Document) -> Diagnostic:
    written, inside = item_at(entry.value, fault.index)
    subject = f"an item of '{entry.key}'" if fault.index else f"'{entry.key}'"
    hint = None
    if fault.kind == "file":
        message, hint = fault.detail, file_hint(fault.value, document.folders)
    elif fault.kind == "constraint":
        message = f"{subject} must be {fault.detail}, not {shown(fault.value)}"
    elif fault.kind == "arguments":
        message, hint = f"{shown(written)} needs arguments: {fault.detail}", _own_section(written)
    else:
        given = _given(fault.value, fault.value if inside else written)
        message = f"{subject} must be {in_words(fault.expected)}, not {given}"
        hint = None if inside else next(_fixes(fault, written, judge, document), None)
    return at_value(entry, fault.index, message, hint)


def unquoted(text: str) -> Any:
    """The number or constant that a string spells, or else the string."""
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if re.fullmatch(r"[-+]?[0-9]{1,30}", text):
        return int(text)
    if re.fullmatch(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
        return float(text)
    return text


def shown(value: Any) -> str:
    try:
        text = format_value(value)
    except (TypeError, ValueError, RunnerError):
        text = getattr(value, "__name__", None) or class_in_words(type(value))
    return text if len(text) <= _MAX_SHOWN else f"{text[: _MAX_SHOWN - 1]}…"


def _given(value: Any, written: Any) -> str:
    if isinstance(value, Unbuilt):
        exact = value.exact and isinstance(value.annotation, type)
        kind = class_in_words(value.annotation) if exact else in_words(value.annotation)
    elif isinstance(value, Deferred):
        kind = in_words(Deferred[result_of(value.function)])  # type: ignore[misc]
    elif isinstance(value, type) or inspect.isroutine(value):
        kind = "a class" if isinstance(value, type) else "a function"
    else:
        kind = "a bool" if isinstance(value, bool) else class_in_words(type(value))
    if isinstance(written, ObjectRef | ClassSymbol):
        return f"{written}, which is {kind}"
    if value is None or isinstance(value, bool):
        return str(value)
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    return f"the {kind.split()[-1]} {shown(value)}" if type(value) in SCALARS else kind


def _fixes(fault: Fault, written: Any, judge: Judge, document: Document) -> Iterator[str]:
    value, members = fault.value, bare_alternatives(fault.expected)

    def fits(candidate: Any) -> bool:
        return all(found.kind != "type" for found in judge(candidate, fault.expected).faults)

    if isinstance(written, str):
        constant = unquoted(written)
        if not isinstance(constant, str) and fits(constant):
            text = written if type(constant) in (int, float) else constant
            yield f"drop the quotes: {text}"
        if written in document.sections and not all(map(is_plain, members)):
            yield f"a section is named in angle brackets: <{written}>"
        choices = [item for one in members if base_of(one) is Literal for item in get_args(one)]
        if hint := did_you_mean(written, [item for item in choices if isinstance(item, str)]):
            yield hint
    if fits([value]):
        yield f"put it in a list: {shown([written])}"
    if type(written) in (list, tuple):
        other = tuple if isinstance(value, list) else list
        if fits(other(value)):
            yield f"write it as a {other.__name__}: {shown(other(written))}"
        if len(value) == 1 and fits(value[0]):
            yield f"drop the brackets: {shown(written[0])}"
    if isinstance(written, float) and written.is_integer() and fits(int(written)):
        yield f"write {shown(int(written))}"
    if type(written) is int and written in (0, 1) and fits(bool(written)):
        yield f"write {bool(written)}"
    if (
        type(written) in (int, float, ClassSymbol)
        and not judge(str(written), fault.expected).faults
    ):
        yield f'text needs quotes: "{written}"'
    makes_objects = isinstance(value, type) or inspect.isroutine(value)
    if makes_objects and may_be(result_of(value), fault.expected):
        yield _own_section(written)
    is_dotted = isinstance(written, str) and re.fullmatch(r"\w+(\.\w+)+", written)
    if is_dotted and not all(map(is_plain, members)):
        yield f"the name of a class or function takes no quotes: {written}"


def _own_section(written: Any) -> str:
    return f"give it a section of its own, with class={shown(written)}, and name that as <section>"

"""A class or function with its arguments, from the signature that a check reads."""

import inspect
import re
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import docstring_parser

import runner
from runner.arguments import Constraint, NonEmpty, Range
from runner.config._annotations import alternatives, bare_alternatives, base_of, in_words, is_plain
from runner.config._origins import is_built_in
from runner.config._planning import gets_name
from runner.config._signatures import NO_DEFAULT, Parameter, inspect_callee
from runner.config.printing import format_value


@dataclass(frozen=True)
class Argument:
    """`example` is the default as INI text, if it can be written; or else the form of a value."""

    name: str
    kind: str
    meaning: str
    required: bool
    example: str
    # The class that all of its kind have this option from, if it is a common one.
    shared_by: str | None = None


@dataclass(frozen=True)
class Documented:
    name: str
    text: str
    arguments: list[Argument]

    @property
    def summary(self) -> str:
        return re.split(r"(?<=[^A-Z ][.])\s(?=[A-Z`])|\n", self.text)[0]


def documented(name: str, function: Callable[..., Any]) -> Documented:
    callee = inspect_callee(function)
    meanings: dict[str, str] = {}
    owners: dict[str, str] = {}
    for owner, source in _sources(function, callee.result):
        for each in _parsed(source).params:
            if each.args[0] != "attribute":
                meanings.setdefault(each.arg_name.lstrip("*"), _one_line(each.description))
                owners[each.arg_name] = owner
    arguments = []
    for key, parameter in callee.named().items():
        is_section_name = key == "name" and gets_name(callee)
        required = parameter.required and not is_section_name
        example = "" if is_section_name else _example(parameter)
        shared_by = None if key in callee.keywords else owners.get(key)
        meaning = meanings.get(key, "")
        arguments.append(Argument(key, _kind(parameter), meaning, required, example, shared_by))
    if callee.takes_args:
        arguments.append(Argument("args", "a list", "The arguments by position.", False, "[]"))
    if other := callee.other_keywords:
        meaning = meanings.get(other.name, "")
        arguments += [Argument("...", "any other key", meaning, False, "")] if meaning else []
    parsed = _parsed(function)
    paragraphs = re.split(r"\n\s*\n", parsed.description or "")
    if not is_built_in(getattr(function, "__module__", None)):
        paragraphs = paragraphs[:1]  # torch goes on with pages of formulas.
    return Documented(name, "\n".join(filter(None, map(_one_line, paragraphs))), arguments)


def written(value: Any) -> str | None:
    """A default as an INI file would have it, or None if it has no name."""
    for package, module in list(vars(runner).items()) if callable(value) else ():
        for name in () if package.startswith("_") else getattr(module, "__all__", ()):
            if vars(module).get(name) is value:
                return f"{package}.{name}"
    try:
        return format_value(value)
    except ValueError:
        return None


def _sources(function: Any, result: Any) -> Iterator[tuple[str, Any]]:
    """What may explain an argument, the nearest first, each with the name of its class."""
    yield "", function
    for base in function.__mro__[:-1] if isinstance(function, type) else ():
        yield from ((base.__name__, each) for each in (base, vars(base).get("__init__")))
    for base in getattr(base_of(result), "__mro__", ()):
        methods = (each for each in vars(base).values() if inspect.isfunction(each))
        yield from ((base.__name__, m) for m in methods if hasattr(m, "takes_common_options"))


def _parsed(source: Any) -> docstring_parser.Docstring:
    text = getattr(source, "__doc__", None) or ""
    try:
        return docstring_parser.parse(text, docstring_parser.DocstringStyle.GOOGLE)
    except docstring_parser.ParseError:
        return docstring_parser.parse(text.strip().partition("\n")[0])


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def _kind(parameter: Parameter) -> str:
    annotation, default = parameter.annotation, parameter.default
    if annotation is Any and type(default) in (bool, int, float, str):
        annotation = type(default)
    limits = [
        limit
        for member in alternatives(annotation)
        if typing.get_origin(member) is typing.Annotated
        for each in typing.get_args(member)[1:]
        if isinstance(each, Constraint) and (limit := _limit(each))
    ]
    return "; ".join([in_words(annotation), *dict.fromkeys(limits)])


def _limit(constraint: Constraint) -> str | None:
    if isinstance(constraint, NonEmpty):
        return constraint.violation([])
    return constraint.violation(float("nan")) if isinstance(constraint, Range) else None


def _example(parameter: Parameter) -> str:
    if parameter.default is not NO_DEFAULT:
        return written(parameter.default) or ""
    first = bare_alternatives(parameter.annotation)[0]
    if base_of(first) is list and (items := typing.get_args(first)):
        item = bare_alternatives(items[0])[0]
        return "" if is_plain(item) or item is Any else f"[<{parameter.name.removesuffix('s')}>]"
    return "" if is_plain(first) or first is Any else f"<{parameter.name}>"

"""Matching the keys of a section to the parameters of its class."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from types import GenericAlias
from typing import Any

from runner.compat.arguments import OLD_ARGUMENTS
from runner.config._signatures import NO_DEFAULT, Callee, Parameter
from runner.config.document import Entry, Section
from runner.errors import Diagnostic, Note

ARGS = "args"


@dataclass
class Argument:
    """An entry with its parameter. `convert` turns an old spelling's value into today's."""

    entry: Entry
    parameter: Parameter
    convert: Callable[[Any], Any] | None = None
    positional: bool = False


@dataclass
class Binding:
    """`strays` are the entries that were refused. `diagnostics` say why, and what is missing."""

    arguments: dict[str, Argument] = field(default_factory=dict)
    strays: list[Entry] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)


def bind(
    section: Section, entries: list[Entry], callee: Callee, supplied: Collection[str] = ()
) -> Binding:
    """`supplied` are the parameters that need no key."""
    binding = Binding()
    named = callee.named()
    unknown = []
    for entry in sorted(entries, key=lambda entry: entry.inherited_default):
        argument = _match(entry, callee, named)
        rival = binding.arguments.get(argument.parameter.name) if argument else None
        if argument and not rival:
            binding.arguments[argument.parameter.name] = argument
        elif not entry.inherited_default:
            binding.strays.append(entry)
            if rival:
                binding.diagnostics.append(_conflict(entry, rival.entry))
            else:
                unknown.append(entry)
    given = {*binding.arguments, *supplied, *_bind_positional(binding, callee)}
    candidates = [*callee.positional, *named.values()]
    binding.missing = list({p.name: p for p in candidates if p.required and p.name not in given})
    misspelt = set()
    for entry in unknown:
        spellings = _spellings(named)
        unset = [spelling for spelling, name in spellings.items() if name not in binding.arguments]
        nearest = _nearest(entry.key, unset) or _nearest(entry.key, list(spellings))
        misspelt.add(spellings.get(nearest or ""))
        binding.diagnostics.append(_unknown(section, entry, callee, nearest))
    if not section.damaged and (unexplained := [n for n in binding.missing if n not in misspelt]):
        binding.diagnostics.append(_missing(section, callee, unexplained))
    return binding


def takes_section_name(parameter: Parameter | None) -> bool:
    return parameter is not None and parameter.annotation is str


def _match(entry: Entry, callee: Callee, named: dict[str, Parameter]) -> Argument | None:
    folded = entry.key.lower()
    name = entry.key if entry.key in named else next((n for n in named if n.lower() == folded), "")
    if name:
        return Argument(entry, named[name])
    old = OLD_ARGUMENTS.get(folded)
    if old and old.new_name in named and named[old.new_name].built_in:
        parameter = named[old.new_name]
        if old.annotation is not None:
            parameter = replace(parameter, annotation=old.annotation, default=NO_DEFAULT)
        return Argument(entry, parameter, old.convert)
    if entry.inherited_default or folded == callee.awaited:
        return None
    if folded == ARGS and callee.takes_args:
        return Argument(entry, _args_parameter(entry, callee), positional=True)
    if callee.other_keywords:
        return Argument(entry, replace(callee.other_keywords, name=entry.key))
    return None


def _args_parameter(entry: Entry, callee: Callee) -> Parameter:
    parameters = [*callee.positional, *filter(None, [callee.other_positional])]
    lenient = any(parameter.lenient for parameter in parameters)
    if not isinstance(entry.value, list | tuple):
        return Parameter(ARGS, list)
    types = [parameter.annotation for parameter in callee.positional]
    if callee.other_positional:
        types += [callee.other_positional.annotation] * len(entry.value)
    return Parameter(ARGS, GenericAlias(tuple, tuple(types[: len(entry.value)])), lenient=lenient)


def _bind_positional(binding: Binding, callee: Callee) -> list[str]:
    """The parameters that `args=[...]` fills."""
    argument = binding.arguments.get(ARGS)
    if argument is None or not argument.positional:
        return []
    names = [parameter.name for parameter in callee.positional]
    if not isinstance(argument.entry.value, list | tuple):
        return names
    argument.entry = replace(argument.entry, value=tuple(argument.entry.value))
    names = names[: len(argument.entry.value)]
    for name in names:
        if name != ARGS and name in binding.arguments:
            binding.diagnostics.append(_conflict(binding.arguments[name].entry, argument.entry))
    return names


def _spellings(named: dict[str, Parameter]) -> dict[str, str]:
    old = {
        key: item.new_name
        for key, item in OLD_ARGUMENTS.items()
        if item.new_name in named and named[item.new_name].built_in
    }
    return old | {name: name for name in named}


def _nearest(key: str, spellings: list[str]) -> str | None:
    folded = {spelling.lower(): spelling for spelling in spellings}
    matches = get_close_matches(key.lower(), folded, n=1)
    abbreviations = [short for short in folded if short == _initials(key.lower())]
    return next((folded[match] for match in abbreviations + matches), None)


def _initials(key: str) -> str | None:
    """`lr` for `learning_rate`."""
    return "".join(word[:1] for word in key.split("_")) if "_" in key else None


def _conflict(entry: Entry, first: Entry) -> Diagnostic:
    note = Note(f"'{first.key}' is set here", first.key_location)
    message = f"'{entry.key}' and '{first.key}' set the same argument"
    return Diagnostic(message, entry.key_location, "keep one of them", (note,))


def _unknown(section: Section, entry: Entry, callee: Callee, nearest: str | None) -> Diagnostic:
    message = f"{callee.title} has no argument '{entry.key}'"
    if entry.key.lower() == callee.awaited:
        message = f"{callee.title} is given '{callee.awaited}' when it is used"
        return Diagnostic(message, entry.key_location, "remove this line")
    if entry.from_override:
        message = f"the override '{section.name}.{entry.key}' matches nothing: {message}"
        nearest = nearest and f"{section.name}.{nearest}"
    accepted = ", ".join([*callee.named(), *([ARGS] if callee.takes_args else [])])
    hint = f"did you mean '{nearest}'?" if nearest else f"it takes {accepted or 'no arguments'}"
    return Diagnostic(message, entry.key_location, hint)


def _missing(section: Section, callee: Callee, names: list[str]) -> Diagnostic:
    listed = ", ".join(f"'{name}'" for name in names)
    message = f"[{section.name}] lacks the argument{'s' * (len(names) > 1)} {listed}"
    by_key = all(name in callee.named() for name in names)
    hint = f"add {names[0]}=…" if by_key else f"{callee.title} takes them in order, as args=[…]"
    return Diagnostic(message, section.location, hint)

"""Finds the file and line of a mistake, and shows it to people and to programs."""

import os
import sys
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rich.cells import cell_len

from runner import secrets
from runner.compat.names import OLD_ARGUMENTS
from runner.config.document import Document, Entry, Section
from runner.config.names import summarize, users_frames
from runner.config.values import Index
from runner.errors import (
    Diagnostic,
    Fix,
    Location,
    Note,
    Problem,
    RunnerError,
    Setting,
    SettingError,
)

MAIN = "main"
_MAX_BUILT_BY = 100

_WIDTH = 100  # characters of a source line that are shown
_LEAD = 30  # how many of them come before the place, in a cropped line
_UNSAFE = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_COLORS = {"error": "red", "warning": "yellow", "note": "cyan", "help": "green", "place": None}


def at_value(
    entry: Entry, index: Index, message: str, hint: str | None = None, fix: Fix | None = None
) -> Diagnostic:
    """A diagnostic at an entry's value, or at the item of it that `index` leads to."""
    return Diagnostic(message, entry.locate(index), hint, _use_site(entry, index), fix=fix)


def _use_site(entry: Entry, index: Index) -> tuple[Note, ...]:
    site = entry.use_site(index)
    return (Note(f"'{entry.key}' takes the value here", site),) if site else ()


class DiagnosticLog:
    """A list of diagnostics that takes each only once."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.items: list[Diagnostic] = []
        self._seen: set[Diagnostic] = set()
        self.extend(diagnostics)

    def add(self, diagnostic: Diagnostic) -> None:
        if diagnostic not in self._seen:
            self._seen.add(diagnostic)
            self.items.append(diagnostic)

    def extend(self, diagnostics: Iterable[Diagnostic]) -> None:
        for diagnostic in diagnostics:
            self.add(diagnostic)


class Placer:
    """Turns a `Problem` into a `Diagnostic`, by remembering which section built each object."""

    def __init__(self, document: Document) -> None:
        self._document = document
        # Holding the object keeps its id from being reused.
        self._owners: dict[int, tuple[Any, str]] = {}
        self.building: str | None = None
        self.others: list[Placer] = []

    def placer_of(self, owner: Any) -> "Placer":
        """The placer of the document that built an object; by default this one."""
        return next((other for other in self.others if other.section_of(owner)), self)

    def register(self, section: str, built: Any) -> None:
        items = built if isinstance(built, list | tuple) else ()
        for owned in (built, *items):
            if owned is not None:
                self._owners.setdefault(id(owned), (owned, section))

    def section_of(self, built: Any) -> str | None:
        return self._owners.get(id(built), (None, None))[1]

    def home_of(self, owner: Any) -> str | None:
        """The section to blame for an object: its own, or that of the object that built it."""
        if owner is None:
            return self.building or MAIN
        for _ in range(_MAX_BUILT_BY):
            if section := self.section_of(owner):
                return section
            if (owner := getattr(owner, "built_by", None)) is None:
                break
        # An object that is still in its constructor belongs to no section yet.
        return self.building

    def explain(self, problem: Problem, home: str | None) -> Diagnostic:
        """Place a problem. A setting without an owner is looked up in the section `home`."""
        location, notes = self._locate(problem.setting, home)
        if problem.location:
            remark = problem.setting.remark or "the data is named here"
            notes = (Note(remark, location), *notes) if location else notes
            location = problem.location
        for setting in problem.related:
            place, uses = self._locate(setting, home)
            if place or setting.remark:
                notes += (Note(setting.remark or self._remark(setting, home), place), *uses)
        return Diagnostic(problem.message, location, problem.hint, notes, problem.severity)

    def explain_exception(
        self, error: BaseException, home: str | None, doing: str
    ) -> list[Diagnostic]:
        if isinstance(error, SettingError):
            return [replace(self.explain(item, home), cause=error) for item in error.problems]
        if isinstance(error, RunnerError):
            return list(error.diagnostics)
        location, _ = self._locate(Setting(), home)
        message = f"{doing} failed: {summarize(error)}"
        return [Diagnostic(message, location, notes=users_frames(error), cause=error)]

    def _find(self, setting: Setting, home: str | None) -> tuple[Section | None, Entry | None]:
        name = home if setting.owner is None else self.home_of(setting.owner)
        section = self._document.sections.get(name or "")
        if section is None or setting.argument is None:
            return section, None
        old = [key for key, item in OLD_ARGUMENTS.items() if item.new_name == setting.argument]
        entries = [entry for key in (setting.argument, *old) if (entry := section.entry(key))]
        return section, min(entries, key=lambda entry: entry.inherited_default, default=None)

    def _locate(
        self, setting: Setting, home: str | None
    ) -> tuple[Location | None, tuple[Note, ...]]:
        section, entry = self.placer_of(setting.owner)._find(setting, home)
        if entry is None:
            return section.location if section else None, ()
        return entry.locate(setting.index), _use_site(entry, setting.index)

    def _remark(self, setting: Setting, home: str | None) -> str:
        section, entry = self._find(setting, home)
        name = f"[{section.name}]" if section else "it"
        if entry:
            return f"'{entry.key}' of {name} is set here"
        return (
            f"{name} does not set '{setting.argument}'" if setting.argument else f"{name} is here"
        )


def render(diagnostic: Diagnostic, *, color: bool = False) -> str:
    """The message, its marked source line, the hint and the notes, without a final newline."""
    lines = _passage(diagnostic.severity, diagnostic.message, diagnostic.location, color)
    if diagnostic.hint:
        lines.append(f"  {_paint('help:', 'help', color)} {_paragraph(diagnostic.hint)}")
    for note in diagnostic.notes:
        lines += _passage("note", note.message, note.location, color)
    return "\n".join(lines)


def as_json(diagnostic: Diagnostic) -> dict[str, Any]:
    """A diagnostic as plain data. Without a place, `file`, `line`, `column`, `length` are None."""
    fix = diagnostic.fix
    return {
        "severity": diagnostic.severity,
        "message": diagnostic.message,
        **_place_as_json(diagnostic.location),
        "hint": diagnostic.hint,
        "fix": fix and {**_place_as_json(fix.location), "text": fix.text},
        "notes": [
            {"message": note.message, **_place_as_json(note.location)} for note in diagnostic.notes
        ],
    }


def _place_as_json(location: Location | None) -> dict[str, Any]:
    return {name: getattr(location, name, None) for name in ("file", "line", "column", "length")}


def _passage(kind: str, message: str, location: Location | None, color: bool) -> list[str]:
    heading = f"{_paint(f'{kind}:', kind, color)} {_paragraph(message)}"
    if location is None:
        return [heading]
    lines = [f"{_paint(f'{printable(str(location))}:', 'place', color)} {heading}"]
    if location.text.strip():
        before, marked, after = _excerpt(location)
        number = f"{location.line:>5}"
        marks = _paint("^" * max(cell_len(marked), 1), kind, color)
        lines.append(f"{number} | {before}{marked}{after}".rstrip())
        lines.append(f"{' ' * len(number)} | {' ' * cell_len(before)}{marks}")
    return lines


def _excerpt(location: Location) -> tuple[str, str, str]:
    """The text before, at and after the place, cropped around it."""
    text = secrets.hide(location.text, keep_length=True)
    start = min(max(location.column - 1, 0), len(text))
    end = start + max(location.length, 0)
    fits = len(text) <= _WIDTH or end <= _WIDTH
    left = 0 if fits else max(start - _LEAD, 0)
    right = left + _WIDTH
    end = min(end, right)
    before = ("..." if left else "") + text[left:start]
    after = text[end:right] + ("..." if right < len(text) else "")
    return printable(before), printable(text[start:end]), printable(after)


def _paragraph(text: str) -> str:
    """Hide secrets, and indent later lines so that none looks like a diagnostic of its own."""
    return "\n    ".join(map(printable, secrets.hide(text).split("\n")))


def wants_color() -> bool:
    """Whether stderr is a terminal whose user has not asked for plain text."""
    return sys.stderr.isatty() and not os.environ.get("NO_COLOR")


def printable(text: str) -> str:
    """One line that a terminal shows as text: control characters are spelled out."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in _UNSAFE else character
        for character in text.replace("\t", " ")
    )


def _paint(text: str, role: str, color: bool) -> str:
    if not color:
        return text
    from rich.style import Style  # Imported on use, to keep start-up quick.

    return Style(color=_COLORS[role], bold=True).render(text)

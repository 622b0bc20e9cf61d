"""How any layer describes a user's mistake.

Code that finds a mistake knows objects and argument names, not files, so it reports a `Problem`.
`runner.config` knows where each argument was written, and turns it into a `Diagnostic`.
"""

import difflib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, Literal

__all__ = [
    "DataError",
    "Diagnostic",
    "Fix",
    "Location",
    "Note",
    "Problem",
    "RunnerError",
    "Setting",
    "SettingError",
]


Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Location:
    """A span in a file. Lines and columns count from 1; `text` is the whole source line."""

    file: str
    line: int
    column: int = 1
    length: int = 1
    text: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


@dataclass(frozen=True)
class Note:
    """A second place that a diagnostic involves, such as the other side of a conflict."""

    message: str
    location: Location | None = None


@dataclass(frozen=True)
class Fix:
    """An edit that mends a mistake: `text` replaces the span, or is inserted if that is empty."""

    location: Location
    text: str


@dataclass(frozen=True)
class Diagnostic:
    """A mistake or a warning at its place. `hint` tells people what to do, and `fix` programs."""

    message: str
    location: Location | None = None
    hint: str | None = None
    notes: tuple[Note, ...] = ()
    severity: Severity = "error"
    cause: BaseException | None = field(default=None, compare=False)
    fix: Fix | None = field(default=None, compare=False)

    def __str__(self) -> str:
        lines = [f"{_prefix(self.location)}{self.severity}: {self.message}"]
        lines += [f"  help: {self.hint}"] if self.hint else []
        lines += [f"{_prefix(note.location)}note: {note.message}" for note in self.notes]
        return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class Setting:
    """An argument of an object, or the item of it that `index` leads to.

    Without `owner`, it belongs to the object being built, or else to `[main]`. Without
    `argument`, it is the whole section. `remark` describes it when it is shown as a note.
    """

    owner: object = None
    argument: str | None = None
    index: tuple[int, ...] = ()
    remark: str = ""


@dataclass(frozen=True, eq=False)
class Problem:
    """A mistake that names objects and arguments, and has no place in the INI file yet.

    `location`, if given, is a place in a data file.
    """

    message: str
    setting: Setting = field(default_factory=Setting)
    hint: str | None = None
    related: tuple[Setting, ...] = ()
    severity: Severity = "error"
    location: Location | None = None


class RunnerError(Exception):
    """A user's mistake. It is shown as its `diagnostics`, without a traceback."""

    def __init__(self, diagnostics: str | Sequence[Diagnostic], hint: str | None = None) -> None:
        if isinstance(diagnostics, str):
            diagnostics = [Diagnostic(diagnostics, hint=hint)]
        self.diagnostics = list(diagnostics)
        super().__init__("\n".join(map(str, self.diagnostics)))


class SettingError(RunnerError, ValueError):
    """Raised by a constructor to blame one of its arguments, by name or by `Setting`."""

    def __init__(
        self,
        message: str,
        setting: str | Setting | None = None,
        *,
        hint: str | None = None,
        related: Iterable[str | Setting] = (),
        location: Location | None = None,
    ) -> None:
        super().__init__([Diagnostic(message, location, hint)])
        others = tuple(map(_as_setting, related))
        self.problems = [Problem(message, _as_setting(setting), hint, others, location=location)]

    @staticmethod
    def gather(problems: Sequence[Problem]) -> "SettingError":
        """One exception for several independent problems."""
        error = SettingError("\n".join(problem.message for problem in problems))
        error.problems = list(problems)
        error.diagnostics = [
            Diagnostic(p.message, p.location, p.hint, severity=p.severity) for p in problems
        ]
        error.args = ("\n".join(map(str, error.diagnostics)),)
        return error


class DataError(SettingError):
    """A mistake at a line of a data file."""

    def __init__(self, message: str, file: str, line: int, *, hint: str | None = None) -> None:
        super().__init__(message, hint=hint, location=Location(file, line))


def nearest(word: str, candidates: Iterable[str]) -> str | None:
    """The candidate that is spelled most like the word, in any case, if one is close."""
    spellings = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(word.lower(), spellings, n=1)
    return spellings[matches[0]] if matches else None


def did_you_mean(word: str, candidates: Iterable[str]) -> str | None:
    """A hint that names the nearest spelling, if any is near."""
    meant = nearest(word, candidates)
    return None if meant is None else f"did you mean '{meant}'?"


def respell(location: Location, wrong: str, meant: str | None) -> Fix | None:
    """The fix for a misspelt word within a span, or None if the word is not written there."""
    start = location.column - 1
    found = location.text.find(wrong, start, start + location.length)
    if meant is None or found < 0:
        return None
    return Fix(replace(location, column=found + 1, length=len(wrong)), meant)


def is_strict(asked: bool) -> bool:
    """Whether warnings count as errors. Neural Monkey's variable asks for that too."""
    return asked or bool(os.environ.get("NEURALMONKEY_STRICT"))


def require(module: str, extra: str) -> Any:
    """Import a module, or say which extra brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise SettingError(
            f"this needs the package '{error.name}', which is not installed",
            hint=f"install runner with its '{extra}' extra: pip install '.[{extra}]' in its folder",
        ) from None


def warning(message: str, setting: Setting, hint: str | None = None, *related: Setting) -> Problem:
    """A `Problem` that does not stop the run."""
    return Problem(message, setting, hint, related, severity="warning")


def _as_setting(setting: str | Setting | None) -> Setting:
    return setting if isinstance(setting, Setting) else Setting(argument=setting)


def _prefix(location: Location | None) -> str:
    return f"{location}: " if location else ""

"""Finding where in the document a value, a setting or an object was written."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from runner.compat.arguments import OLD_ARGUMENTS
from runner.config._items import Index
from runner.config._origins import summarize, users_frames
from runner.config.document import Document, Entry, Section
from runner.errors import Diagnostic, Location, Note, Problem, RunnerError, Setting, SettingError

MAIN = "main"
_MAX_BUILT_BY = 100


def at_value(entry: Entry, index: Index, message: str, hint: str | None = None) -> Diagnostic:
    return Diagnostic(message, entry.locate(index), hint, _use_site(entry, index))


def _use_site(entry: Entry, index: Index) -> tuple[Note, ...]:
    site = entry.use_site(index)
    return (Note(f"'{entry.key}' takes the value here", site),) if site else ()


class DiagnosticLog:
    """A list of diagnostics that takes each only once."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.items: list[Diagnostic] = []
        self._seen: set[Diagnostic] = set()
        self.extend(diagnostics)

    def extend(self, diagnostics: Iterable[Diagnostic]) -> None:
        for diagnostic in diagnostics:
            if diagnostic not in self._seen:
                self._seen.add(diagnostic)
                self.items.append(diagnostic)


class Placer:
    """Knows which section built each object, and so where its settings are."""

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
        for owned in (built, *(built if isinstance(built, list | tuple) else ())):
            if owned is not None:
                self._owners.setdefault(id(owned), (owned, section))

    def section_of(self, built: Any) -> str | None:
        return self._owners.get(id(built), (None, None))[1]

    def home_of(self, owner: Any) -> str | None:
        """The section that answers for an object."""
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
        """`home` is the section of the settings that name no owner."""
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

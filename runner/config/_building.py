"""Follows references from section to section, first to check them and then to build them."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from runner.arguments import Deferred
from runner.config._planning import ARGS, Argument, Planner, SectionPlan
from runner.config.diagnostics import MAIN, DiagnosticLog, Placer, at_value
from runner.config.document import Document, Entry, Section
from runner.config.names import Names
from runner.config.signatures import Callee
from runner.config.values import (
    INVALID,
    ClassSymbol,
    Index,
    ObjectRef,
    leaves,
    map_leaves,
    references,
)
from runner.errors import Diagnostic, Note, did_you_mean

_MAX_CYCLE_SHOWN = 20

_LOGGER = logging.getLogger("runner.config")


@dataclass
class _Visit:
    """A section on the path, and the reference that is being followed out of it."""

    name: str
    needs: Iterator[tuple[Entry, Index, str]]
    following: tuple[Entry, Index, str] | None = None


@dataclass
class Checker:
    """Plans each section that is needed, and reports cycles and unused sections."""

    _document: Document
    _objects: Mapping[str, Any]
    _planner: Planner
    _log: DiagnosticLog
    plans: dict[str, SectionPlan] = field(default_factory=dict)

    def check_from(self, entries: Iterable[Entry]) -> None:
        """Plan the sections that these entries lead to."""
        self.check_sections(_mentions(entries))

    def check_sections(self, names: Iterable[str]) -> None:
        # The list grows, so that sections reached only through a mistake are checked too.
        waiting = list(names)
        for name in waiting:
            name = self._corrected(name)
            if self._is_new(name):
                waiting += self._walk(name)

    def report_unused(self, *, warn: bool) -> None:
        sections = self._document.sections
        used = self._reachable([MAIN], set())
        if self._document.damaged or any(_may_hide_references(sections[name]) for name in used):
            return
        unused = [name for name in sections if name not in used]
        unused = [name for name in unused if name not in self._document.parents]
        self._log.extend(
            self._stray_override(sections[name]) for name in unused if sections[name].from_override
        )
        if not warn:
            return
        self._reachable([name for name in self._document.spare if name in sections], used)
        unused = [name for name in unused if not sections[name].from_override]
        mentioned = {other for name in unused for other in self._mentioned_by(name)}
        # Warn once for each unused group, at a section that no other one in it refers to.
        for name in sorted(unused, key=mentioned.__contains__):
            if name not in used:
                self._reachable([name], used)
                hint = f"refer to it as <{name}>, or remove it"
                message = f"the section [{name}] is not used"
                warning = Diagnostic(message, sections[name].location, hint, severity="warning")
                self._log.add(warning)

    def _is_unknown(self, name: str) -> bool:
        return name not in self._document.sections and name not in self._objects

    def _is_new(self, name: str) -> bool:
        section = self._document.sections.get(name)
        if section is None or (name == MAIN and not section.entry("class")):
            return False
        return name not in self.plans and name not in self._objects

    def _walk(self, root: str) -> list[str]:
        """Plan a section and all that it needs, with a stack so that no chain is too long.

        Return the sections that are reached only through a mistake, such as a misspelt key.
        """
        path: list[_Visit] = []
        positions: dict[str, int] = {}
        others: list[str] = []

        def enter(name: str) -> None:
            plan = self.plans[name] = self._plan(self._document.sections[name])
            others.extend(_mentions(plan.strays))
            positions[name] = len(path)
            path.append(_Visit(name, iter(plan.needs())))

        enter(root)
        while path:
            visit = path[-1]
            visit.following = next(visit.needs, None)
            if visit.following is None:
                del positions[path.pop().name]
            elif (target := visit.following[2]) in positions:
                self.plans[visit.name].sound = False
                self._log.add(_cycle(path, positions[target]))
            elif self._is_new(target):
                enter(target)
            elif self._is_unknown(target):
                others.append(target)
        return others

    def _plan(self, section: Section) -> SectionPlan:
        """Plan a section, unless it needs a secret that the user has not given again."""
        missing = [
            Diagnostic(
                f"[{section.name}] needs the secret {each.name}, which a run folder does not keep",
                entry.locate(),
                f"set {each.name} in the environment",
            )
            for entry in section.entries.values()
            for each in entry.outside_values
            if each.name in self._document.missing_secrets
        ]
        self._log.extend(missing)
        return SectionPlan(sound=False) if missing else self._planner.plan(section)

    def _mentioned_by(self, name: str) -> list[str]:
        return list(map(self._corrected, _mentions(self._document.sections[name].entries.values())))

    def _corrected(self, name: str) -> str:
        """The section that a misspelt reference probably meant, or else the name itself."""
        return (self._is_unknown(name) and self._planner.meant.get(name)) or name

    def _reachable(self, waiting: list[str], seen: set[str]) -> set[str]:
        while waiting:
            name = waiting.pop()
            if name in self._document.sections and name not in seen:
                seen.add(name)
                waiting += self._mentioned_by(name)
        return seen

    def _stray_override(self, section: Section) -> Diagnostic:
        key = next(iter(section.entries), "")
        meant = self._planner.suggest_section(section.name)
        message = f"the override '{section.name}.{key}' matches nothing: "
        message += f"the file has no section [{section.name}], and nothing refers to one"
        return Diagnostic(message, section.location, meant and f"did you mean '{meant}.{key}'?")


def _mentions(entries: Iterable[Entry]) -> list[str]:
    return [reference.name for entry in entries for _, reference in references(entry.value)]


def _may_hide_references(section: Section) -> bool:
    values = (leaf for entry in section.entries.values() for _, leaf in leaves(entry.value))
    return section.damaged or any(value is INVALID for value in values)


def _cycle(path: list[_Visit], start: int) -> Diagnostic:
    visits = [*path[start : min(start + _MAX_CYCLE_SHOWN, len(path) - 1)], path[-1]]
    names = [visit.name for visit in visits]
    if len(visits) < len(path) - start:
        names.insert(-1, "…")
    steps = [(visit.name, *visit.following) for visit in visits if visit.following]
    notes = tuple(
        Note(f"[{name}] refers to <{target}> here", entry.locate(index))
        for name, entry, index, target in steps[:-1]
    )
    _, entry, index, _ = steps[-1]
    message = f"these sections refer to each other in a cycle: {' → '.join([*names, names[0]])}"
    closing = at_value(entry, index, message, "a section is built after all that it refers to")
    return replace(closing, notes=closing.notes + notes)


@dataclass
class Constructor:
    """Builds planned sections into `objects`. Sections that need a failed one are skipped."""

    _document: Document
    _objects: dict[str, Any]
    _plans: Mapping[str, SectionPlan]
    _planner: Planner
    _names: Names
    _placer: Placer
    _log: DiagnosticLog
    _started: set[str] = field(default_factory=set)

    def build_sections(self, names: Iterable[str], depth: int = 0) -> None:
        """Build each section after those that it needs. A stack allows chains of any length."""
        path = [("", iter(names))]
        while path:
            needed = next(path[-1][1], None)
            if needed is None:
                name, _ = path.pop()
                if path:
                    _LOGGER.debug("building [%s] at depth %d", name, depth + len(path) - 1)
                    self._build(name)
            elif needed in self._plans and needed not in self._started:
                self._started.add(needed)
                path.append((needed, (name for _, _, name in self._plans[needed].needs())))

    def build_for(self, entry: Entry, depth: int = 0) -> None:
        self.build_sections(_mentions([entry]), depth)

    def value_of(self, argument: Argument) -> Any:
        """The value to pass, or INVALID. The sections that it refers to must be built first."""
        failures = []

        def fill(index: Index, leaf: Any) -> Any:
            if isinstance(leaf, ClassSymbol):
                return self._names.resolve(leaf.name)
            if isinstance(leaf, ObjectRef):
                leaf = self._follow(leaf, argument.entry, index)
            if leaf is INVALID:
                failures.append(index)
            return leaf

        verdict = self._planner.judge(argument, map_leaves(argument.entry.value, fill))
        if failures or verdict.faults:
            return INVALID
        return argument.convert(verdict.value) if argument.convert else verdict.value

    def _follow(self, reference: ObjectRef, entry: Entry, index: Index) -> Any:
        found = self._objects.get(reference.name, INVALID)
        if found is INVALID:
            return INVALID
        reached = reference.name
        for attribute in reference.attributes:
            try:
                found = getattr(found, attribute)
            except Exception as error:
                if isinstance(error, AttributeError) and not hasattr(type(found), attribute):
                    public = [name for name in dir(found) if not name.startswith("_")]
                    message = f"<{reached}> has no attribute '{attribute}'"
                    failures = [at_value(entry, index, message, did_you_mean(attribute, public))]
                else:
                    doing = f"reading {reference}"
                    failures = self._placer.explain_exception(error, reference.name, doing)
                self._log.extend(failures)
                return INVALID
            reached += f".{attribute}"
        return found

    def _build(self, name: str) -> None:
        plan = self._plans[name]
        if not plan.sound or plan.callee is None:
            return
        values = {key: self.value_of(argument) for key, argument in plan.arguments.items()}
        if any(value is INVALID for value in values.values()):
            return
        by_position = ARGS in values and plan.arguments[ARGS].positional
        positional = values.pop(ARGS) if by_position else ()
        outer, self._placer.building = self._placer.building, name
        try:
            built = self._call(name, plan.callee, positional, values)
        except (Exception, SystemExit) as error:
            header = self._document.sections[name].location
            failures = self._placer.explain_exception(error, name, f"building [{name}]")
            only_warnings = all(failure.severity == "warning" for failure in failures)
            for failure in failures:
                # The section was not built, so at least one of its messages must be an error.
                severity = "error" if only_warnings else failure.severity
                location = failure.location or header
                self._log.add(replace(failure, location=location, severity=severity))
        else:
            self._objects[name] = built
            self._placer.register(name, built)
        finally:
            self._placer.building = outer

    def _call(
        self, name: str, callee: Callee, positional: tuple[Any, ...], values: dict[str, Any]
    ) -> Any:
        common = callee.named().keys() - callee.keywords.keys()
        has_options = bool(common & values.keys())
        filled = [parameter.name for parameter in callee.positional[: len(positional)]]
        if callee.takes_section_name and "name" not in filled:
            values.setdefault("name", name)
        keywords = {key: value for key, value in values.items() if key not in common}
        if callee.awaited:
            return Deferred(callee.function, **keywords)
        built = callee.function(*positional, **keywords)
        # A function may hand back another section's object, which keeps its own options.
        if has_options or self._placer.section_of(built) is None:
            options = {key: value for key, value in values.items() if key in common}
            options["name"] = values.get("name", name)
            for method, parameters in callee.options.items():
                getattr(built, method)(**{key: options[key] for key in options.keys() & parameters})
        return built

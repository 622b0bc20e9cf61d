"""Carrying out the plans: each section is built once, after all that it refers to."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from runner.arguments import Deferred
from runner.config._binding import ARGS, Argument
from runner.config._items import Index, map_leaves, references
from runner.config._names import Names
from runner.config._placing import DiagnosticLog, Placer, at_value
from runner.config._planning import Plan, Planner, gets_name
from runner.config._signatures import Callee
from runner.config.document import Document, Entry
from runner.config.values import INVALID, ClassSymbol, ObjectRef
from runner.errors import did_you_mean

_LOGGER = logging.getLogger("runner.config")


class Constructor:
    """Builds planned sections into `objects`. A failure is reported, and its users stay silent."""

    def __init__(
        self,
        document: Document,
        objects: dict[str, Any],
        plans: Mapping[str, Plan],
        planner: Planner,
        names: Names,
        placer: Placer,
        log: DiagnosticLog,
    ) -> None:
        self._document = document
        self._objects = objects
        self._plans = plans
        self._planner = planner
        self._names = names
        self._placer = placer
        self._log = log
        self._started: set[str] = set()

    def build_sections(self, names: Iterable[str], depth: int = 0) -> None:
        """Depth first, without recursion."""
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
        self.build_sections([reference.name for _, reference in references(entry.value)], depth)

    def value_of(self, argument: Argument) -> Any:
        """The value to pass, once the sections it refers to were tried; INVALID if it has none."""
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
        reached = reference.name
        for attribute in reference.attributes if found is not INVALID else ():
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
            self._log.extend(
                replace(
                    failure,
                    location=failure.location or header,
                    severity="error" if only_warnings else failure.severity,
                )
                for failure in failures
            )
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
        if gets_name(callee) and "name" not in filled:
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

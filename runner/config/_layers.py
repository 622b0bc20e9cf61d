"""Lays included files, the including file and the overrides over each other, key by key."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from runner.config._file_parser import parse_file
from runner.config._report import Mistake, Report, brief
from runner.config._source import Source, load
from runner.config._syntax import INCLUDE, VARS, Assignment, Block, Unreadable, variables_in
from runner.config._variables import Scope
from runner.config.limits import MAX_BYTES, MAX_FILES, MAX_INCLUDE_DEPTH
from runner.config.values import INVALID
from runner.errors import Location

_INCLUDE_FORM = 'write files=["model.ini"]'


class Layers:
    """Gathers `blocks`, in which variants are chosen and every key is assigned once."""

    def __init__(
        self, overrides: dict[str, Block], variants: Sequence[str], time: str, report: Report
    ) -> None:
        self.blocks: dict[str, Block] = {}
        self.files: list[Path] = []
        self.folders: list[Path] = []
        self.environment: dict[str, str] = {}
        self._overrides = overrides
        self._variants = variants
        self._time = time
        self._report = report
        # A later variant beats an earlier one, and `big_gpu` beats `big`.
        order = [name for variant in variants for name in _fallbacks(variant)]
        self._ranks = {name: rank for rank, name in enumerate([None, *order])}
        self._written_variants: set[str] = set()
        self._used_variables: set[str] = set()
        self._room = MAX_BYTES
        self._seen: set[str] = set()
        self._including: dict[str, Path] = {}

    def add_file(
        self, path: Path, named_at: Location | None = None, outer: Sequence[Assignment] = ()
    ) -> Source | None:
        """Add a file, unless it is already there. `outer` holds its includers' variables."""
        identity = _identity(path)
        if identity in self._seen and identity not in self._including:
            return None
        try:
            self._refuse_endless_includes(path, identity, named_at)
            self._seen.add(identity)
            source = load(path, self._room, named_at)
        except Mistake as mistake:
            self._report.add(mistake.diagnostic)
            self._report.lose_text()
            return None
        self._room -= len(source.text.encode())
        self.files.append(Path(identity))
        if source.folder not in self.folders:
            self.folders.append(source.folder)
        self._including[identity] = path
        self.add(parse_file(source, self._report), path.parent, outer, main=named_at is None)
        del self._including[identity]
        return source

    def add(
        self, written: dict[str, Block], base: Path, outer: Sequence[Assignment], main: bool
    ) -> None:
        """Add the sections of one file, over those of the files that it includes."""
        blocks = {name: self._choose_variants(block) for name, block in written.items()}
        if main and INCLUDE in self._overrides:
            _lay(self._choose_variants(self._overrides[INCLUDE]), blocks)
        if include := blocks.pop(INCLUDE, None):
            self._include(include, base, [*assignments_of(blocks, VARS), *outer])
        for block in blocks.values():
            _lay(block, self.blocks)

    def finish(self) -> None:
        """Apply the overrides, and report the variables and variants that matched nothing."""
        defined = {variable.key for variable in assignments_of(self.blocks, VARS)}
        for name, block in self._overrides.items():
            if name != INCLUDE:
                _lay(self._choose_variants(block), self.blocks)
        if self._report.incomplete or any(block.damaged for block in self.blocks.values()):
            return
        known = sorted(defined | self._used_variables)
        folded = {name.lower() for name in known}
        for variable in assignments_of(self._overrides, VARS):
            if variable.key.lower() not in folded:
                message = f"the variable '{brief(variable.key)}' is neither defined nor used"
                hint = self._report.nearest(variable.key, known)
                self._report.error(message, variable.location, hint)
        written = sorted(self._written_variants)
        for variant in self._variants:
            if self._written_variants.isdisjoint(_fallbacks(variant)):
                text = f"--variant {variant}"
                hint = self._report.nearest(variant, written) or (
                    f"the variants are {brief(', '.join(written))}"
                    if written
                    else f"a key of this variant is written key[{brief(variant)}]=value"
                )
                location = Location("<command line>", 1, 11, len(variant), text)
                self._report.error(f"no key has the variant '{brief(variant)}'", location, hint)

    def _choose_variants(self, block: Block) -> Block:
        override = self._overrides.get(block.name)
        replaced = override.assignments if override and override is not block else {}
        best: dict[str, Assignment] = {}
        for (key, variant), assignment in block.assignments.items():
            self._used_variables.update(variables_in(assignment.node))
            if variant is not None:
                self._written_variants.add(variant)
            if isinstance(assignment.node, Unreadable) and (key, None) not in replaced:
                for mistake in assignment.node.mistakes:
                    self._report.add(mistake)
            if variant in self._ranks and (
                key not in best or self._ranks[variant] > self._ranks[best[key].variant]
            ):
                best[key] = assignment
        return replace(block, assignments={(key, None): chosen for key, chosen in best.items()})

    def _include(self, block: Block, base: Path, variables: list[Assignment]) -> None:
        if block.parent is not None:
            self._report.error(f"[{INCLUDE}] cannot inherit", block.parent_location)
        files = block.assignments.pop(("files", None), None)
        for other in block.assignments.values():
            message = f"[{INCLUDE}] has no key '{brief(other.key)}'"
            self._report.error(message, other.location, _INCLUDE_FORM)
        if block.damaged or block.assignments:
            self._report.lose_text()
        if files is not None:
            for name, location in self._file_names(files, variables):
                self.add_file(base / name, location, variables)

    def _file_names(
        self, files: Assignment, variables: list[Assignment]
    ) -> list[tuple[str | Path, Location]]:
        definitions = [*variables, *assignments_of(self._overrides, VARS)]
        scope = Scope(definitions, self._time, self._report)
        found = scope.expand(files)
        self.environment.update(scope.environment)
        names = found.value if isinstance(found.value, list | tuple) else [found.value]
        if len(names) > MAX_FILES:
            self._report.error(f"more than {MAX_FILES} files are included", found.place.location)
        elif all(isinstance(name, str | Path) for name in names):
            places = found.place.items or [found.place] * len(names)
            return [(name, place.location) for name, place in zip(names, places, strict=True)]
        elif found.value is not INVALID:
            self._report.error("'files' must list paths", found.place.location, _INCLUDE_FORM)
        self._report.lose_text()
        return []

    def _refuse_endless_includes(self, path: Path, identity: str, at: Location | None) -> None:
        if identity in self._including:
            chain = [*self._including.values(), path][list(self._including).index(identity) :]
            raise Mistake(f"includes form a cycle: {' → '.join(map(str, chain))}", at)
        if len(self._including) > MAX_INCLUDE_DEPTH:
            raise Mistake(f"includes are nested more than {MAX_INCLUDE_DEPTH} deep", at)
        if len(self._seen) >= MAX_FILES:
            raise Mistake(f"more than {MAX_FILES} files are included", at)


def assignments_of(blocks: dict[str, Block], name: str) -> list[Assignment]:
    return list(blocks[name].assignments.values()) if name in blocks else []


def _identity(path: Path) -> str:
    try:
        return os.path.realpath(path)
    except ValueError:  # No file has this name, as opening it will tell.
        return str(path)


def _lay(block: Block, blocks: dict[str, Block]) -> None:
    under = blocks.setdefault(block.name, block)
    if under is block:
        return
    under.assignments.update(block.assignments)
    under.damaged |= block.damaged
    if not block.from_override:
        under.location = block.location
    if block.parent is not None:
        under.parent, under.parent_location = block.parent, block.parent_location


def _fallbacks(variant: str) -> list[str]:
    pieces = variant.split("_")
    return ["_".join(pieces[: count + 1]) for count in range(len(pieces))]

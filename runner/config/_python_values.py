"""Sections and values given as Python objects."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.config._file_parser import parse_header
from runner.config._report import Mistake, Report
from runner.config._source import Source
from runner.config._syntax import KEY, REFERENCE, Assignment, Block, Constant, Node, Unreadable
from runner.config.document import python_places
from runner.config.limits import MAX_NESTING
from runner.config.values import ClassSymbol, ObjectRef
from runner.errors import Location, Note

_FILE = "<dict>"


def blocks_from_mapping(mapping: Mapping[str, Any], report: Report) -> dict[str, Block]:
    """Sections of Python values, placed on the lines that an INI would give them."""
    blocks: dict[str, Block] = {}
    folder = Path.cwd()
    line = 0
    for header, values in mapping.items():
        line += 1
        source = Source(_FILE, f"[{header}]", folder, line)
        block = parse_header(source, 0, 1, len(source.lines[0]) - 1, report)
        if block.name in blocks:
            note = Note("it is first defined here", blocks[block.name].location)
            report.error(f"duplicate section [{block.name}]", block.location, None, note)
        elif block.name:
            blocks[block.name] = block
        if not isinstance(values, Mapping):
            message = f"a section must be a dict, not {type(values).__name__}"
            report.error(message, block.location, 'write {"section": {"key": value}}')
            block.damaged = True
            continue
        for label, value in values.items():
            line += 1
            key, bracket, variant = str(label).removesuffix("]").partition("[")
            location, place = python_places(_FILE, line, str(label), value)
            node = python_node(key, value, place.location)
            assignment = Assignment(key, variant if bracket else None, location, node, folder)
            if not isinstance(label, str) or not KEY.fullmatch(key):
                report.error(f"{label!r} is not a key", location)
                block.damaged = True
            elif first := block.assignments.get((key.lower(), assignment.variant)):
                note = Note("it is first set here", first.location)
                report.error(f"duplicate key '{key}' in [{block.name}]", location, None, note)
            else:
                block.assign(assignment)
    return blocks


def python_node(key: str, value: Any, location: Location) -> Node:
    """A Python value, in which strings stand for references and for the name after `class`."""

    def convert(item: Any, depth: int) -> Any:
        if isinstance(item, str) and (reference := REFERENCE.fullmatch(item)):
            return ObjectRef(reference[1])
        if type(item) not in (list, tuple, dict):
            return item
        if depth == MAX_NESTING:
            raise Mistake(f"this value is nested more than {MAX_NESTING} deep", location)
        if isinstance(item, dict):
            return {name: convert(inner, depth + 1) for name, inner in item.items()}
        return type(item)([convert(inner, depth + 1) for inner in item])

    try:
        value = convert(value, 0)
    except Mistake as mistake:
        return Unreadable((mistake.diagnostic,), location)
    if key.lower() == "class" and isinstance(value, str):
        value = ClassSymbol(value)
    return Constant(value, location)

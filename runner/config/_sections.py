"""Parses the three sources of sections: an INI file, a dict of Python values, and overrides."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.config._syntax import (
    KEY,
    MAX_NESTING,
    SECTION_NAME,
    VARS,
    Assignment,
    BareText,
    Mistake,
    Node,
    PlainValue,
    Report,
    SourceText,
    Unreadable,
    WrittenSection,
    brief,
)
from runner.config._value_parser import parse_at, parse_string, parse_whole
from runner.config.document import python_places
from runner.config.values import ClassSymbol, ObjectRef
from runner.errors import Location, Note

_ASSIGNMENT = re.compile(rf"\s*({KEY.pattern})\s*+(?:\[\s*({KEY.pattern})\s*\]\s*+)?[=:]")
_HEADER = re.compile(r"\s*\[([^\[\]]*)\]\s*(?:$|[;#])")
_BROKEN_HEADER = re.compile(r"\s*(?:\[[\s\[]*+([^\W\d][\w:-]*)|([^\W\d][\w:-]*)\]\s*$)")
_PART_OF_A_VALUE = re.compile(r"""\s*(?:[-"'<$({\[\])},\d]|\w+\.\w)""")

_FILE = "<dict>"

Changes = Sequence[str] | Mapping[str, Any]

# An override with brackets, quotes or a `$` is INI syntax, and is never taken as plain text.
_SYNTAX = re.compile(r"""^[\[(<;#]|^\{(?!\w+[}:!])|^["'“”„‘’]|["'“”‘’]$|\$|[\r\n]""")
# These paths are needed before any argument's type is known.
_ALWAYS_TEXT = ("main.output", "sweep.output", "include.files")


class FileParser:
    """Reads a file line by line, and goes on after a mistake so that all are reported."""

    def __init__(self, source: SourceText, report: Report) -> None:
        self._source = source
        self._report = report
        self._sections: dict[str, WrittenSection] = {}
        self._current: WrittenSection | None = None
        self._after_mistake = False

    def parse(self) -> dict[str, WrittenSection]:
        row = 0
        while row < len(self._source.lines):
            line = self._source.lines[row]
            if assignment := _ASSIGNMENT.match(line):
                row = self._assignment(row, assignment)
                continue
            if line.strip()[:1] not in ("", ";", "#"):
                self._other_line(row, line)
            row += 1
        return self._sections

    def _assignment(self, row: int, match: re.Match[str]) -> int:
        key, variant = match.groups()
        location = self._source.locate(row, *match.span(1))
        node, next_row = parse_at(self._source, row, match.end(), key)
        self._after_mistake = isinstance(node, Unreadable)
        if self._current is None:
            hint = "put a header, such as [main], above it"
            self._report.error(f"'{brief(key)}' is outside any section", location, hint)
            self._report.lose_text()
            self._current = WrittenSection("", location)
        if first := self._current.assignments.get((key.lower(), variant)):
            message = f"duplicate key '{brief(key)}' in [{brief(self._current.name)}]"
            note = Note("it is first set here", first.location)
            self._report.error(message, location, "remove one of the two", note)
        else:
            self._current.assign(Assignment(key, variant, location, node, self._source.folder))
        return next_row

    def _other_line(self, row: int, line: str) -> None:
        header = _HEADER.match(line)
        broken = _BROKEN_HEADER.match(line)
        if header and not re.match(r"""\s*["'<$({]""", header[1]):
            self._header(row, *header.span(1))
        elif broken and not (self._after_mistake and line.rstrip().endswith(",")):
            start, end = broken.span(1 if broken[1] else 2)
            hint = f"write [{brief(line[start:end])}] on a line of its own"
            location = self._source.locate(row, start, end)
            self._report.error("this section header is malformed", location, hint)
            self._report.damaged = True
            self._header(row, start, end)
        else:
            self._unreadable_line(row, line)

    def _header(self, row: int, start: int, end: int) -> None:
        self._after_mistake = False
        self._current = written = parse_header(self._source, row, start, end, self._report)
        if first := self._sections.get(written.name):
            note = Note("it is first defined here", first.location)
            hint = "rename one of the two, or merge them"
            message = f"duplicate section [{brief(written.name)}]"
            self._report.error(message, written.location, hint, note)
            first.damaged = self._report.damaged = True
        elif written.name:
            self._sections[written.name] = written

    def _unreadable_line(self, row: int, line: str) -> None:
        if self._current:
            self._current.damaged = True
        else:
            self._report.damaged = True
        if self._after_mistake and _PART_OF_A_VALUE.match(line):
            return
        self._after_mistake = True
        location = self._source.locate(row, len(line) - len(line.lstrip()), len(line.rstrip()))
        self._report.error("expected key=value or [section]", location, _hint(line.strip()))


def parse_header(
    source: SourceText, row: int, start: int, end: int, report: Report
) -> WrittenSection:
    """Start a section from the `name` or `name:parent` at this place. A bad name becomes ""."""
    names, locations = [], []
    for piece in source.lines[row][start:end].split(":", 2):
        first = start + len(piece) - len(piece.lstrip())
        names.append(piece.strip())
        locations.append(source.locate(row, first, first + len(names[-1])))
        start += len(piece) + 1
    written = WrittenSection(names[0], locations[0])
    if not SECTION_NAME.fullmatch(written.name):
        report.error("this section has no valid name", written.location, "write [name]")
        report.lose_text()
        written.name = ""
    elif len(names) > 2:
        child, parent, other = map(brief, names)
        hint = f"write [{child}:{parent}] here, and [{parent}:{other}] at the parent"
        report.error("a section has only one parent", locations[2], hint)
        written.damaged = True
    if len(names) > 1:
        written.parent, written.parent_location = names[1], locations[1]
    return written


def _hint(line: str) -> str:
    if hidden := next((c for c in line if not c.isprintable() and not c.isspace()), None):
        return f"remove the invisible character U+{ord(hidden):04X}"
    if line.startswith(("//", "/*", "--", "%")):
        return "a comment starts with ; or #"
    if _PART_OF_A_VALUE.match(line):
        return "a value goes on over several lines only inside brackets"
    if "=" in line:
        return "a key is made of letters, digits and '_'; a variant is written key[variant]=value"
    key, *value = brief(line).split(maxsplit=1)
    return f"write {key}={value[0] if value else 'VALUE'}, or start a comment with ;"


def parse_mapping(mapping: Mapping[str, Any], report: Report) -> dict[str, WrittenSection]:
    """Sections of Python values, placed on the lines that an INI would give them."""
    sections: dict[str, WrittenSection] = {}
    folder = Path.cwd()
    line = 0
    for header, values in mapping.items():
        line += 1
        source = SourceText(_FILE, f"[{header}]", folder, line)
        written = parse_header(source, 0, 1, len(source.lines[0]) - 1, report)
        if written.name in sections:
            note = Note("it is first defined here", sections[written.name].location)
            report.error(f"duplicate section [{written.name}]", written.location, None, note)
        elif written.name:
            sections[written.name] = written
        if not isinstance(values, Mapping):
            message = f"a section must be a dict, not {type(values).__name__}"
            report.error(message, written.location, 'write {"section": {"key": value}}')
            written.damaged = True
            continue
        for label, value in values.items():
            line += 1
            key, bracket, variant = str(label).removesuffix("]").partition("[")
            location, place = python_places(_FILE, line, str(label), value)
            node = python_node(key, value, place.location)
            assignment = Assignment(key, variant if bracket else None, location, node, folder)
            if not isinstance(label, str) or not KEY.fullmatch(key):
                report.error(f"{label!r} is not a key", location)
                written.damaged = True
            elif first := written.assignments.get((key.lower(), assignment.variant)):
                note = Note("it is first set here", first.location)
                report.error(f"duplicate key '{key}' in [{written.name}]", location, None, note)
            else:
                written.assign(assignment)
    return sections


def python_node(key: str, value: Any, location: Location) -> Node:
    """Wrap a Python value, in which strings can spell references and the name of the class."""

    def convert(item: Any, depth: int) -> Any:
        if reference := ObjectRef.parse(item):
            return reference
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
    return PlainValue(value, location)


def parse_overrides(
    overrides: Changes, variables: Changes, folder: Path, report: Report
) -> dict[str, WrittenSection]:
    """The changes, as sections to lay over the file's. A later change replaces an earlier one."""
    parser = _OverrideParser(folder, report)
    for changes, prefix in ((overrides, ""), (variables, f"{VARS}.")):
        if isinstance(changes, Mapping):
            for target, value in changes.items():
                parser.add_value(f"{prefix}{target}", value)
        else:
            for text in [changes] if isinstance(changes, str) else changes:
                parser.add_text(text, prefix)
    return parser.sections


class _OverrideParser:
    """Collects the changes of `-s` and `-v`, or their Python forms, into sections."""

    def __init__(self, folder: Path, report: Report) -> None:
        self.sections: dict[str, WrittenSection] = {}
        self._folder = folder
        self._report = report
        self._count = 0

    def add_value(self, target: str, value: Any) -> None:
        self._count += 1
        section, key = _split(target)
        location, place = python_places("<overrides>", self._count, f"{section}.{key}", value)
        self._add(section, key, location, python_node(key, value, place.location))

    def add_text(self, text: str, prefix: str) -> None:
        self._count += 1
        target, equals, value = text.partition("=")
        section, key = _split(prefix + target)
        label = f"{section}.{key}"
        shown = f"{label}={value}" if equals else text
        source = SourceText("<command line>", shown, self._folder, self._count)
        if not equals or len(source.lines[0]) <= len(label):
            hint = "write name=value" if prefix else "write section.key=value"
            location = source.locate(0, 0, len(source.lines[0]))
            self._report.error(f"'{brief(text)}' gives no value", location, hint)
            return
        node, bare = parse_whole(source, len(label) + 1, key), None
        if may_lack_quotes(value) and key.lower() != "class":
            mistakes = node.mistakes if isinstance(node, Unreadable) else ()
            bare = BareText(value.strip(), mistakes)
            if mistakes or label.lower() in _ALWAYS_TEXT:
                node = _as_string(bare.text, node.location)
        self._add(section, key, source.locate(0, 0, len(label)), _with_shell_hint(node), bare)

    def _add(
        self, section: str, key: str, location: Location, node: Node, bare: BareText | None = None
    ) -> None:
        if not SECTION_NAME.fullmatch(section) or not KEY.fullmatch(key):
            message = f"'{brief(f'{section}.{key}')}' does not name a key"
            self._report.error(message, location, "write section.key=value")
            return
        header = replace(location, length=len(section))
        written = self.sections.setdefault(
            section, WrittenSection(section, header, from_override=True)
        )
        written.assign(
            Assignment(key, None, location, node, self._folder, from_override=True, bare=bare)
        )


def may_lack_quotes(text: str) -> bool:
    """Whether a value from the command line may be a string that lacks its quotes."""
    return text.strip() not in ("", "None", "True", "False") and not _SYNTAX.search(text.strip())


def _as_string(text: str, location: Location) -> Node:
    """What the text would mean inside quotes, so `runs/{TIME}` still uses its variable."""
    try:
        node = parse_string(f'"{text}"', replace(location, column=location.column - 1))
    except Mistake as mistake:
        return Unreadable((mistake.diagnostic,), location)
    return replace(node, location=location)


def _split(target: str) -> tuple[str, str]:
    section, dot, key = target.partition(".")
    return (section.strip(), key.strip()) if dot else ("main", target.strip())


def _with_shell_hint(node: Node) -> Node:
    if not isinstance(node, Unreadable):
        return node
    advice = "; the shell removes quotes, so put the whole argument in single ones"
    mistakes = tuple(
        replace(m, hint=m.hint + advice) if m.hint and "needs quotes" in m.message else m
        for m in node.mistakes
    )
    return replace(node, mistakes=mistakes)

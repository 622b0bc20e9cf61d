"""Lines to sections. After a mistake it goes on at the next key or header."""

import re

from runner.config._report import Report, brief
from runner.config._source import Source
from runner.config._syntax import KEY, SECTION_NAME, Assignment, Block, Unreadable
from runner.config._value_parser import parse_at
from runner.errors import Note

_ASSIGNMENT = re.compile(rf"\s*({KEY.pattern})\s*+(?:\[\s*({KEY.pattern})\s*\]\s*+)?[=:]")
_HEADER = re.compile(r"\s*\[([^\[\]]*)\]\s*(?:$|[;#])")
_BROKEN_HEADER = re.compile(r"\s*(?:\[[\s\[]*+([^\W\d][\w:-]*)|([^\W\d][\w:-]*)\]\s*$)")
_PART_OF_A_VALUE = re.compile(r"""\s*(?:[-"'<$({\[\])},\d]|\w+\.\w)""")


def parse_file(source: Source, report: Report) -> dict[str, Block]:
    """The sections of one file, as written."""
    return _FileParser(source, report).parse()


class _FileParser:
    def __init__(self, source: Source, report: Report) -> None:
        self._source = source
        self._report = report
        self._blocks: dict[str, Block] = {}
        self._block: Block | None = None
        self._after_mistake = False

    def parse(self) -> dict[str, Block]:
        row = 0
        while row < len(self._source.lines):
            line = self._source.lines[row]
            if assignment := _ASSIGNMENT.match(line):
                row = self._assignment(row, assignment)
                continue
            if line.strip()[:1] not in ("", ";", "#"):
                self._other_line(row, line)
            row += 1
        return self._blocks

    def _assignment(self, row: int, match: re.Match[str]) -> int:
        key, variant = match.groups()
        location = self._source.locate(row, *match.span(1))
        node, next_row = parse_at(self._source, row, match.end(), key)
        self._after_mistake = isinstance(node, Unreadable)
        if self._block is None:
            hint = "put a header, such as [main], above it"
            self._report.error(f"'{brief(key)}' is outside any section", location, hint)
            self._report.lose_text()
            self._block = Block("", location)
        if first := self._block.assignments.get((key.lower(), variant)):
            message = f"duplicate key '{brief(key)}' in [{brief(self._block.name)}]"
            note = Note("it is first set here", first.location)
            self._report.error(message, location, "remove one of the two", note)
        else:
            self._block.assign(Assignment(key, variant, location, node, self._source.folder))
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
        self._block = block = parse_header(self._source, row, start, end, self._report)
        if first := self._blocks.get(block.name):
            note = Note("it is first defined here", first.location)
            hint = "rename one of the two, or merge them"
            message = f"duplicate section [{brief(block.name)}]"
            self._report.error(message, block.location, hint, note)
            first.damaged = self._report.damaged = True
        elif block.name:
            self._blocks[block.name] = block

    def _unreadable_line(self, row: int, line: str) -> None:
        if self._block:
            self._block.damaged = True
        else:
            self._report.damaged = True
        if self._after_mistake and _PART_OF_A_VALUE.match(line):
            return
        self._after_mistake = True
        location = self._source.locate(row, len(line) - len(line.lstrip()), len(line.rstrip()))
        self._report.error("expected key=value or [section]", location, _hint(line.strip()))


def parse_header(source: Source, row: int, start: int, end: int, report: Report) -> Block:
    """An empty block for the `name` or `name:parent` at this place. A bad name becomes ""."""
    names, locations = [], []
    for piece in source.lines[row][start:end].split(":", 2):
        first = start + len(piece) - len(piece.lstrip())
        names.append(piece.strip())
        locations.append(source.locate(row, first, first + len(names[-1])))
        start += len(piece) + 1
    block = Block(names[0], locations[0])
    if not SECTION_NAME.fullmatch(block.name):
        report.error("this section has no valid name", block.location, "write [name]")
        report.lose_text()
        block.name = ""
    elif len(names) > 2:
        child, parent, other = map(brief, names)
        hint = f"write [{child}:{parent}] here, and [{parent}:{other}] at the parent"
        report.error("a section has only one parent", locations[2], hint)
        block.damaged = True
    if len(names) > 1:
        block.parent, block.parent_location = names[1], locations[1]
    return block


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

"""`-s section.key=value` and `-v name=value`, as text or as Python values."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.config._python_values import python_node
from runner.config._report import Mistake, Report, brief
from runner.config._source import Source
from runner.config._strings import parse_string
from runner.config._syntax import (
    KEY,
    SECTION_NAME,
    VARS,
    Assignment,
    BareText,
    Block,
    Node,
    Unreadable,
)
from runner.config._value_parser import parse_whole
from runner.config.document import python_places
from runner.errors import Location

Changes = Sequence[str] | Mapping[str, Any]

# With any of these, a value was meant as something else than plain text, or was meant to be quoted.
_SYNTAX = re.compile(r"""^[\[(<;#]|^\{(?!\w+[}:!])|^["'“”„‘’]|["'“”‘’]$|\$|[\r\n]""")
# These paths are needed before any argument's type is known.
_ALWAYS_TEXT = ("main.output", "sweep.output", "include.files")


def parse_overrides(
    overrides: Changes, variables: Changes, folder: Path, report: Report
) -> dict[str, Block]:
    """The changes, as sections to lay over the file's. A later change replaces an earlier one."""
    parser = _OverrideParser(folder, report)
    for changes, prefix in ((overrides, ""), (variables, f"{VARS}.")):
        if isinstance(changes, Mapping):
            for target, value in changes.items():
                parser.add_value(f"{prefix}{target}", value)
        else:
            for text in [changes] if isinstance(changes, str) else changes:
                parser.add_text(text, prefix)
    return parser.blocks


class _OverrideParser:
    def __init__(self, folder: Path, report: Report) -> None:
        self.blocks: dict[str, Block] = {}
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
        source = Source("<command line>", shown, self._folder, self._count)
        if not equals or len(source.lines[0]) <= len(label):
            hint = "write name=value" if prefix else "write section.key=value"
            location = source.locate(0, 0, len(source.lines[0]))
            self._report.error(f"'{brief(text)}' gives no value", location, hint)
            return
        node, bare = parse_whole(source, len(label) + 1, key), None
        if is_bare(value) and key.lower() != "class":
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
        block = self.blocks.setdefault(section, Block(section, header, from_override=True))
        block.assign(
            Assignment(key, None, location, node, self._folder, from_override=True, bare=bare)
        )


def is_bare(text: str) -> bool:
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

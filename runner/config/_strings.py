"""The inside of a string: `{variable}` fields, `{{`, `}}`, `%%` and `{U+00A0}`."""

import re
import sys
from dataclasses import replace

from runner.config._report import Mistake, brief
from runner.config._syntax import VARIABLE_NAME, Constant, Template, Variable
from runner.errors import Location

_SPECIAL = re.compile(r"\{\{|\}\}|%%|\{((?:[^{}]|\{\w+\})*+)\}|[{}]")
_FIELD = re.compile(r"([^!:]*)(?:!([rsa]))?(?::(.*))?")
_CODE_POINT = re.compile(r"U\+([0-9A-Fa-f]{4,6})")
_BRACES = "write {name} for a variable, and {{ or }} for a brace itself"


def parse_string(quoted: str, location: Location) -> Constant | Template:
    """Read a string token, quotes included, or raise a `Mistake`."""
    text = quoted[1:-1]
    parts: list[str | Variable] = []
    position = 0
    for match in _SPECIAL.finditer(text):
        parts.append(text[position : match.start()])
        position = match.end()
        where = replace(location, column=location.column + 1 + match.start(), length=len(match[0]))
        if match[1] is not None:
            parts.append(_field(match[1], where))
        elif len(match[0]) == 2:
            parts.append(match[0][0])
        else:
            raise Mistake(f"this '{match[0]}' has no partner", where, _BRACES)
    parts.append(text[position:])
    literal = [part for part in parts if isinstance(part, str)]
    if len(literal) == len(parts):
        return Constant("".join(literal), location)
    return Template(tuple(parts), location)


def _field(text: str, location: Location) -> str | Variable:
    if (code := _CODE_POINT.fullmatch(text)) and int(code[1], 16) <= sys.maxunicode:
        return chr(int(code[1], 16))
    field = _FIELD.fullmatch(text)
    if field and VARIABLE_NAME.fullmatch(field[1]):
        pieces = re.split(r"\{(\w+)\}", field[3]) if field[3] else []
        spec = tuple(Variable(p, location) if i % 2 else p for i, p in enumerate(pieces))
        return Variable(field[1], location, field[2] or "", spec)
    if re.match(r"[^\W\d]\w*[.\[]", text):
        message = "a string can use a variable, but not its attributes or items"
        raise Mistake(message, location, _BRACES)
    raise Mistake(f"'{{{brief(text)}}}' does not name a variable", location, _BRACES)

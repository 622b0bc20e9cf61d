"""Values without quotes or brackets, and what was meant by those that are not values."""

import math
import re
import sys
from dataclasses import replace

from runner.config._report import Mistake, brief
from runner.config._syntax import DOTTED_NAME, REFERENCE, VARIABLE_NAME, Constant, Variable
from runner.config.values import ClassSymbol, ObjectRef
from runner.errors import Location

_CONSTANTS = {"true": True, "false": False, "none": None}
_INTEGER = re.compile(r"[-+]?[0-9]+")
_FLOAT = re.compile(r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?inf|nan")
_CURLY_QUOTES = "“”„‟‘’‚«»`´"
_SYNONYMS = {"yes": "True", "on": "True", "no": "False", "off": "False", "null": "None"}


def parse_word(text: str, location: Location, key: str, nested: bool) -> Constant | Variable:
    """Read a word, or raise the `Mistake` that says how to write it."""
    node = _read(text, location)
    if node is None:
        message, hint = _explain(text, location, key, nested)
        raise Mistake(message, location, hint)
    return replace(node, spelling=text) if isinstance(node, Constant) else node


def _read(text: str, location: Location) -> Constant | Variable | None:
    if text.lower() in _CONSTANTS:
        return Constant(_CONSTANTS[text.lower()], location)
    if _INTEGER.fullmatch(text):
        if len(text) > sys.int_info.default_max_str_digits:
            raise Mistake("this number has too many digits", location)
        return Constant(int(text), location)
    if _FLOAT.fullmatch(text):
        if math.isinf(float(text)):
            raise Mistake("this number is too large", location, "write inf for infinity")
        return Constant(float(text), location)
    if _NOT_FINITE.fullmatch(text.lower()):
        return Constant(float(text), location)
    if text.startswith("$") and VARIABLE_NAME.fullmatch(text, 1):
        return Variable(text[1:], location)
    if reference := REFERENCE.fullmatch(text):
        return Constant(ObjectRef(reference[1]), location)
    if DOTTED_NAME.fullmatch(text):
        return Constant(ClassSymbol(text), location)
    return None


def _explain(text: str, location: Location, key: str, nested: bool) -> tuple[str, str]:
    shown = brief(text)

    def all_values(pieces: list[str]) -> bool:
        return bool(pieces) and all(_read(piece.strip(), location) for piece in pieces)

    if text[0] in _CURLY_QUOTES or text[-1] in _CURLY_QUOTES:
        plain = _quote(shown.strip(_CURLY_QUOTES + "\"'"))
        return "typographic quotes do not make a string", f"use straight quotes: {plain}"
    if hidden := next((c for c in text if not c.isprintable() and not c.isspace()), None):
        return f"this value has the invisible character U+{ord(hidden):04X}", "type it again"
    if number := _explain_number(shown):
        return number
    if text.endswith(",") and all_values([text[:-1]]):
        return "a comma follows the value", f"write {shown[:-1]}, or a list: [{shown[:-1]}]"
    if text[-1] in "])" and all_values(text[:-1].split(",")):
        opener = "[" if text[-1] == "]" else "("
        return f"'{text[-1]}' closes nothing", f"write {opener}{shown}, or remove it"
    if "," in text and all_values(text.split(",")):
        return "several values need brackets", f"write [{shown}]"
    if all_values(text.split()):
        items = ", ".join(shown.split())
        return "a comma is missing between values", f"write {items if nested else f'[{items}]'}"
    if text.startswith("<") or text.endswith(">"):
        mended = f"<{shown.strip('<> ')}>"
        form = mended if REFERENCE.fullmatch(mended) else "<section> or <section.attribute>"
        return f"'{shown}' is not a reference", f"write {form}"
    if "$" in text:
        if whole := re.fullmatch(r"\$[{(]?\s*(\w+)[})]?", shown):
            return f"'{shown}' is not a variable", f"write $name, as in ${whole[1]}"
        template = _quote(re.sub(r"\$\{?(\w+)\}?", r"{\1}", shown))
        return "a $variable must be a whole value", f"to make a string, write {template}"
    if key.lower() == "class" and not nested:
        return f"'{shown}' is not a dotted name", "write module.Name, as in torch.optim.AdamW"
    if text.lower() in _SYNONYMS:
        return f"'{shown}' is not a value", f'write {_SYNONYMS[text.lower()]}, or "{shown}"'
    if text[-1] in "\"'" and text.count(text[-1]) == 1:
        return "this string has no opening quote", f"write {text[-1]}{shown}"
    hint = f"write {_quote(shown)} for a string"
    if REFERENCE.fullmatch(f"<{text}>"):
        hint += f", or <{shown}> for a section"
    return f"'{shown}' is not a value: a string needs quotes", hint


def _explain_number(text: str) -> tuple[str, str] | None:
    joined = re.sub(r"[\s,_']", "", text)
    if re.fullmatch(r"-?[1-9][0-9]{0,2}(?:[\s,_'][0-9]{3})+(?:\.[0-9]+)?", text):
        decimal = text.replace(",", ".")
        other = f", or {decimal} if the comma is decimal" if _FLOAT.fullmatch(decimal) else ""
        return "a number has no separators between its digits", f"write {joined}{other}"
    if re.fullmatch(r"-?[0-9]+,[0-9]+(?:[eE][-+]?[0-9]+)?", text):
        decimal = text.replace(",", ".")
        return "a number takes a decimal point, not a comma", f"write {decimal}"
    if _FLOAT.fullmatch(mended := re.sub("[−–—]", "-", text)):
        return "this number has a typographic minus", f"write {mended}"
    return None


def _quote(text: str) -> str:
    return f"'{text}'" if '"' in text else f'"{text}"'

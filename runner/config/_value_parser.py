"""Tokens to the tree of one value."""

from dataclasses import replace

from runner.config._report import Mistake, brief
from runner.config._source import Source
from runner.config._strings import parse_string
from runner.config._syntax import Collection, Node, Unreadable
from runner.config._tokenizer import CLOSERS, Token, tokenize
from runner.config._words import parse_word
from runner.config.limits import MAX_DIAGNOSTICS, MAX_NESTING
from runner.errors import Diagnostic, Location

_KINDS: dict[str, type] = {"[": list, "(": tuple, "{": dict}


def parse_at(source: Source, row: int, offset: int, key: str = "") -> tuple[Node, int]:
    """The value that starts at this place, and the first row after it."""
    tokens, next_row = tokenize(source, row, offset)
    if tokens:
        return _Parser(tokens, key).parse(), next_row
    location = source.locate(row, offset, offset + 1)
    hint = 'write it on this line; "" is an empty string and None is no value'
    return Unreadable((Diagnostic("the value is missing", location, hint),), location), next_row


def parse_whole(source: Source, offset: int = 0, key: str = "") -> Node:
    """The value that fills a source from `offset` on."""
    node, next_row = parse_at(source, 0, offset, key)
    for row in range(next_row, len(source.lines)):
        if source.lines[row].strip() and not isinstance(node, Unreadable):
            location = source.locate(row, 0, len(source.lines[row]))
            return Unreadable((Diagnostic("text follows the value", location),), location)
    return node


class _Parser:
    """A wrong word or string spoils only itself; wrong punctuation ends the parse."""

    def __init__(self, tokens: list[Token], key: str) -> None:
        self._tokens = tokens
        self._key = key
        self._position = 0
        self._open: list[Token] = []
        self._mistakes: list[Diagnostic] = []

    def parse(self) -> Node:
        try:
            self._require_closed_strings()
            node = self._value()
            self._require_end()
        except Mistake as mistake:
            # Once the punctuation is wrong, what looked like wrong words may not be words at all.
            self._mistakes = [mistake.diagnostic]
        if self._mistakes:
            return Unreadable(tuple(self._mistakes), self._tokens[0].location)
        return node

    def _require_closed_strings(self) -> None:
        for token in self._tokens:
            if token.kind == "unclosed":
                hint = f"end each string with {token.text[0]} on the line where it starts"
                if any(quote in token.text for quote in "“”‘’"):
                    hint = f"end it with a straight quote, {token.text[0]}, not a typographic one"
                raise Mistake("a string has no closing quote", token.location, hint)

    def _require_end(self) -> None:
        if self._position == len(self._tokens):
            return
        token = self._tokens[self._position]
        if token.kind in CLOSERS.values():
            raise Mistake(f"'{token.text}' closes nothing", token.location, "remove it")
        if token is self._tokens[-1] and token.kind == ",":
            raise Mistake("a comma follows the value", token.location, "remove it")
        if token.kind == ",":
            whole = brief(_text_of(_span(self._tokens[0], self._tokens[-1])))
            raise Mistake("several values need brackets", token.location, f"write [{whole}]")
        hint = "a comment starts with ; or #, and a string ends at its first matching quote"
        raise Mistake(f"'{brief(token.text)}' follows the value", token.location, hint)

    def _peek(self) -> Token:
        if self._position == len(self._tokens):
            opener = self._open[-1]
            hint = f"add '{CLOSERS[opener.kind]}' after the last item"
            raise Mistake(f"this '{opener.kind}' is never closed", opener.location, hint)
        return self._tokens[self._position]

    def _take(self) -> Token:
        token = self._peek()
        self._position += 1
        return token

    def _value(self) -> Node:
        token = self._take()
        if token.kind in CLOSERS:
            return self._collection(token)
        if token.kind not in ("string", "word"):
            raise Mistake(f"a value is missing before '{token.text}'", token.location)
        try:
            if token.kind == "string":
                return parse_string(token.text, token.location)
            return parse_word(token.text, token.location, self._key, nested=bool(self._open))
        except Mistake as mistake:
            if len(self._mistakes) <= MAX_DIAGNOSTICS:
                self._mistakes.append(mistake.diagnostic)
            return Unreadable((), token.location)

    def _collection(self, opener: Token) -> Collection:
        if len(self._open) == MAX_NESTING:
            raise Mistake(f"brackets are nested more than {MAX_NESTING} deep", opener.location)
        self._open.append(opener)
        keys, items = [], []
        while (token := self._peek()).kind not in CLOSERS.values():
            if token.kind == ",":
                self._take()
                continue
            if opener.kind == "{":
                keys.append(self._value())
                if (colon := self._take()).kind != ":":
                    hint = 'write a dict as {"key": value}'
                    raise Mistake("':' is missing after the key", colon.location, hint)
            items.append(self._value())
            if (after := self._peek()).kind not in (",", *CLOSERS.values()):
                message = f"a comma is missing before '{brief(after.text)}'"
                raise Mistake(message, after.location, "separate the items with commas")
        if token.kind != (closer := CLOSERS[opener.kind]):
            message = f"'{token.kind}' does not close the '{opener.kind}' before it"
            raise Mistake(message, token.location, f"'{closer}' must come first")
        location = _span(self._open.pop(), self._take())
        return Collection(_KINDS[opener.kind], tuple(items), tuple(keys), location)


def _span(first: Token, last: Token) -> Location:
    """From one token to another, or to the end of the first one's line."""
    start, end = first.location, last.location
    stop = end.column + end.length if end.line == start.line else len(start.text) + 1
    return replace(start, length=stop - start.column)


def _text_of(location: Location) -> str:
    return location.text[location.column - 1 :][: location.length]

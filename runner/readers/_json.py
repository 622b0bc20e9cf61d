"""Readers of JSON objects, which a file has one on each line, or all in one array."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from runner.errors import DataError, SettingError, did_you_mean
from runner.readers._lines import (
    Reader,
    RecordReader,
    at_line,
    check_encoding,
    excerpt,
    filled_lines,
    read_text,
    split_lines,
    text_blocks,
)

_FORMS_HINT = 'a file has one whole object on each line, as in {"text": "a b"}, or one list of them'
_SPACE = re.compile(r"[ \t\r\n]*")
# Where records keep their turns: in OpenAI's form, and in ShareGPT's.
TURN_FIELDS = ("messages", "conversations")


def jsonl_reader(field: str, tokenize: bool = True, encoding: str = "utf-8") -> Reader:
    """One field of each object in a file of JSON Lines, or in a file that is one JSON array.

    Args:
        field: The key to take from each object.
        tokenize: Whether a string is split at whitespace. Other values are kept as they are.
        encoding: The text encoding of the files.
    """
    check_encoding(encoding)
    return _FieldReader(encoding, field, tokenize)


def conversation_reader(field: str | None = None, encoding: str = "utf-8") -> Reader:
    """The turns of each JSON object, with its `system` and `tools`, for a pretrained decoder.

    Args:
        field: The key of the turns; by default `messages` or ShareGPT's `conversations`.
        encoding: The text encoding of the files.
    """
    check_encoding(encoding)
    return _ConversationReader(encoding, field)


def json_objects(
    path: str, encoding: str, field: str | None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The line and all the fields of each example. Its turns are as `conversation_reader`'s.

    An example may be a list, whose items are numbered from 1. If the file is one object, its
    examples are in `field`, or else in its only list.
    """

    def parse(record: str) -> dict[str, Any]:
        fields = _object_in(record, or_list=True)
        _require_encodable(fields, record)
        for key in TURN_FIELDS:
            if isinstance(turns := fields.get(key), list) and turns and isinstance(turns[0], dict):
                fields[key] = _ConversationReader(encoding, key).parse(record)
        return fields

    text = read_text(path, encoding)
    start = _start_of_examples(text, path, field)
    records = (
        _JsonReader(encoding).records(path) if start is None else _array_items(text, path, start)
    )
    for number, record in records:
        yield number, at_line(parse, record, path, number)


def _start_of_examples(text: str, path: str, field: str | None) -> int | None:
    """Where the list of examples begins, if the file is one object that is no example itself."""
    decoder, place = json.JSONDecoder(), _after_space(text, 0)
    try:
        whole, end = decoder.raw_decode(text, place)
    except (ValueError, RecursionError):
        return None  # Reading it as examples gives the better message.
    if not isinstance(whole, dict) or _after_space(text, end) < len(text):
        return None
    lists = [
        key
        for key, value in whole.items()
        if key not in (*TURN_FIELDS, "tools") and isinstance(value, list) and value
        if isinstance(value[0], dict | list)
    ]
    if not lists and whole and all(isinstance(each, dict) for each in whole.values()):
        message = f"{path} is one object of columns, and not an object for each example"
        raise DataError(message, path, 1, hint='in pandas, save it with orient="records"')
    if not lists:
        return None
    if field not in lists and (field is not None or len(lists) > 1):
        message = f"{path} has lists of examples in {', '.join(map(excerpt, lists[:12]))}"
        raise DataError(message, path, 1, hint=f'choose one, as with field="{lists[0]}"')
    while True:  # Step from key to key, past each brace, comma or colon.
        key, place = decoder.raw_decode(text, _after_space(text, place + 1))
        place = _after_space(text, _after_space(text, place) + 1)
        if key == (field or lists[0]) and text.startswith("[", place):
            return place
        place = _after_space(text, decoder.raw_decode(text, place)[1])


def _after_space(text: str, place: int) -> int:
    return _SPACE.match(text, place).end()  # type: ignore[union-attr]


@dataclass(frozen=True)
class _JsonReader(RecordReader):
    """A record is the text of one object."""

    encoding: str

    def records(self, path: str) -> Iterator[tuple[int, str]]:
        # A pipe can be read only once, so the blocks that show the file's form are kept.
        blocks, first = text_blocks(path, self.encoding), []
        for block in blocks:
            first.append(block)
            if block.strip():
                break
        if "".join(first).lstrip().startswith("["):
            yield from _array_items("".join(chain(first, blocks)), path)
        else:
            yield from filled_lines(chain.from_iterable(split_lines(chain(first, blocks), path)))


@dataclass(frozen=True)
class _FieldReader(_JsonReader):
    """Reads one field of each object."""

    field: str
    tokenize: bool

    cache_key = property(repr)

    def parse(self, record: str) -> Any:
        return self._split(_value_of(_object_in(record), self.field, record))

    def from_line(self, line: str) -> Any:
        with suppress(ValueError):
            return self.parse(line)
        return self._split(line)

    def unsplit(self) -> RecordReader:
        return replace(self, tokenize=False) if self.tokenize else self

    def _split(self, value: Any) -> Any:
        return value.split() if self.tokenize and isinstance(value, str) else value


@dataclass(frozen=True)
class _ConversationReader(_JsonReader):
    """Gives a dict of `messages`, and of `system` and `tools` if the object has them.

    The turns stay in the file's form, since the model's tokenization reads either.
    """

    field: str | None

    cache_key = property(repr)

    def parse(self, record: str) -> dict[str, Any]:
        fields = _object_in(record)
        key = self._key_of_turns(fields)
        turns = _value_of(fields, key, record)
        if not turns or not isinstance(turns, list) or not all(isinstance(x, dict) for x in turns):
            hint = 'turns are a list such as [{"role": "user", "content": "Hi"}]'
            raise SettingError(f"its field {key!r} is not a list of turns", hint=hint)
        others = [name for name in ("system", "tools") if fields.get(name)]
        return {"messages": turns} | {name: _value_of(fields, name, record) for name in others}

    def from_line(self, line: str) -> dict[str, Any]:
        try:
            fields = _object_in(line)
        except SettingError:
            fields = {}
        if self._key_of_turns(fields) in fields:
            return self.parse(line)
        return {"messages": [{"role": "user", "content": line}]}

    def _key_of_turns(self, fields: dict[str, Any]) -> str:
        return self.field or next((key for key in TURN_FIELDS if key in fields), TURN_FIELDS[0])


def _object_in(record: str, or_list: bool = False) -> dict[str, Any]:
    try:
        fields = json.loads(record)
    except json.JSONDecodeError as error:
        message = f"it is not valid JSON at column {error.colno}: {error.msg}"
        raise SettingError(message, hint=_FORMS_HINT) from None
    except RecursionError:
        raise SettingError("it is nested too deeply") from None
    if or_list and isinstance(fields, list):
        return {str(number): item for number, item in enumerate(fields, 1)}
    if not isinstance(fields, dict):
        raise SettingError("it is not a JSON object", hint=_FORMS_HINT)
    return fields


def _value_of(fields: dict[str, Any], key: str, record: str) -> Any:
    if key not in fields:
        hint = did_you_mean(key, filter(str.isprintable, fields))
        known = ", ".join(map(excerpt, list(fields)[:12])) or "none"
        raise SettingError(f"it has no field {key!r}", hint=hint or f"it has {known}")
    if (value := fields[key]) is None:
        raise SettingError(f"its field {key!r} is null")
    _require_encodable(value, record)
    return value


def _require_encodable(value: Any, record: str) -> None:
    """Half of a surrogate pair is valid JSON but cannot be encoded. This raises for one."""
    if "\\ud" in record.lower():
        json.dumps(value, ensure_ascii=False).encode()


def _array_items(text: str, path: str, within: int | None = None) -> Iterator[tuple[int, str]]:
    """The first line and the text of each item of the array at `within`, or of the file."""
    after_space = partial(_after_space, text)

    def fault(place: int, cause: str) -> DataError:
        number, column = text.count("\n", 0, place) + 1, place - text.rfind("\n", 0, place)
        message = f"cannot read line {number} of {path}: at column {column}, {cause}"
        return DataError(message, path, number, hint=_FORMS_HINT)

    decoder = json.JSONDecoder()
    start, line, counted = after_space(text.index("[", within) + 1), 1, 0
    while not text.startswith("]", start):
        try:
            end = decoder.raw_decode(text, start)[1]
        except json.JSONDecodeError as error:
            raise fault(error.pos, f"it is not valid JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            raise fault(start, "it is nested too deeply, or has an endless number") from None
        line, counted = line + text.count("\n", counted, start), start
        yield line, text[start:end]
        start = after_space(end)
        if text.startswith(",", start):
            start = after_space(start + 1)
        elif not text.startswith("]", start):
            raise fault(start, "a comma or the list's closing ] is missing")
    if within is None and (rest := after_space(start + 1)) < len(text):
        raise fault(rest, "more follows after the end of the list")

"""The reader of JSON Lines."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from runner.errors import SettingError, did_you_mean
from runner.readers._lines import check_encoding, excerpt, read_lines
from runner.readers._records import RecordReader, filled_lines
from runner.readers._text import Reader

_FORMAT = 'JSON Lines has one whole object on each line, as in {"text": "a b"}, and no outer list'


def jsonl_reader(field: str, tokenize: bool = True, encoding: str = "utf-8") -> Reader:
    """One field of a file that has a JSON object on each line. Blank lines are skipped.

    Args:
        field: The key to take from each object.
        tokenize: Whether a string is split at whitespace. Other values are kept as they are.
        encoding: The text encoding of the files.
    """
    check_encoding(encoding)
    return _FieldReader(field, tokenize, encoding)


@dataclass(frozen=True)
class _FieldReader(RecordReader):
    field: str
    tokenize: bool
    encoding: str

    @property
    def cache_key(self) -> str:
        return repr(self)

    def records(self, path: str) -> Iterator[tuple[int, str]]:
        return filled_lines(read_lines(path, self.encoding))

    def parse(self, record: str) -> Any:
        try:
            fields = json.loads(record)
        except json.JSONDecodeError as error:
            message = f"it is not valid JSON at column {error.colno}: {error.msg}"
            raise SettingError(message, hint=_FORMAT) from None
        except RecursionError:
            raise SettingError("it is nested too deeply") from None
        if not isinstance(fields, dict):
            raise SettingError("it is not a JSON object", hint=_FORMAT)
        if self.field not in fields:
            hint = did_you_mean(self.field, filter(str.isprintable, fields))
            known = ", ".join(map(excerpt, list(fields)[:12])) or "none"
            raise SettingError(f"it has no field {self.field!r}", hint=hint or f"it has {known}")
        if (value := fields[self.field]) is None:
            raise SettingError(f"its field {self.field!r} is null")
        if "\\ud" in record.lower():
            # Half of an escaped surrogate pair is valid JSON, but no tokenizer or writer takes it.
            json.dumps(value, ensure_ascii=False).encode()
        return self._split(value)

    def from_line(self, line: str) -> Any:
        with suppress(ValueError):
            return self.parse(line)
        return self._split(line)

    def _split(self, value: Any) -> Any:
        return value.split() if self.tokenize and isinstance(value, str) else value

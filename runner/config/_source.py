"""Text with a name, in lines."""

import re
from pathlib import Path

from runner.config._report import Mistake
from runner.config.limits import MAX_BYTES, MAX_LINE_LENGTH
from runner.errors import Location, did_you_mean

_LINE_END = re.compile(r"\r\n?|\n")
_RESAVE = "save the file with the encoding UTF-8"


class Source:
    """Rows and offsets count from 0. `folder` is what `{HERE}` means."""

    def __init__(self, name: str, text: str, folder: Path, first_line: int = 1) -> None:
        self.name = name
        self.text = text
        self.folder = folder
        self.lines = _LINE_END.split(text)
        self._first_line = first_line

    def locate(self, row: int, start: int, end: int) -> Location:
        length = max(end - start, 1)
        return Location(self.name, row + self._first_line, start + 1, length, self.lines[row])


def load(path: Path, room: int, named_at: Location | None) -> Source:
    """Read a file of at most `room` bytes, or raise the `Mistake` that prevents it."""
    try:
        with path.open("rb") as file:
            content = file.read(room + 1)
    except FileNotFoundError:
        others = map(str, path.parent.glob("*.ini"))
        hint = did_you_mean(str(path), others)
        raise Mistake(f"the file '{path}' does not exist", named_at, hint) from None
    except IsADirectoryError:
        raise Mistake(f"'{path}' is a folder, not an INI file", named_at) from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Mistake(f"cannot read '{path}': {reason}", named_at) from None
    if len(content) > room:
        message = f"'{path}' is too large: an INI and its includes may have {MAX_BYTES:,} bytes"
        raise Mistake(message, named_at)
    if b"\0" in content:
        message = "this is not UTF-8 text: it has zero bytes, as UTF-16 and binary files do"
        raise Mistake(message, Location(str(path), 1), _RESAVE)
    try:
        source = Source(str(path), content.decode("utf-8-sig"), path.parent.resolve())
    except UnicodeDecodeError as error:
        raise _undecodable(path, error) from None
    for row, line in enumerate(source.lines):
        if len(line) > MAX_LINE_LENGTH:
            message = f"this line is longer than {MAX_LINE_LENGTH:,} characters"
            raise Mistake(message, source.locate(row, 0, 1))
    return source


def _undecodable(path: Path, error: UnicodeDecodeError) -> Mistake:
    before = _LINE_END.split(error.object[: error.start].decode())
    source = Source(str(path), error.object.decode(errors="replace"), path.parent)
    offset = len(before[-1])
    location = source.locate(len(before) - 1, offset, offset + 1)
    return Mistake(f"the byte 0x{error.object[error.start]:02x} is not UTF-8", location, _RESAVE)

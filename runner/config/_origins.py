"""Whose code something is: ours, an installed library's, or the user's own."""

import linecache
import os
import sysconfig
import traceback
from pathlib import Path

from runner.errors import Location, Note

_PACKAGE = Path(__file__).parent.parent
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_MAX_FRAMES = 10


def is_built_in(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "runner"


def is_users_file(file: str | None) -> bool:
    if not file or file.startswith(("<frozen", "<string")):
        return False
    path = Path(file)
    installed = "site-packages" in path.parts or "dist-packages" in path.parts
    return not (
        installed or path.is_relative_to(_PACKAGE) or path.is_relative_to(_STANDARD_LIBRARY)
    )


def summarize(error: BaseException) -> str:
    """`Type: message`."""
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def users_frames(error: BaseException) -> tuple[Note, ...]:
    """The lines of the user's own code that an exception passed through, innermost last."""
    notes = [
        Note(f"in {frame.name}", _line(frame.filename, frame.lineno or 1))
        for frame in traceback.extract_tb(error.__traceback__)
        if is_users_file(frame.filename)
    ]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        text = (error.text or "").rstrip()
        place = Location(_shown(error.filename), error.lineno, max(error.offset or 1, 1), 1, text)
        notes.append(Note(error.msg, place))
    return tuple(dict.fromkeys(notes))[-_MAX_FRAMES:]


def _line(file: str, line: int) -> Location:
    text = linecache.getline(file, line).rstrip()
    code = text.lstrip()
    return Location(_shown(file), line, len(text) - len(code) + 1, max(len(code), 1), text)


def _shown(file: str) -> str:
    return file.removeprefix(f"{Path.cwd()}{os.sep}")

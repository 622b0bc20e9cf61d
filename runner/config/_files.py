"""Whether a path or glob names files that can be read."""

import glob
import os
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path


def file_fault(text: str, *, is_glob: bool) -> str | None:
    """Why the files cannot be read, or None."""
    try:
        paths = [Path(text)] if text and Path(text).exists() else []
        if is_glob and not paths:
            matches = map(Path, glob.glob(text))  # noqa: PTH207
            paths = [match for match in matches if not match.is_dir()]
        for path in paths:
            if path.is_dir():
                return f"'{path}' is a folder, not a file"
            if not os.access(path, os.R_OK):
                return f"the file '{path}' cannot be read"
    except (OSError, ValueError) as error:
        return f"'{text}' cannot be read: {getattr(error, 'strerror', error)}"
    if paths:
        return None
    if is_glob and glob.escape(text) != text:
        return f"no file matches '{text}'"
    return f"the file '{text}' does not exist"


def exists(path: Path) -> bool:
    with suppress(OSError):
        return path.exists()
    return False


def file_hint(text: str, folders: Sequence[Path]) -> str | None:
    """How a path that does not exist was probably meant. `folders` start with the INI file's."""
    path = Path(text)
    if exists(path):
        return None
    if text.startswith("~"):
        return f'"~" is not expanded; write "{{HOME}}{text[1:]}"'
    if any(exists(folder / path) for folder in folders[:1]):
        return f'paths start at the working directory; beside the INI file is "{{HERE}}/{text}"'
    with suppress(OSError, ValueError):
        nearest = Path()
        for part in path.parts:
            if not (nearest / part).exists():
                names = [child.name for child in nearest.iterdir()]
                part = next(iter(get_close_matches(part, names, n=1)), part)
            nearest /= part
        if nearest.exists():
            return f'did you mean "{nearest}"?'
    return None if path.is_absolute() else f"paths start at the working directory, {Path.cwd()}"

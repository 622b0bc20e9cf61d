"""The files that an INI tells a run to write, which follow the run to another folder."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from runner.config._items import Index, leaves, map_leaves
from runner.config.document import Document

# The keys that name such a file, beside the second item of each of `outputs`.
_WRITTEN = re.compile(r"save_checkpoint|save_file|s_.+_out")


def is_writing_key(key: str) -> bool:
    return key.lower() == "outputs" or bool(_WRITTEN.fullmatch(key.lower()))


def written_paths(document: Document) -> list[str]:
    """Each path that the document tells a run to write, as it is spelled there."""
    return [
        leaf
        for values in document.plain().values()
        for key, value in values.items()
        for index, leaf in leaves(value)
        if _is_written_path(key, index, leaf)
    ]


def _is_written_path(key: str, index: Index, leaf: Any) -> bool:
    is_path = index[1:] == (1,) if key.lower() == "outputs" else is_writing_key(key)
    return is_path and isinstance(leaf, str)


def moved_values(
    document: Document, move: Callable[[str, str], str]
) -> Iterator[tuple[str, str, Any]]:
    """Each section, key and new value. `move` gives a new path from a section and an old one."""
    for name, values in document.plain().items():
        for key, value in values.items():

            def change(index: Index, leaf: Any, name: str = name, key: str = key) -> Any:
                return move(name, leaf) if _is_written_path(key, index, leaf) else leaf

            bare = document.sections[name].entries[key].bare
            if bare and value is not None and _WRITTEN.fullmatch(key.lower()):
                value = bare.text  # `encoder.ckpt` has the form of a dotted name.
            if (new := map_leaves(value, change)) != value:
                yield name, key, new


def rehomed(path: str, old: object, new: object) -> str | None:
    """Where a path in the folder `old` is in `new`, or None if it is not in `old`."""
    whole, home = (Path(os.path.abspath(str(each))) for each in (path, old))  # noqa: PTH100
    return str(str(new) / whole.relative_to(home)) if whole.is_relative_to(home) else None


def follow(document: Document, old: object, new: object) -> None:
    """Move what the document would write in the folder `old`, unless an override names it."""
    if str(old) != str(new):
        for name, key, value in list(
            moved_values(document, lambda _, x: rehomed(x, old, new) or x)
        ):
            if (entry := document.sections[name].entry(key)) and not entry.from_override:
                entry.value = value

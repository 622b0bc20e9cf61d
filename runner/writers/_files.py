"""Output files that appear whole or not at all."""

import gzip
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, cast

from runner._storage import atomic, is_stream
from runner.errors import RunnerError

Writer = Callable[[str, Any], object]


@contextmanager
def opened(path: str | os.PathLike[str], suffix: str = "") -> Iterator[IO[bytes]]:
    """A stream to `path`, compressed for `.gz`. A regular file gets `suffix` if it lacks it."""
    name = os.fspath(path)
    compressed = name.lower().endswith(".gz")
    try:
        with ExitStack() as stack:
            if is_stream(name):
                sys.stdout.flush()
                stream: IO[bytes] = stack.enter_context(Path(name).open("ab"))
            else:
                name += "" if compressed or name.endswith(suffix) else suffix
                stream = stack.enter_context(_replacing(Path(os.path.realpath(name))))
            if compressed:
                # With no name and no time in the header, equal data gives equal files.
                packer = gzip.GzipFile("", "wb", 6, stream, mtime=0)
                stream = cast(IO[bytes], stack.enter_context(packer))
            yield stream
    except BrokenPipeError:
        raise  # The reader has gone, as `head` does. That is no mistake of the user's.
    except OSError as error:
        raise RunnerError(f"cannot write {name}: {error.strerror or error}") from None


@contextmanager
def _replacing(target: Path) -> Iterator[IO[bytes]]:
    if not target.parent.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
    with atomic(target) as scratch:
        with scratch.open("wb") as stream:
            yield stream
        if target.is_file():
            shutil.copymode(target, scratch)

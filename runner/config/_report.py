"""The mistakes of one reading, and the state that keeps them from causing more."""

from collections.abc import Iterable
from itertools import islice

from runner.config.limits import MAX_DIAGNOSTICS, MAX_EXPANSION
from runner.errors import Diagnostic, Location, Note, did_you_mean


class Mistake(Exception):
    """Abandons the value or the file that is being read."""

    def __init__(self, message: str, location: Location | None, hint: str | None = None) -> None:
        self.diagnostic = Diagnostic(message, location, hint)


class Report:
    """Collects each mistake once, and counts how much variables and inheritance have copied."""

    def __init__(self) -> None:
        self._found: dict[Diagnostic, None] = {}
        self._copied = 0
        self.damaged = False  # sections may be missing or misnamed
        self.incomplete = False  # text was lost, so any name may have been defined there

    def add(self, diagnostic: Diagnostic) -> None:
        if not self._full:
            self._found[diagnostic] = None

    def error(
        self, message: str, location: Location | None, hint: str | None = None, *notes: Note
    ) -> None:
        self.add(Diagnostic(message, location, hint, notes))

    def lose_text(self) -> None:
        self.damaged = self.incomplete = True

    def nearest(self, word: str, candidates: Iterable[str]) -> str | None:
        """The nearest spelling, at a bounded cost."""
        if self._full or len(word) > 100:
            return None
        return did_you_mean(word, islice(candidates, 1000))

    def may_copy(self, size: int, location: Location) -> bool:
        """Count a copy of `size` characters. The first one past the limit is an error."""
        if self._copied <= MAX_EXPANSION < self._copied + size:
            self.error(
                f"variables and inheritance expand to over {MAX_EXPANSION:,} characters", location
            )
            self.damaged = True
        self._copied += size
        return self._copied <= MAX_EXPANSION

    def diagnostics(self) -> list[Diagnostic]:
        """The mistakes, file by file and line by line."""
        files: dict[str, int] = {}

        def position(diagnostic: Diagnostic) -> tuple[int, int, int]:
            where = diagnostic.location or Location("", 0)
            return files.setdefault(where.file, len(files)), where.line, where.column

        found = sorted(islice(self._found, MAX_DIAGNOSTICS), key=position)
        if self._full:
            found.append(Diagnostic(f"more mistakes follow these {MAX_DIAGNOSTICS}"))
        return found

    @property
    def _full(self) -> bool:
        return len(self._found) > MAX_DIAGNOSTICS


def brief(text: str) -> str:
    """A user's text, short enough for a message."""
    return text if len(text) <= 120 else text[:117] + "..."

"""How often something happens: every so many steps, or every so much time."""

import re
import time
from typing import Annotated

from runner.arguments import Constraint, PositiveInt

_DURATION = re.compile(r"(?:(\d{1,9})d)?(?:(\d{1,9})h)?(?:(\d{1,9})m)?(?:(\d{1,9})s)?")


def _seconds(text: str) -> int:
    """0 if the text is no duration."""
    match = _DURATION.fullmatch(text)
    amounts = match.groups(default="0") if match else ()
    return sum(int(each) * unit for each, unit in zip(amounts, (86400, 3600, 60, 1), strict=False))


class _Duration(Constraint):
    def violation(self, value: str) -> str | None:
        return None if _seconds(value) else 'a number of steps, or a time such as "1h30m" or "45s"'


Period = PositiveInt | Annotated[str, _Duration()]


class Timer:
    def __init__(self, period: int | str) -> None:
        self._steps = period if isinstance(period, int) else None
        self._seconds = 0 if isinstance(period, int) else _seconds(period)
        self.restart()

    def is_due(self, step: int) -> bool:
        if self._steps is not None:
            return step % self._steps == 0
        return self.elapsed >= self._seconds

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._since

    def restart(self, elapsed: float = 0.0) -> None:
        self._since = time.monotonic() - elapsed

"""Holds a request to stop, such as Ctrl-C or SIGTERM, until the run can save itself."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

# Job schedulers announce a time limit with SIGUSR1 or SIGUSR2.
_NAMES = "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2"
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Interrupted(KeyboardInterrupt):
    """Training was told to stop, and has saved a checkpoint to resume from."""


@dataclass
class StopRequest:
    signal: int | None = None

    def __str__(self) -> str:
        if self.signal == signal.SIGINT:
            return "Training interrupted by user."
        cause = "another worker" if self.signal is None else signal.Signals(self.signal).name
        return f"Training stopped by {cause}."


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Note the first signal. A second Ctrl-C interrupts at once."""
    request = StopRequest()

    def note(number: int, frame: FrameType | None) -> None:
        # Under torchrun one Ctrl-C arrives twice: from the terminal, and from the launcher.
        if number == request.signal == signal.SIGINT and "TORCHELASTIC_RUN_ID" not in os.environ:
            raise KeyboardInterrupt
        request.signal = number

    handled = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    earlier = {number: signal.signal(number, note) for number in handled}
    try:
        yield request
    finally:
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

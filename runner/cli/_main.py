"""The entry point: it sets the process up, calls the command, and reports what went wrong."""

import atexit
import ctypes
import gc
import io
import json
import os
import platform
import signal
import sys
import threading
from collections.abc import Sequence
from importlib import import_module

from runner import secrets
from runner.cli._parser import parse
from runner.cli._reporting import show_error
from runner.errors import RunnerError, is_strict
from runner.run_folder.sweep import STOPPED, TRIAL_VARIABLE

# The numbers of these options in glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit status: 0 for success, 1 for a mistake, a failure or Ctrl-C.

    Wrong usage exits with 2. Given `arguments`, this leaves the settings of the process alone.
    """
    options = parse(sys.argv[1:] if arguments is None else arguments)
    if options.command != "describe":
        options.strict = is_strict(options.strict)
    if arguments is None:
        tune_process()
    is_trial = arguments is None and follow_sweep()
    try:
        return getattr(import_module("runner.cli._commands"), options.command)(options)
    except RunnerError as error:
        show_error(error, options.traceback)
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Interrupted by user.", file=sys.stderr)
        return STOPPED if is_trial else 1
    except BrokenPipeError:
        # A reader such as `head` has closed the pipe. Keep Python's last flush from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        failure = RunnerError(str(error))
        failure.__cause__ = error
        show_error(failure, options.traceback)
    return 1


def tune_process() -> None:
    """Set up the collector, the streams and the allocator. Call it before importing torch."""
    # Importing torch makes a million lasting objects, which the collector would keep revisiting.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    # oneDNN and torch each keep 1,024 compiled kernels, one for each shape. Those of a search take
    # 500 MB, and their turnover fragments the heap without end.
    for cache in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(cache, "128")
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        # By default glibc gives each large tensor fresh pages and returns them when it is freed.
        # Faulting them in again takes a third of a training step.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_TOP_PAD, 16 << 20)


class _StreamWithoutSecrets(io.TextIOWrapper):
    """A trial's stdout or stderr. It hides secrets, as the sweep stores all that is printed."""

    def __init__(self, descriptor: int, known: list[str]) -> None:
        file = io.FileIO(descriptor, "w", closefd=False)
        super().__init__(io.BufferedWriter(file), "utf-8", "backslashreplace", line_buffering=True)
        self._known = known

    def write(self, text: str) -> int:
        super().write(secrets.hide(text, self._known))
        return len(text)


def follow_sweep() -> bool:
    """If a sweep started this process, stop when that sweep ends, and return True.

    The sweep holds a trial's standard input open, so the pipe closes even if the sweep is killed.
    """

    def wait() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    if (known := os.environ.pop(TRIAL_VARIABLE, None)) is None:
        return False
    sys.stdout, sys.stderr = (_StreamWithoutSecrets(each, json.loads(known)) for each in (1, 2))
    threading.Thread(target=wait, daemon=True).start()
    return True

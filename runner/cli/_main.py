"""From arguments to an exit status: 0 success, 1 a mistake, failure or Ctrl-C, 2 wrong usage."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from runner._sweep_folder import STOPPED
from runner.cli._parser import parse
from runner.cli._process import follow_sweep, tune_process
from runner.cli._reporting import show_error
from runner.errors import RunnerError, is_strict


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(sys.argv[1:] if arguments is None else arguments)
    if options.command != "describe":
        options.strict = is_strict(options.strict)
    if arguments is None:
        tune_process()
    is_trial = arguments is None and follow_sweep()
    try:
        return import_module(f"runner.cli._{options.command}").execute(options)
    except RunnerError as error:
        show_error(error, options.traceback)
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Interrupted by user.", file=sys.stderr)
        return STOPPED if is_trial else 1
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        failure = RunnerError(str(error))
        failure.__cause__ = error
        show_error(failure, options.traceback)
    return 1

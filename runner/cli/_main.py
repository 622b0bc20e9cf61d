"""From arguments to an exit status: 0 success, 1 a mistake, failure or Ctrl-C, 2 wrong usage."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from runner.cli._parser import make_parser
from runner.cli._process import follow_sweep, tune_process
from runner.cli._reporting import show_error
from runner.errors import RunnerError, is_strict


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if conflict := _conflict(options):
        parser.error(conflict)
    if options.command != "describe":
        options.strict = is_strict(options.strict)
    if arguments is None:
        tune_process()
        follow_sweep()
    try:
        return import_module(f"runner.cli._{options.command}").execute(options)
    except RunnerError as error:
        show_error(error, options.traceback)
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Interrupted by user.", file=sys.stderr)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        failure = RunnerError(str(error))
        failure.__cause__ = error
        show_error(failure, options.traceback)
    return 1


def _conflict(options: argparse.Namespace) -> str | None:
    if options.command == "train":
        if options.allow_changes and not options.resume:
            return "--allow-changes goes with --resume"
        if options.init and (options.resume or options.json):
            return "--init does not train, so it takes neither --resume nor --json"
    if options.command == "run":
        piped = options.input or options.output or options.n_best is not None or options.score
        if options.data and piped:
            return "DATA_INI names the inputs and outputs; leave it out to use these flags"
        if not options.data and (options.json or options.grid):
            return "--json and --sge go with a DATA_INI"
        if (options.n_best is not None or options.score) and len(options.output) > 1:
            return "--n-best and --score give one output"
    if options.command == "sweep" and options.check and options.resume:
        return "--check does not train, so it takes no --resume"
    if options.command == "describe" and options.markdown and options.subject:
        return "--markdown gives all parts, so it takes no name"
    return None

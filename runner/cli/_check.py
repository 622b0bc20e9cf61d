"""`runner check`."""

import argparse
import sys

from runner.cli._reporting import (
    is_stdout,
    require_json_path,
    show_diagnostics,
    show_error,
    write_json,
)
from runner.config.display import as_json, printable
from runner.errors import RunnerError
from runner.experiment import Experiment


def execute(options: argparse.Namespace) -> int:
    require_json_path(options.json)
    results = sys.stderr if is_stdout(options.json) else sys.stdout
    found, failed = [], False
    for path in options.ini:
        experiment = Experiment(
            path,
            config_changes=options.set,
            variables=options.var,
            variants=options.variant,
            strict=options.strict,
        )
        try:
            diagnostics = experiment.check()
        except RunnerError as error:
            diagnostics, failed = error.diagnostics, True
            show_error(error, options.traceback)
        else:
            show_diagnostics(diagnostics)
            warnings = f", with {len(diagnostics)} warning{'s' * (len(diagnostics) > 1)}"
            heading = f"{path} is ready to train{warnings if diagnostics else ''}"
            for line in heading, *experiment.summary().splitlines():
                print(printable(line), file=results, flush=True)
        found += [{"experiment": path, **as_json(each)} for each in diagnostics]
    if options.json is not None:
        write_json(options.json, found)
    return int(failed)

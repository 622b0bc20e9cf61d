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
from runner.config.diagnostics import as_json, printable
from runner.errors import RunnerError
from runner.experiment import Experiment
from runner.sweep import Sweep


def execute(options: argparse.Namespace) -> int:
    require_json_path(options.json)
    results = sys.stderr if is_stdout(options.json) else sys.stdout
    found, failed = [], False
    for path in options.ini:
        given = {"variables": options.var, "variants": options.variant, "strict": options.strict}
        experiment = Experiment(
            path, overwrite_output_dir=options.overwrite, config_changes=options.set, **given
        )
        try:
            diagnostics = experiment.check()
            if experiment._source.declares_sweep:
                of_points = Sweep(path, options.set, **given).check()
                diagnostics = list(dict.fromkeys([*diagnostics, *of_points]))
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

"""`runner evaluate`: a trained model's scores on a file, and the examples that it gets wrong."""

import argparse
import sys
from pathlib import Path

from runner.cli._reporting import (
    is_stdout,
    require_json_path,
    require_writable,
    show_diagnostics,
    write_json,
    write_result,
)
from runner.errors import RunnerError
from runner.evaluation import ERRORS_HEADING, Report
from runner.inference import Predictor
from runner.source import ExperimentSource
from runner.training.hooks import as_json_numbers


def evaluate(options: argparse.Namespace) -> int:
    paths = [path for path in (options.json, options.errors) if path is not None]
    if len({Path(path).resolve() for path in paths}) < len(paths):
        raise RunnerError("--json and --errors each need a file of their own")
    inputs = [*filter(None, [options.file]), *options.input.values()]
    for path in paths:
        require_writable(path, inputs)
    require_json_path(options.json)
    _require_errors_path(options.errors)
    source = ExperimentSource(options.model, options.set, options.var, options.variant)
    predictor = Predictor.from_source(source, options.checkpoint, options.strict)
    for path in (each for each in paths if not is_stdout(each)):
        predictor.require_writable(path)
    predictor.load(options.checkpoint)
    if options.int8:
        predictor.use_int8()

    runners = predictor.assembly.runners
    if options.file is not None:
        dataset = predictor.dataset_of_file(runners, options.file)
    elif options.input:
        dataset = predictor.dataset(runners, {}, options.input)
    else:
        dataset = predictor.stored_dataset(None)
    dataset = predictor.with_references(dataset, lambda text: print(text, file=sys.stderr))
    report = Report(predictor, dataset, *predictor.run(dataset, show=show_diagnostics))
    print(report.describe(), file=sys.stderr if any(map(is_stdout, paths)) else sys.stdout)
    if options.json is not None:
        write_json(options.json, [as_json_numbers(report)])
    if options.errors is not None:
        write_result(options.errors, report.errors_as_csv())
        print(f"Wrote {len(report.errors):,} wrong examples to {options.errors}.", file=sys.stderr)
    return 0


def _require_errors_path(path: str | None) -> None:
    """Replace only an earlier list of errors, so that a slip cannot destroy a data file."""
    if path is None or is_stdout(path) or not Path(path).is_file():
        return
    with Path(path).open("rb") as file:
        start = file.read(64)
    if start and not start.startswith(",".join(ERRORS_HEADING).encode()):
        raise RunnerError(f"'{path}' exists, and is not an earlier list of errors")

"""`runner run`."""

import argparse
import os
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from runner.cli._reporting import (
    is_stdout,
    require_json_path,
    require_writable,
    show_diagnostics,
    show_scores,
)
from runner.config.display import printable
from runner.errors import RunnerError
from runner.experiment import _inputs
from runner.experiment._assembly import check_data
from runner.experiment._check_paths import why_forbidden
from runner.experiment._console import Console
from runner.experiment._data_file import Slice, run_data_file
from runner.experiment._inference import Inference
from runner.experiment._source import Source
from runner.experiment._trained import Trained
from runner.readers._lines import lines_of
from runner.runners import Runner
from runner.writers import AutoWriter
from runner.writers._text import as_line

# Lines of a pipe that are sorted into batches together. Memory stays flat however many follow.
_CHUNK = 10_000


def execute(options: argparse.Namespace) -> int:
    source = Source(options.model, options.set, options.var, options.variant)
    if options.data is None:
        _run_on_series(source, options)
        return 0
    require_json_path(options.json)
    part = _grid_slice() if options.grid else None
    checkpoints = options.checkpoint or None
    scores = run_data_file(
        source, options.data, checkpoints, options.strict, Console(), part, options.int8
    )
    show_scores(((dataset.name, metrics) for dataset, metrics in scores), options.json)
    return 0


def _run_on_series(source: Source, options: argparse.Namespace) -> None:
    files, outputs = dict(options.input), options.output
    for path in outputs.values():
        require_writable(path, [options.model, *files.values(), *filter(None, [options.score])])
    trained = Trained.from_source(source, options.checkpoint, options.strict)
    for path in outputs.values():
        if not is_stdout(path) and (cause := why_forbidden(trained.model, path)):
            raise RunnerError(cause)
    trained.load(options.checkpoint)
    if options.int8:
        trained.use_int8()
    outputs = outputs or {trained.model.runners[0].output_series: "-"}
    runners = _runners(trained, list(outputs), options)
    if options.score:
        files[_inputs.target_series(trained.pipeline, runners)] = options.score
    missing = [each for each in _inputs.root_series(trained.pipeline, runners) if each not in files]
    if not options.input and len(missing) == 1:
        files[missing[0]] = "-"
    elif not options.input and (missing or not files):
        raise RunnerError(
            f"the model reads {len(missing)} series ({', '.join(missing)}), and a pipe gives one",
            "name each with --input SERIES=PATH" if missing else "give it a DATA_INI, or --score",
        )
    piped = [series for series, path in files.items() if path == "-"]
    if len(piped) > 1 or sum(map(is_stdout, outputs.values())) > 1:
        raise RunnerError("only one series can use standard input, and one standard output")
    files = {series: path for series, path in files.items() if path != "-"}
    streams = piped and not files and all(map(is_stdout, outputs.values()))

    def vet(inference: Inference) -> None:
        check_data(inference, options.strict)
        show_diagnostics(trained.model.builder.diagnostics)

    done = 0
    for lines in _chunks(_CHUNK if streams else None) if piped else [[]]:
        dataset = trained.dataset(runners, dict.fromkeys(piped, lines), files)
        results = trained.outputs(runners, dataset, None if done else vet)
        for series, path in outputs.items():
            _write(path, _formatted(results[series], done, options))
        done += len(dataset)


def _runners(trained: Trained, series: list[str], options: argparse.Namespace) -> list[Runner]:
    if options.n_best is None and not options.score:
        return trained.runners_for(series)
    runner = _inputs.runner_of(trained.model.runners, series[0])
    if options.score:
        return [_inputs.scoring_runner(runner)]
    return [_inputs.n_best_runner(runner, options.n_best)]


def _chunks(size: int | None) -> Iterator[list[str]]:
    lines = lines_of(sys.stdin.buffer, "<stdin>")
    if size is None:
        yield list(lines)
        return
    # Someone who types wants each answer at once.
    while chunk := list(islice(lines, 1 if sys.stdin.isatty() else size)):
        yield chunk


def _formatted(outputs: list[Any], done: int, options: argparse.Namespace) -> list[Any]:
    if options.score:
        return [f"{-sum(xents):.6f}" for xents in outputs]
    if options.n_best is None:
        return outputs
    return [
        f"{number}\t{score:.6f}\t{as_line(output)}"
        for number, hypotheses in enumerate(outputs, done + 1)
        for output, score in hypotheses
    ]


def _write(path: str, outputs: list[Any]) -> None:
    if not is_stdout(path):
        AutoWriter(path, outputs)
        return
    for line in map(as_line, outputs):
        print("\t".join(map(printable, line.split("\t"))) if sys.stdout.isatty() else line)
    sys.stdout.flush()


def _grid_slice() -> Slice:
    try:
        task, size = (int(os.environ[f"SGE_TASK_{name}"]) for name in ("ID", "STEPSIZE"))
        if task < 1 or size < 1:
            raise ValueError
    except (KeyError, ValueError):
        raise RunnerError("--sge needs positive SGE_TASK_ID and SGE_TASK_STEPSIZE") from None
    return Slice(task - 1, size)

"""`runner run`: a trained model on a file, on a data INI, or on series from files and a pipe."""

import argparse
import glob
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import count, islice
from pathlib import Path
from typing import Any

from runner.cli._conversation import converse
from runner.cli._data_ini import Slice, run_data_file
from runner.cli._reporting import (
    is_stdout,
    require_json_path,
    require_writable,
    show_diagnostics,
    show_scores,
)
from runner.config.diagnostics import printable
from runner.console import Console
from runner.conversing import Replier, language_model_of
from runner.dataset import Dataset, NumberedLines
from runner.errors import RunnerError
from runner.inference import Predictor, decoder_of
from runner.readers import MAX_LINE_LENGTH, lines_of, read_lines
from runner.runners import Runner
from runner.source import ExperimentSource
from runner.storage import is_stream
from runner.writers import Append, appending, as_line

# A pipe or a file is read this many lines at a time, so that memory stays flat however long it is.
_CHUNK = 10_000
# What the writer may add to the name of an output, depending on the data.
_SUFFIXES = ("", ".npy", ".npz")


def run(options: argparse.Namespace) -> int:
    source = ExperimentSource(options.model, options.set, options.var, options.variant)
    if options.data is None:
        _run_on_series(source, options)
        return 0
    require_json_path(options.json)
    part = _grid_slice() if options.grid else None
    checkpoints = options.checkpoint or None
    scores = run_data_file(
        source,
        options.data,
        checkpoints,
        options.strict,
        Console(),
        part,
        options.int8,
        options.overwrite,
    )
    show_scores(((dataset.name, metrics) for dataset, metrics in scores), options.json)
    return 0


def _run_on_series(source: ExperimentSource, options: argparse.Namespace) -> None:
    files, outputs = dict(options.input), options.output
    inputs = [options.model, *files.values(), *filter(None, [options.score, options.file])]
    require_writable(options.json, [*inputs, *outputs.values()])
    require_json_path(options.json)
    if is_stdout(options.json) and (not outputs or any(map(is_stdout, outputs.values()))):
        raise RunnerError("the outputs go to standard output, so --json needs a file")
    _require_free(list(outputs.values()), inputs)
    predictor = Predictor.from_source(source, options.checkpoint, options.strict)
    for path in outputs.values():
        for name in (path + suffix for suffix in _SUFFIXES):
            if not is_stdout(path) and not is_stream(name):
                predictor.require_writable(name)
    predictor.load(options.checkpoint)
    if options.int8:
        predictor.use_int8()
    if _wants_to_converse(options) and (replier := _replier(predictor)):
        converse(replier)
        return
    outputs = outputs or {predictor.runner().output_series: "-"}
    runners = _runners(predictor, list(outputs), options)
    if options.file is not None or options.samples is not None:
        if options.file is None:
            dataset = predictor.dataset(runners, options.samples)
        else:
            dataset = predictor.dataset_of_file(runners, options.file)
        _run_and_write(predictor, runners, [dataset], outputs, options)
        return
    target = predictor.target_series(runners) if options.score else None
    if target is not None:
        if target in files:
            raise RunnerError(f"--score gives series '{target}', so --input cannot give it too")
        files[target] = options.score
    missing = [each for each in predictor.input_series(runners) if each not in files]
    if not options.input and len(missing) == 1:
        files[missing[0]] = "-"
    elif not options.input and (missing or not files):
        raise RunnerError(
            f"the model reads {len(missing)} series ({', '.join(missing)}), and a pipe gives one",
            "name each with --input SERIES=PATH"
            if missing
            else "give it --samples N, a DATA_INI, or --score",
        )
    piped = [series for series, path in files.items() if path == "-"]
    if len(piped) > 1 or sum(map(is_stdout, outputs.values())) > 1:
        raise RunnerError("only one series can use standard input, and one standard output")
    files = {series: path for series, path in files.items() if path != "-"}
    datasets: Iterable[Dataset]
    if target is None and (alone := _chunks_of_only_input(predictor, piped, files)):
        series, chunks = alone
        datasets = (predictor.dataset(runners, {series: lines}) for lines in chunks)
    else:
        given = {series: NumberedLines(_lines_of_stdin()) for series in piped}
        if target is not None and target in files:
            datasets = [_with_targets(predictor, runners, given, files, target)]
        else:
            datasets = [predictor.dataset(runners, given, files)]
    _run_and_write(predictor, runners, datasets, outputs, options)


def _run_and_write(
    predictor: Predictor,
    runners: list[Runner],
    chunks: Iterable[Dataset],
    paths: Mapping[str, str],
    options: argparse.Namespace,
) -> None:
    """Run one dataset after another. Any references are scored, on stderr; they come in one."""
    done = 0
    appends: dict[str, Append] = {}
    with ExitStack() as stack:
        for dataset in chunks:
            seed = None if options.seed is None else options.seed + done
            results = predictor.outputs(runners, dataset, show_diagnostics, seed)
            for series, path in paths.items():
                outputs = _formatted(results[series], done, options)
                if series not in appends and not is_stdout(path):
                    appends[series] = stack.enter_context(
                        appending(path, next(iter(outputs), None))
                    )
                appends.get(series, _print)(outputs)
            done += len(dataset)
    if options.score or options.probabilities or options.n_best is not None:
        return
    has_references = any(name in dataset for name in predictor.reference_series())
    if not (kept := predictor.referenced(dataset) if has_references else []):
        if options.json:
            raise RunnerError("there are no references, so --json has no scores to write")
        return
    if len(kept) < len(dataset):
        dataset = dataset.subset(kept)
        results = {series: [each[index] for index in kept] for series, each in results.items()}
    # Without an evaluator, only the losses can say how good the outputs are.
    metrics = predictor.metrics(dataset, [], results) or predictor.metrics(
        dataset, *predictor.run(dataset)
    )
    show_scores([(dataset.name, metrics)], options.json, sys.stderr)


def _wants_to_converse(options: argparse.Namespace) -> bool:
    asks_for_more = options.input or options.output or options.score or options.n_best is not None
    asks_for_more = asks_for_more or options.file or options.probabilities or options.samples
    return not asks_for_more and sys.stdin.isatty() and sys.stdout.isatty()


def _replier(predictor: Predictor) -> Replier | None:
    """None unless the first runner's model has a chat template, and reads the user's own words."""
    decoder, runner = language_model_of(predictor), predictor.runner()
    if decoder is None or decoder is not decoder_of(runner) or not decoder.tokenization.uses_chat:
        return None
    # Preprocessing may wrap each line in an instruction, and a conversation would leave that out.
    if predictor.input_series([runner]) != [decoder.prompts.series]:
        return None
    return Replier(predictor, decoder)


def _require_free(outputs: list[str], inputs: list[str]) -> None:
    """Refuse to write over an input or another output, even under a suffix that a writer adds."""
    paths = [path for path in outputs if not is_stdout(path)]
    matches = [match for each in inputs for match in [each, *glob.glob(each)]]  # noqa: PTH207
    read = [Path(each).stat() for each in matches if Path(each).is_file()]
    # Standard input may be closed, or an object with no descriptor.
    with suppress(OSError, AttributeError):
        read.append(os.fstat(sys.stdin.fileno()))
    for number, path in enumerate(paths):
        require_writable(path)
        for name in (Path(path + suffix) for suffix in _SUFFIXES):
            if name.is_file() and any(os.path.samestat(name.stat(), each) for each in read):
                raise RunnerError(f"writing '{name}' would overwrite an input")
        earlier = [Path(each).resolve() for each in paths[:number]]
        if Path(path).resolve() in earlier and not Path(path).is_char_device():
            raise RunnerError(f"two outputs would be written to '{path}'")


def _with_targets(
    predictor: Predictor,
    runners: list[Runner],
    piped: Mapping[str, Sequence[str]],
    files: dict[str, str],
    target: str,
) -> Dataset:
    """The inputs with the targets of `--score`.

    That file may hold plain lines, or have the format of the training data, such as a table.
    The likelier form is tried first.
    """
    path = files[target]

    def in_format() -> Dataset:
        return predictor.dataset(runners, piped, files)

    def as_lines() -> Dataset:
        others = {series: each for series, each in files.items() if series != target}
        lines = NumberedLines(read_lines(path), name=path)
        return predictor.dataset(runners, {**piped, target: lines}, others)

    if not Path(path).is_file():  # A glob, or a pipe that can be read only once.
        return as_lines() if piped and Path(path).exists() else in_format()
    with Path(path).open("rb") as file:
        has_tabs = b"\t" in file.readline(MAX_LINE_LENGTH) and not path.lower().endswith(".gz")
    if has_tabs:
        return in_format()
    first, second = (as_lines, in_format) if piped else (in_format, as_lines)
    try:
        return first()
    except RunnerError as error:
        # If the first line could be read, the form was right and a later line is damaged.
        if not any(each.location and each.location.line > 1 for each in error.diagnostics):
            with suppress(RunnerError):
                return second()
        raise


def _runners(predictor: Predictor, series: list[str], options: argparse.Namespace) -> list[Runner]:
    if options.probabilities:
        return [predictor.probability_runner(series[0])]
    if options.n_best is None and not options.score:
        return predictor.runners_for(series)
    if options.score:
        return [predictor.scoring_runner(series[0])]
    return [predictor.n_best_runner(series[0], options.n_best)]


def _chunks_of_only_input(
    predictor: Predictor, piped: list[str], files: Mapping[str, str]
) -> tuple[str, Iterator[NumberedLines]] | None:
    """If all the input is one pipe or one file of lines: its series, and its lines in chunks."""
    if len(piped) + len(files) != 1 or {*piped, *files} & set(predictor.reference_series()):
        return None
    if piped:
        # Someone who types wants each answer at once.
        return piped[0], _chunks(_lines_of_stdin(), 1 if sys.stdin.isatty() else _CHUNK, None)
    ((series, path),) = files.items()
    encoding = predictor.pipeline.encoding_of_lines(series)
    if encoding is None or not Path(path).is_file():
        return None
    return series, _chunks(read_lines(path, encoding), _CHUNK, path)


def _lines_of_stdin() -> Iterator[str]:
    return lines_of(sys.stdin.buffer, "<stdin>")


def _chunks(lines: Iterator[str], size: int, name: str | None) -> Iterator[NumberedLines]:
    """Input without lines gives one empty chunk, so that its output is written too."""
    for first in count(1, size):
        chunk = NumberedLines(islice(lines, size), first, name)
        if chunk or first == 1:
            yield chunk
        if len(chunk) < size:
            return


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


def _print(outputs: Iterable[Any]) -> None:
    for line in map(as_line, outputs):
        print("\t".join(map(printable, line.split("\t"))) if sys.stdout.isatty() else line)
    sys.stdout.flush()


def _grid_slice() -> Slice:
    """The examples of this task, from the variables that SGE sets for a job array."""
    try:
        task, size = (int(os.environ[f"SGE_TASK_{name}"]) for name in ("ID", "STEPSIZE"))
        if task < 1 or size < 1:
            raise ValueError
    except (KeyError, ValueError):
        raise RunnerError("--sge needs positive SGE_TASK_ID and SGE_TASK_STEPSIZE") from None
    return Slice(task - 1, size)

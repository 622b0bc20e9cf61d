"""`runner run exp.ini data.ini`: a trained model on the datasets of a second INI file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from runner.config.builder import Builder
from runner.config.reading import read
from runner.dataset import Dataset
from runner.errors import RunnerError, Setting
from runner.experiment._assembly import check_test_sets
from runner.experiment._console import Console
from runner.experiment._inference import metrics_of, output_series
from runner.experiment._outputs import OutputFiles
from runner.experiment._settings import DataMain
from runner.experiment._source import Source
from runner.experiment._trained import Trained


@dataclass(frozen=True)
class Slice:
    """The examples of one task of a job array, whose outputs are named after `start`."""

    start: int
    size: int


def run_data_file(
    source: Source,
    path: str,
    checkpoints: list[str] | None,
    strict: bool,
    console: Console,
    part: Slice | None = None,
    int8: bool = False,
    overwrite: bool = False,
) -> Iterator[tuple[Dataset, dict[str, float]]]:
    """Check everything, and then run, write and score each dataset."""
    builder = Builder(read(path))
    builder.check(DataMain)
    values: dict[str, Any] = builder.build_main(DataMain)
    builder.raise_errors(strict)
    data = DataMain(**values)
    trained = Trained.from_source(source, checkpoints or data.variables, strict)
    model = trained.model
    model.builder.adopt(builder, data)
    named_here = data.variables and not checkpoints
    trained.load(checkpoints or data.variables, Setting(data, "variables") if named_here else None)
    if int8:
        trained.use_int8()
    tests = data.test_datasets if part is None else [_sliced(data.test_datasets, part)]
    files = OutputFiles(model, overwrite, builder.document)
    inferences = check_test_sets(files, tests, strict)
    for diagnostic in model.builder.diagnostics:
        console.show(diagnostic)
    for inference in inferences:
        dataset = inference.dataset
        with model.active("running"), builder.importing():
            results = inference.run(int8=int8, trained=True)
            outputs = output_series(model, dataset, results)
            for written in files.write(dataset, outputs):
                console.say(f"Wrote {written}.")
            metrics = metrics_of(model, dataset, results, outputs)
        yield dataset, metrics


def _sliced(datasets: list[Dataset], part: Slice) -> Dataset:
    if len(datasets) != 1:
        raise RunnerError(f"--sge takes one dataset, not {len(datasets)}")
    (whole,) = datasets
    if part.start >= len(whole):
        raise RunnerError(f"the task starts at line {part.start + 1} of {len(whole)}")
    piece = whole.subset(range(part.start, min(part.start + part.size, len(whole))))
    piece.outputs = [each._replace(path=f"{each.path}.{part.start:010d}") for each in whole.outputs]
    return piece

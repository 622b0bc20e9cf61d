"""`runner run MODEL DATA_INI`: the datasets that a second INI file names."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from runner.checking.check import check_test_sets
from runner.config.builder import Builder
from runner.config.reading import read
from runner.console import Console
from runner.dataset import Dataset
from runner.errors import RunnerError, Setting
from runner.inference import Predictor
from runner.running.dataset_run import metrics_of, output_series
from runner.running.outputs import OutputFiles
from runner.settings import DataMain
from runner.source import ExperimentSource


@dataclass(frozen=True)
class Slice:
    """The examples of one task of a job array. Its output files are numbered by `start`."""

    start: int
    size: int


def run_data_file(
    source: ExperimentSource,
    path: str,
    checkpoints: list[str] | None,
    strict: bool,
    console: Console,
    part: Slice | None = None,
    int8: bool = False,
    overwrite: bool = False,
) -> Iterator[tuple[Dataset, dict[str, float]]]:
    """Check the datasets of the data INI at `path`; then run, write and score each of them."""
    builder = Builder(read(path))
    builder.check(DataMain)
    values: dict[str, Any] = builder.build_main(DataMain)
    builder.raise_errors(strict)
    data = DataMain(**values)
    trained = Predictor.from_source(source, checkpoints or data.variables, strict)
    assembly = trained.assembly
    assembly.builder.adopt(builder, data)
    named_here = data.variables and not checkpoints
    trained.load(checkpoints or data.variables, Setting(data, "variables") if named_here else None)
    if int8:
        trained.use_int8()
    tests = data.test_datasets if part is None else [_sliced(data.test_datasets, part)]
    files = OutputFiles(assembly, overwrite, builder.document)
    dataset_runs = check_test_sets(files, tests, strict)
    for diagnostic in assembly.builder.diagnostics:
        console.show(diagnostic)
    for dataset_run in dataset_runs:
        dataset = dataset_run.dataset
        with assembly.active("running"), builder.importing():
            results = dataset_run.run(int8=int8, trained=True)
            outputs = output_series(assembly, dataset, results)
            for written in files.write(dataset, outputs):
                console.say(f"Wrote {written}.")
            metrics = metrics_of(assembly, dataset, results, outputs)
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

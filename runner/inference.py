"""The `Predictor`: a trained model, which the commands, the server and export all use."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from runner import dataset as datasets
from runner.assembly import Assembly, assemble_for_running
from runner.checking.check import check_test_sets
from runner.checking.data import cut_problems
from runner.checking.series import missing_series
from runner.config import ObjectRef
from runner.config.builder import Builder
from runner.config.reading import read
from runner.console import Console
from runner.dataset import Dataset
from runner.decoders import AutoregressiveDecoder, BeamSearchDecoder, TextDecoder
from runner.errors import RunnerError, Setting, SettingError, did_you_mean
from runner.graph import Part, fields_of, readers_of
from runner.nn import Linear, adopt_linear_layers, int8_levels
from runner.run_folder.as_trained import TRAINED_PIPELINE, restore_trained_model
from runner.run_folder.layout import LOG, RunFolder
from runner.run_folder.record import require_python_values, saved_vocabularies
from runner.run_folder.weights import Weights
from runner.runners import BeamSearchRunner, Hypothesis, NBestRunner, Runner, XentRunner
from runner.running.dataset_run import DatasetRun, Outputs, RunnerResult, metrics_of, output_series
from runner.running.outputs import OutputFiles
from runner.settings import DataMain, listed
from runner.source import ExperimentSource, output_folder
from runner.training.plan import TrainingPlan

Inputs = Sequence[Any] | Mapping[str, Sequence[Any]]


def root_series(pipeline: Dataset, runners: Sequence[Runner], targets: bool = True) -> list[str]:
    """The series that a user must give for these runners."""
    read = (field.series for field in readers_of([each.fetch for each in runners], targets))
    roots = (
        root for each in read for root in (pipeline.roots(each) if each in pipeline else [each])
    )
    return list(dict.fromkeys(roots))


def target_series(pipeline: Dataset, runners: Sequence[Runner]) -> str:
    """The series that a scoring runner scores."""
    sources = root_series(pipeline, runners, targets=False)
    targets = [each for each in root_series(pipeline, runners) if each not in sources]
    return (targets or sources)[-1]


def by_series(inputs: Inputs, needed: Sequence[str]) -> dict[str, Sequence[Any]]:
    if isinstance(inputs, str):
        raise RunnerError("expected a list of inputs, not one string", f"write [{inputs[:30]!r}]")
    if isinstance(inputs, Mapping):
        return dict(inputs)
    if len(needed) != 1:
        raise RunnerError(
            f"the model reads {len(needed)} series ({', '.join(needed)}), so each must be named",
            "give --input SERIES=PATH for each or, from Python, a dict of lists",
        )
    return {needed[0]: inputs}


def dataset_of_inputs(
    pipeline: Dataset,
    runners: Sequence[Runner],
    given: Mapping[str, Sequence[Any]],
    files: Mapping[str, str],
) -> Dataset:
    """Strings are lines of a file, for the series' own reader. Anything else is an example."""
    fields = fields_of(node for each in runners for node in (each.fetch, *each.losses.values()))
    known = [*pipeline.series, *(field.series for field in fields)]
    for series in *given, *files:
        if series not in known:
            hint = did_you_mean(series, known) or f"it reads: {', '.join(dict.fromkeys(known))}"
            raise RunnerError(f"the model knows no series '{series}'", hint)
    if strings := [series for series, examples in given.items() if isinstance(examples, str)]:
        raise RunnerError(f"series '{strings[0]}' must be a list of inputs, not one string")
    given = {key: each if isinstance(each, list) else list(each) for key, each in given.items()}
    lines = {key: each for key, each in given.items() if all(isinstance(x, str) for x in each)}
    examples_given = {key: each for key, each in given.items() if key not in lines}
    dataset = pipeline.with_inputs(files, lines, examples_given)
    dataset.name = "input"
    require_inputs(pipeline, runners, dataset)
    return dataset


def require_inputs(pipeline: Dataset, runners: Sequence[Runner], dataset: Dataset) -> None:
    if any(field.series not in dataset for field in fields_of(each.fetch for each in runners)):
        missing = [each for each in root_series(pipeline, runners) if each not in dataset]
        raise RunnerError(f"the model also needs series {', '.join(map(repr, missing))}")


def runner_of(runners: Sequence[Runner], series: str | None) -> Runner:
    by_name = {runner.output_series: runner for runner in runners}
    if series is not None and series not in by_name:
        hint = did_you_mean(series, by_name) or f"they make: {', '.join(by_name)}"
        raise RunnerError(f"no runner makes series '{series}'", hint)
    return runners[0] if series is None else by_name[series]


def n_best_runner(runner: Runner, size: int) -> NBestRunner:
    """The runner's own beam search, made wide enough, or else a new one over its decoder."""
    decoder = runner.decoder
    if size < 1:
        raise RunnerError(f"an n-best list needs at least 1 entry, not {size}")
    if isinstance(runner, BeamSearchRunner) and isinstance(decoder, BeamSearchDecoder):
        width = max(size, decoder.beam_size)
        search = BeamSearchDecoder(
            decoder.parent_decoder, width, decoder.max_steps, decoder.asked_normalization
        )
    elif isinstance(decoder, AutoregressiveDecoder):
        search = BeamSearchDecoder(decoder, size, length_normalization=0.0)
    else:
        raise RunnerError(f"'{decoder.name}' does not search, so it has no n-best lists")
    return NBestRunner(runner.output_series, search, size, runner.postprocess)


def decoder_of(runner: Runner) -> Part:
    """Its decoder, or the one that its beam searches."""
    return getattr(runner.decoder, "parent_decoder", runner.decoder)


def scoring_runner(runner: Runner) -> XentRunner:
    decoder = decoder_of(runner)
    if not isinstance(decoder, TextDecoder) or decoder.xents is None:
        raise RunnerError(f"'{decoder.name}' cannot score given targets")
    return XentRunner(runner.output_series, decoder)


class Predictor:
    """`record` is the run folder that its vocabularies came from, if there is one."""

    def __init__(self, assembly: Assembly, record: RunFolder | None) -> None:
        self.assembly, self._record = assembly, record
        self.has_weights = self.int8 = False

    @classmethod
    def after_training(cls, plan: TrainingPlan, folder: RunFolder) -> "Predictor":
        trained = cls(plan.assembly, folder)
        trained.pipeline = [plan.leading, *plan.assembly.validation_sets][-1]
        trained.load(None)
        return trained

    @classmethod
    def from_source(
        cls, source: ExperimentSource, checkpoints: Sequence[str] | None, strict: bool
    ) -> "Predictor":
        document = source.read()
        beside = RunFolder(Path(checkpoints[0]).parent) if checkpoints else None
        folders = (source.run, beside, output_folder(document))
        record = next((each for each in folders if each is not None and each.holds_run), None)
        # Weights from elsewhere say nothing of the run that the INI names.
        has_weights = record is not None and (record is beside or not checkpoints)
        if source.run is None and record and has_weights and (record / LOG).exists():
            restore_trained_model(document, record, source.has_choices)
        existing = {} if record is None else saved_vocabularies(document, record)
        if source.run is not None:
            require_python_values(document, source.run)
        return cls(assemble_for_running(document, existing, strict), record)

    def load(self, checkpoints: Sequence[str] | None, setting: Setting | None = None) -> None:
        assembly = self.assembly
        with assembly.active("loading"), assembly.blaming(None, "loading weights"):
            names = listed(checkpoints if isinstance(checkpoints, str) else list(checkpoints or ()))
            names = names or [str(RunFolder(assembly.main.output).default_weights())]
            assembly.main.require_ensemble_size(len(names))
            self.has_weights = False
            assembly.replicas = [assembly.graph.replica() for _ in names[1:]]
            for index, graph in enumerate([assembly.graph, *assembly.replicas]):
                blamed = setting and Setting(setting.owner, setting.argument, (index,))
                Weights.read(names[index], blamed).load_into(graph, blamed)
        self.has_weights = True

    def use_int8(self) -> None:
        """Compute the linear layers in 8 bits from now on, and all else in float32."""
        assembly = self.assembly
        if assembly.hardware.device.type != "cpu":
            message = f"int8 runs on a CPU, and the model is on {assembly.hardware.device}"
            raise RunnerError(message, 'set device="cpu", as with -s device=cpu')
        if int8_levels() is None:
            raise RunnerError("int8 needs an x86 CPU with AVX2, and a build of torch with oneDNN")
        for graph in assembly.graph, *assembly.replicas:
            adopt_linear_layers(graph)
        kinds = Linear, AutoregressiveDecoder
        if not any(isinstance(each, kinds) for each in assembly.graph.modules()):
            raise RunnerError("int8 applies to linear layers, and this model has none")
        assembly.hardware, self.int8 = replace(assembly.hardware, dtype=torch.float32), True

    @cached_property
    def pipeline(self) -> Dataset:
        """A dataset whose readers and preprocessors are those of the training."""
        builder = self.assembly.builder
        section = self._record.manifest["pipeline"] if self._record else self._main_dataset()
        if TRAINED_PIPELINE in builder.document.sections:
            section = TRAINED_PIPELINE
        if section is None or section not in builder.document.sections:
            return Dataset("input", {})
        with datasets.unopened():
            return Builder(
                builder.document, existing=builder.objects, data_files=False
            ).build_section(section)

    def stored_dataset(self, section: str | None) -> Dataset:
        """The dataset of a section, or else the last validation set."""
        builder = self.assembly.builder
        if section is None and self.assembly.validation_sets:
            return self.assembly.validation_sets[-1]
        if (section := section or self._main_dataset(["val_dataset"])) is None:
            raise RunnerError("the experiment has no val_dataset, so name a dataset to evaluate")
        if not isinstance(section, str):
            raise RunnerError(f"expected a dataset or a section, not {type(section).__name__}")
        built = Builder(builder.document, existing=builder.objects).build_section(section)
        if not isinstance(built, Dataset):
            raise RunnerError(f"[{section}] is not a dataset")
        return built

    def run(
        self, dataset: Dataset, progress: Callable[[int], None] | None = None
    ) -> tuple[list[RunnerResult], Outputs]:
        assembly = self.assembly
        inputs = readers_of((runner.fetch for runner in assembly.runners), targets=False)
        with assembly.active("running"), assembly.blaming(None, "running the model"):
            if problems := list(missing_series([(dataset, inputs)])):
                raise SettingError.gather(problems)
            dataset_run = DatasetRun(assembly, dataset)
            _warn_of_cuts(dataset_run)
            results = dataset_run.run(progress=progress, int8=self.int8, trained=True)
            return results, output_series(assembly, dataset, results)

    def runners_for(self, series: Sequence[str]) -> list[Runner]:
        """The runners that these output series need. `[main] postprocess` may need any."""
        if any(name in series for name, _ in self.assembly.main.postprocess or ()):
            return self.assembly.runners
        return [runner_of(self.assembly.runners, each) for each in dict.fromkeys(series)]

    def dataset(
        self, runners: Sequence[Runner], inputs: Inputs, files: Mapping[str, str] | None = None
    ) -> Dataset:
        with self.assembly.active("reading"):
            given = by_series(inputs, root_series(self.pipeline, runners))
            return dataset_of_inputs(self.pipeline, runners, given, files or {})

    def outputs(
        self,
        runners: Sequence[Runner],
        dataset: Dataset,
        vet: Callable[[DatasetRun], None] | None = None,
    ) -> Outputs:
        """Only these runners' series; given all of the model's, those of `postprocess` too."""
        assembly = self.assembly
        with assembly.active("running"):
            dataset_run = DatasetRun(assembly, dataset, runners, with_losses=False)
            (vet or _warn_of_cuts)(dataset_run)
            results = dataset_run.run(int8=self.int8, trained=True)
            if runners is assembly.runners:
                return output_series(assembly, dataset, results)
            return {result.output_series: result.outputs for result in results}

    def predict(self, inputs: Inputs, series: str | None) -> list[Any]:
        series = series or self.assembly.runners[0].output_series
        runners = self.runners_for([series])
        return list(map(as_text, self.outputs(runners, self.dataset(runners, inputs))[series]))

    def n_best(self, inputs: Inputs, size: int, series: str | None) -> list[list[Hypothesis]]:
        runners = [n_best_runner(runner_of(self.assembly.runners, series), size)]
        (lists,) = self.outputs(runners, self.dataset(runners, inputs)).values()
        return [[Hypothesis(as_text(text), score) for text, score in each] for each in lists]

    def score(self, inputs: Inputs, targets: Sequence[Any], series: str | None) -> list[float]:
        runners = [scoring_runner(runner_of(self.assembly.runners, series))]
        sources = root_series(self.pipeline, runners, targets=False)
        target = target_series(self.pipeline, runners)
        given = {**(by_series(inputs, sources) if sources else {}), target: targets}
        (xents,) = self.outputs(runners, self.dataset(runners, given)).values()
        return [-sum(each) for each in xents]

    def _main_dataset(self, keys: Sequence[str] = ("val_dataset", "train_dataset")) -> str | None:
        """The section of the last dataset under the first of these keys that has one."""
        main = self.assembly.builder.document.sections["main"]
        for entry in filter(None, map(main.entry, keys)):
            for value in listed(entry.value)[-1:]:
                if isinstance(value, ObjectRef) and not value.attributes:
                    return value.name
        return None


def _warn_of_cuts(dataset_run: DatasetRun) -> None:
    if dataset_run.refusals():
        return  # Running it gives the error.
    for problem in cut_problems(dataset_run.cuts, dataset_run.dataset):
        warnings.warn(problem.message, stacklevel=2)


def as_text(output: Any) -> Any:
    is_tokens = isinstance(output, list) and all(isinstance(token, str) for token in output)
    return " ".join(output) if is_tokens else output


@dataclass(frozen=True)
class Slice:
    """The examples of one task of a job array, whose outputs are named after `start`."""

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
    """Check everything, and then run, write and score each dataset."""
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

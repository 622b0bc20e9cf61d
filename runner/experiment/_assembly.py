"""From a document to a model that has passed every check: what `runner check` does."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from runner._hardware import PROCESS_LOCK, isolated
from runner._run_folder import RunFolder
from runner.config.builder import Builder
from runner.config.document import Document
from runner.dataset import Dataset
from runner.errors import Problem, RunnerError, Setting
from runner.experiment import (
    _check_data,
    _check_memory,
    _check_metric,
    _check_paths,
    _check_series,
    _check_settings,
)
from runner.experiment._blessing import (
    bless_runners,
    bless_trainers,
    leaving_no_trace,
)
from runner.experiment._check_targets import target_problems
from runner.experiment._inference import Inference
from runner.experiment._labels import earlier_labels
from runner.experiment._limits import find_cuts, overlong_problems
from runner.experiment._model import Model
from runner.experiment._outputs import OutputFiles
from runner.experiment._plan import Plan
from runner.experiment._settings import DEFAULT_SEED, TRAINING_KEYS, Main, listed
from runner.experiment._summary import summarize
from runner.experiment._weights import Weights, summarised
from runner.feeding import Field
from runner.feeding._corpus import Corpus
from runner.feeding._statistics import Statistics
from runner.graph._walk import readers_of


def assemble_for_training(
    document: Document, strict: bool, resuming: bool = False, overwrite: bool = False
) -> tuple[Plan, list[str]]:
    """A plan whose model has its first weights and is blessed, and a summary of it."""
    kept = earlier_labels(document, RunFolder(document.output)) if resuming else {}
    builder = Builder(document, existing=kept)
    model = _build(builder, skip=())
    tests, files = model.test_sets, OutputFiles(model, overwrite)
    _report(builder, _check_series.input_problems(model, tests))
    if model.is_sound("output", "postprocess"):
        _report(builder, _check_paths.output_problems(files, tests))
    _report(builder, _check_settings.training_problems(model))
    if model.is_sound("runners", "evaluation", "minimize_metric", "tf_manager"):
        # A resume cannot change a scheduler, so a run that has begun with this mistake may go on.
        for problem in _check_settings.plateau_problems(model) if model.validation_sets else ():
            builder.report(replace(problem, severity="warning") if resuming else problem)
    if model.is_sound("runners", "postprocess"):
        _report(builder, _check_series.evaluation_problems(model))
    with model.active("preparing"):
        # A resumed run takes all from its checkpoint, and the first weights may be gone.
        if not resuming:
            _load_first_weights(model)
        builder.raise_errors()
        with _collecting(builder):
            plan = Plan(model)
        builder.raise_errors()
        statistics = _inspect(model, [*plan.corpora.values()], [*plan.inferences.values()])
        for corpus in statistics:
            cuts = find_cuts(model.nodes, corpus)
            _report(builder, _check_data.mostly_cut_problems(cuts, corpus.dataset))
        _report(builder, _check_settings.length_problems(plan))
        _report(builder, _check_memory.memory_problems(plan))
        for train in plan.corpora.values():
            for dataset in dict.fromkeys(tests):
                _report(builder, _check_data.leak_problems(train, plan.inferences[dataset].corpus))
    builder.raise_errors()
    with model.active("preparing"), model.blaming(None, "reading the training data"):
        model.note_empty_targets(plan.corpora.values())
    with _collecting(builder), leaving_no_trace(model):
        _report(builder, bless_trainers(plan))
    written = []
    with leaving_no_trace(model):
        for dataset, inference in plan.inferences.items():
            if not _has_errors(builder):
                with _collecting(builder):
                    outputs = bless_runners(inference)
                    written += files.rehearse(dataset, outputs) if dataset in tests else []
        if not _has_errors(builder):
            _report(builder, _check_metric.metric_problems(model))
    _report(builder, _check_paths.written_file_problems(files, tests, written))
    builder.raise_errors(strict)
    return plan, summarize(plan, statistics)


def assemble_for_running(document: Document, existing: dict[str, Any], strict: bool) -> Model:
    """The runners' model, without weights. No file of the training is opened."""
    builder = Builder(document, existing=existing, data_files=False)
    model = _build(builder, skip=TRAINING_KEYS)
    builder.raise_errors(strict)
    return model


def check_test_sets(files: OutputFiles, tests: Sequence[Dataset], strict: bool) -> list[Inference]:
    """Check and bless datasets that a trained model is about to run on."""
    model, builder = files.model, files.model.builder
    _report(builder, _check_series.input_problems(model, tests))
    _report(builder, _check_paths.output_problems(files, tests))
    builder.raise_errors()
    inferences, written = [], []
    for dataset in tests:
        with _collecting(builder), model.active("blessing"):
            inferences.append(inference := Inference(model, dataset))
            check_data(inference)
            written += files.rehearse(dataset, bless_runners(inference))
    _report(builder, _check_paths.written_file_problems(files, tests, written))
    builder.raise_errors(strict)
    return inferences


def check_data(inference: Inference, strict: bool = False) -> None:
    """Look for unknown words, input beyond a limit and misaligned series."""
    builder = inference.model.builder
    _inspect(inference.model, [], [inference])
    builder.raise_errors()
    _report(builder, _check_data.cut_problems(inference.cuts, inference.dataset))
    builder.raise_errors(strict)


def _build(builder: Builder, skip: Sequence[str]) -> Model:
    """As much of the model as can be built, so that later checks can still find their mistakes."""
    builder.check(Main, skip=skip, report_unused=not skip)
    main = builder.document.sections.get("main")
    entry = main and main.entry("random_seed")
    seed = entry.value if entry and isinstance(entry.value, int) else DEFAULT_SEED
    own_seed = isolated(seed, "building")
    with PROCESS_LOCK, builder.importing(), own_seed, _check_memory.bounded_parameters():
        values = builder.build_main(Main, skip=skip)
        stand_ins: dict[str, Any] = {"output": "", "runners": [], "trainer": []}
        try:
            model = Model(Main(**stand_ins | values), builder)
        except Exception as error:
            builder.add(builder.explain_exception(error, None, "assembling the model"))
            builder.raise_errors()
            raise
    _report(builder, _check_settings.runner_problems(model))
    return model


def _load_first_weights(model: Model) -> None:
    builder, graph = model.builder, model.graph
    is_whole = model.is_sound("runners", "trainer")
    if initial := listed(model.main.initial_variables):
        setting = Setting(None, "initial_variables")
        with _collecting(builder), model.blaming(None, "loading weights"):
            weights = Weights.read(initial[0], setting)
            if is_whole and (absent := weights.load_into(graph, setting, partial=True)):
                message = f"{weights.origin} lacks {summarised(absent)}, which start at random"
                builder.report(Problem(message, setting, severity="warning"))
        return
    for part in graph.parts:
        if part.needs_weights and part.load_checkpoint is None:
            message = "a run folder does not keep this part's pretrained weights"
            builder.report(Problem(message, Setting(part), "start from the original INI file"))
        elif part.load_checkpoint is not None:
            setting = Setting(part, "load_checkpoint")
            with _collecting(builder), model.blaming(part, "loading weights"):
                Weights.read(part.load_checkpoint, setting).load_into(
                    graph, setting, graph.family(part)
                )


def _inspect(
    model: Model, training: list[Corpus], inferences: list[Inference]
) -> dict[Corpus, dict[Field, Statistics]]:
    readers = readers_of(model.nodes)
    statistics = {}
    for corpus in [*training, *(inference.corpus for inference in inferences)]:
        dataset = corpus.dataset
        with _collecting(model.builder), model.blaming(dataset, f"reading '{dataset.name}'"):
            statistics[corpus] = found = corpus.statistics()
            _report(model.builder, _check_data.statistics_problems(dataset, found, readers))
            _report(
                model.builder, _check_data.alignment_problems(model, corpus, corpus in training)
            )
            for inference in (each for each in inferences if each.corpus is corpus):
                _report(model.builder, inference.refusals())
            if corpus in training:
                _report(model.builder, overlong_problems(model.nodes, corpus, training=True))
                _report(model.builder, target_problems(model, corpus))
    return statistics


def _report(builder: Builder, problems: Iterable[Problem]) -> None:
    for problem in problems:
        builder.report(problem)


def _has_errors(builder: Builder) -> bool:
    return any(diagnostic.severity == "error" for diagnostic in builder.diagnostics)


@contextmanager
def _collecting(builder: Builder) -> Iterator[None]:
    """Note a mistake and go on, so that one pass finds the independent ones."""
    try:
        yield
    except RunnerError as error:
        builder.add(error.diagnostics)

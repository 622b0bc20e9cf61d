"""What `runner check` does, in order, and what it says when all is well."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from runner.assembly import Assembly, assemble, report_problems
from runner.checking._rehearsal import leaving_no_trace, rehearse_runners, rehearse_trainers
from runner.checking._settings import (
    length_problems,
    memory_problems,
    metric_problems,
    plateau_problems,
    training_problems,
)
from runner.checking.data import (
    alignment_problems,
    cut_problems,
    leak_problems,
    mostly_cut_problems,
    statistics_problems,
    target_problems,
)
from runner.checking.series import (
    evaluation_problems,
    input_problems,
    output_problems,
    written_file_problems,
)
from runner.config.builder import Builder
from runner.config.document import Document
from runner.dataset import Dataset
from runner.errors import Problem, RunnerError, Setting
from runner.feeding import Corpus, Field, Statistics, Tokens
from runner.graph import readers_of
from runner.run_folder.layout import RunFolder
from runner.run_folder.record import earlier_labels
from runner.run_folder.weights import Weights, summarised
from runner.running.dataset_run import DatasetRun
from runner.running.limits import find_cuts, overlong_problems
from runner.running.outputs import OutputFiles
from runner.settings import listed
from runner.training.plan import TrainingPlan


def check_experiment(
    document: Document, strict: bool, resuming: bool = False, overwrite: bool = False
) -> tuple[TrainingPlan, list[str]]:
    """A plan whose model has its first weights and is blessed, and a summary of it."""
    kept = earlier_labels(document, RunFolder(document.output)) if resuming else {}
    builder = Builder(document, existing=kept)
    assembly = assemble(builder, skip=())
    tests, files = assembly.test_sets, OutputFiles(assembly, overwrite)
    report_problems(builder, input_problems(assembly, tests))
    if assembly.is_sound("output", "postprocess"):
        report_problems(builder, output_problems(files, tests))
    report_problems(builder, training_problems(assembly))
    if assembly.is_sound("runners", "evaluation", "minimize_metric"):
        # A resume cannot change a scheduler, so a run that has begun with this mistake may go on.
        for problem in plateau_problems(assembly) if assembly.validation_sets else ():
            builder.report(replace(problem, severity="warning") if resuming else problem)
    if assembly.is_sound("runners", "postprocess"):
        report_problems(builder, evaluation_problems(assembly))
    with assembly.active("preparing"):
        # A resumed run takes all from its checkpoint, and the first weights may be gone.
        if not resuming:
            _load_first_weights(assembly)
        builder.raise_errors()
        with _collecting(builder):
            plan = TrainingPlan(assembly)
        builder.raise_errors()
        statistics = _inspect(assembly, [*plan.corpora.values()], [*plan.dataset_runs.values()])
        for corpus in statistics:
            cuts = find_cuts(assembly.nodes, corpus)
            report_problems(builder, mostly_cut_problems(cuts, corpus.dataset))
        report_problems(builder, length_problems(plan))
        report_problems(builder, memory_problems(plan))
        for train in plan.corpora.values():
            for dataset in dict.fromkeys(tests):
                report_problems(builder, leak_problems(train, plan.dataset_runs[dataset].corpus))
    builder.raise_errors()
    with assembly.active("preparing"), assembly.blaming(None, "reading the training data"):
        assembly.note_empty_targets(plan.corpora.values())
    with _collecting(builder), leaving_no_trace(assembly):
        report_problems(builder, rehearse_trainers(plan))
    written = []
    with leaving_no_trace(assembly):
        for dataset, dataset_run in plan.dataset_runs.items():
            if not _has_errors(builder):
                with _collecting(builder):
                    outputs = rehearse_runners(dataset_run)
                    written += files.rehearse(dataset, outputs) if dataset in tests else []
        if not _has_errors(builder):
            report_problems(builder, metric_problems(assembly))
    report_problems(builder, written_file_problems(files, tests, written))
    builder.raise_errors(strict)
    return plan, summarize(plan, statistics)


def check_test_sets(files: OutputFiles, tests: Sequence[Dataset], strict: bool) -> list[DatasetRun]:
    """Check and bless datasets that a trained model is about to run on."""
    assembly, builder = files.assembly, files.assembly.builder
    report_problems(builder, input_problems(assembly, tests))
    report_problems(builder, output_problems(files, tests))
    builder.raise_errors()
    dataset_runs, written = [], []
    for dataset in tests:
        with _collecting(builder), assembly.active("rehearsing"):
            dataset_runs.append(dataset_run := DatasetRun(assembly, dataset))
            check_data(dataset_run)
            written += files.rehearse(dataset, rehearse_runners(dataset_run))
    report_problems(builder, written_file_problems(files, tests, written))
    builder.raise_errors(strict)
    return dataset_runs


def check_data(dataset_run: DatasetRun, strict: bool = False) -> None:
    """Look for unknown words, input beyond a limit and misaligned series."""
    builder = dataset_run.assembly.builder
    _inspect(dataset_run.assembly, [], [dataset_run])
    builder.raise_errors()
    report_problems(builder, cut_problems(dataset_run.cuts, dataset_run.dataset))
    builder.raise_errors(strict)


def _load_first_weights(assembly: Assembly) -> None:
    builder, graph = assembly.builder, assembly.graph
    is_whole = assembly.is_sound("runners", "trainer")
    if initial := listed(assembly.main.initial_variables):
        setting = Setting(None, "initial_variables")
        with _collecting(builder), assembly.blaming(None, "loading weights"):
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
            with _collecting(builder), assembly.blaming(part, "loading weights"):
                Weights.read(part.load_checkpoint, setting).load_into(
                    graph, setting, graph.family(part)
                )


def _inspect(
    assembly: Assembly, training: list[Corpus], dataset_runs: list[DatasetRun]
) -> dict[Corpus, dict[Field, Statistics]]:
    readers = readers_of(assembly.nodes)
    statistics = {}
    for corpus in [*training, *(dataset_run.corpus for dataset_run in dataset_runs)]:
        dataset = corpus.dataset
        with _collecting(assembly.builder), assembly.blaming(dataset, f"reading '{dataset.name}'"):
            statistics[corpus] = found = corpus.statistics()
            report_problems(assembly.builder, statistics_problems(dataset, found, readers))
            report_problems(
                assembly.builder, alignment_problems(assembly, corpus, corpus in training)
            )
            for dataset_run in (each for each in dataset_runs if each.corpus is corpus):
                report_problems(assembly.builder, dataset_run.refusals())
            if corpus in training:
                report_problems(
                    assembly.builder, overlong_problems(assembly.nodes, corpus, training=True)
                )
                report_problems(assembly.builder, target_problems(assembly, corpus))
    return statistics


def _has_errors(builder: Builder) -> bool:
    return any(diagnostic.severity == "error" for diagnostic in builder.diagnostics)


@contextmanager
def _collecting(builder: Builder) -> Iterator[None]:
    """Note a mistake and go on, so that one pass finds the independent ones."""
    try:
        yield
    except RunnerError as error:
        builder.add(error.diagnostics)


def summarize(
    plan: TrainingPlan, statistics: Mapping[Corpus, Mapping[Field, Statistics]]
) -> list[str]:
    assembly = plan.assembly
    rows: dict[str, str] = {}
    for corpus, by_field in statistics.items():
        dataset = corpus.dataset
        series = {field.series: _describe(field, each) for field, each in by_field.items()}
        pieces = [f"{len(corpus):,} examples", *filter(None, series.values())]
        if dataset in plan.feeds and (dropped := plan.feeds[dataset].dropped):
            reasons = ", ".join(f"{number:,} {reason}" for reason, number in dropped.items())
            pieces[0] += f", of which {sum(dropped.values()):,} are dropped ({reasons})"
        rows.setdefault(dataset.name, "; ".join(pieces))
    lines = _table(rows)

    counted: set[int] = set()
    sizes = {}
    for part in assembly.graph.parts:
        own = [each for each in part.parameters() if id(each) not in counted]
        counted |= set(map(id, own))
        if own:
            frozen = "" if any(each.requires_grad for each in own) else ", not trained"
            sizes[part.name] = f"{sum(each.numel() for each in own):,} parameters{frozen}"
    lines += _table(sizes)
    total = sum(each.numel() for each in assembly.graph.parameters())
    steps = "" if plan.planned_steps is None else f", {plan.planned_steps:,} in all"
    length = f"{plan.steps_per_epoch:,} steps an epoch{steps}"
    if assembly.validation_sets:
        extreme = "highest" if assembly.maximise else "lowest"
        lines.append(f"The best checkpoint is that of the {extreme} {assembly.main_metric}.")
    return [*lines, f"{total:,} parameters; {length}; {assembly.hardware}"]


def _describe(field: Field, summary: Statistics) -> str:
    cut = f"{summary.truncated:,} cut" if summary.truncated else ""
    if summary.longest is None:
        return cut and f"{field.series}: {cut}"
    text = f"{field.series}: mean length {summary.mean_length:.1f}, longest {summary.max_length}"
    if isinstance(field, Tokens):
        text += f", {summary.unknown / (summary.tokens or 1):.1%} unknown"
    return f"{text}, {cut}" if cut else text


def _table(rows: Mapping[str, str]) -> list[str]:
    width = max(map(len, rows), default=0)
    return [f"  {name:<{width}}  {text}" for name, text in rows.items()]

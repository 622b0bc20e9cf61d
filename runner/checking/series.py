"""The series that parts, evaluators and writers name, and the files that outputs go to."""

import codecs
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from runner.assembly import Assembly, nodes_of
from runner.dataset import Dataset
from runner.decoders import BaseDecoder
from runner.errors import Problem, RunnerError, Setting, Severity, did_you_mean, warning
from runner.feeding import Field
from runner.graph import Part, fields_of, parts_of, readers_of
from runner.run_folder.layout import weights_file
from runner.runners import Runner
from runner.running.dataset_run import can_evaluate
from runner.running.outputs import OutputFiles
from runner.storage import is_stream, why_unwritable
from runner.trainers import Trainer
from runner.training.plan import training_nodes
from runner.vocabulary import Vocabulary
from runner.writers import as_line

Target = tuple[str, Setting]


class CheckingException(RunnerError):
    """A dataset lacks series that a model reads."""


def check_dataset_and_coders(dataset: Dataset, runners: Iterable[Runner | Trainer | Part]) -> None:
    """Raise `CheckingException`, naming each series that is read and that `dataset` lacks.

    A runner needs its inputs and the references of its losses. Trainers and parts may be given too.
    """
    readers = readers_of(node for each in runners for node in nodes_of(each))
    missing = dict.fromkeys(
        f"'{field.series}', read by {_named(part)}"
        for field, part in readers.items()
        if field.series not in dataset
    )
    if missing:
        raise CheckingException(f"dataset '{dataset.name}' lacks series {'; '.join(missing)}")


def missing_series(
    needs: Sequence[tuple[Dataset, Mapping[Field, Part | None]]],
) -> Iterator[Problem]:
    """Blame the part for a series that no dataset has, and otherwise each dataset that lacks it."""
    lacking: dict[tuple[str, Part | None], list[Dataset]] = {}
    for dataset, readers in needs:
        for field, part in readers.items():
            if field.series not in dataset:
                datasets = lacking.setdefault((field.series, part), [])
                datasets += [] if dataset in datasets else [dataset]
    for (series, part), datasets in lacking.items():
        reader = series_setting(part, series, f"{_named(part)} reads it here")
        if len(needs) > 1 and not any(series in dataset for dataset, _ in needs):
            names = ", ".join(f"'{dataset.name}'" for dataset in datasets)
            known = dict.fromkeys(name for dataset in datasets for name in dataset.series)
            yield Problem(
                f"{_named(part)} reads series '{series}', which is missing from {names}",
                reader,
                did_you_mean(series, known) or f"the series are: {', '.join(known)}",
                (Setting(datasets[0], "series", remark="the series are named here"),),
            )
            continue
        for dataset in datasets:
            yield Problem(
                f"dataset '{dataset.name}' has no series '{series}', which {_named(part)} reads",
                Setting(dataset, "series"),
                f"it has: {', '.join(dataset.series)}",
                (reader,),
            )


def series_setting(part: Part | None, series: str, remark: str = "") -> Setting:
    """Where a part was told to read a series."""
    several = getattr(part, "data_ids", ())
    if not hasattr(part, "data_id") and series in several:
        return Setting(part, "data_ids", (list(several).index(series),), remark)
    return Setting(part, "data_id", remark=remark)


def _named(part: Part | None) -> str:
    return "the model" if part is None else f"'{(part.built_by or part).name}'"


def input_problems(assembly: Assembly, tests: Sequence[Dataset]) -> Iterator[Problem]:
    nodes = [node for runner in assembly.runners for node in nodes_of(runner)]
    inputs, everything = readers_of(nodes, targets=False), _validated(assembly)
    trained = training_nodes(assembly)
    needs = [(dataset, readers_of(losses)) for dataset, losses in trained.items()]
    for dataset in assembly.validation_sets:
        # Where tasks have corpora of their own, another validation set may hold a task's targets.
        others = assembly.validation_sets if len(trained) > 1 else []
        wanted = {
            field: part
            for field, part in everything.items()
            if field in inputs or not any(field.series in each for each in others)
        }
        needs.append((dataset, wanted))
    needs += [(dataset, inputs) for dataset in tests]
    yield from missing_series(needs)
    for dataset in dict.fromkeys(dataset for dataset, _ in needs):
        if not len(dataset):
            files = ", ".join(f"'{path}'" for path in dataset.files()[:3])
            message = f"dataset '{dataset.name}' is empty" + (
                f": no lines in {files}" if files else ""
            )
            yield Problem(message, Setting(dataset, "data"))
        for index, series in enumerate(getattr(dataset.batching, "ignore_series", None) or ()):
            if series not in dataset and dataset in trained:
                setting = Setting(dataset.batching, "ignore_series", (index,))
                message = f"dataset '{dataset.name}' has no series '{series}' to ignore"
                yield warning(message, setting, did_you_mean(series, dataset.series))


def _validated(assembly: Assembly) -> dict[Field, Part | None]:
    """What validation must have: the runners' inputs, and the targets of their decoders."""
    nodes = [node for runner in assembly.runners for node in nodes_of(runner)]
    costs = [part.cost for part in parts_of(nodes) if isinstance(part, BaseDecoder)]
    return readers_of([*nodes, *costs])


def produced_series(assembly: Assembly, dataset: Dataset | None = None) -> list[str]:
    """The series that the model makes, or those that it can make of `dataset`."""
    # A missing input is an error of its own, so only missing targets count here.
    inputs = readers_of(assembly.nodes, targets=False)
    runners = [
        runner
        for runner in assembly.runners
        if dataset is None
        or all(each in inputs or each.series in dataset for each in fields_of([runner.fetch]))
    ]
    later = [series for series, _ in assembly.main.postprocess or ()]
    return [*(runner.output_series for runner in runners), *later]


def evaluation_problems(assembly: Assembly) -> Iterator[Problem]:
    produced, validation = produced_series(assembly), assembly.validation_sets
    read = {field.series for field in _validated(assembly)}
    for each in assembly.evaluations:
        is_main = bool(validation) and each is assembly.evaluations[-1]
        severity: Severity = "error" if is_main else "warning"
        datasets = validation[-1:] if is_main else validation
        if each.output not in produced:
            message = f"no runner makes series '{each.output}', so {each.name} cannot be computed"
            setting = Setting(None, "evaluation", (each.index, 0))
            yield Problem(message, setting, series_hint(each.output, produced), severity=severity)
        elif each.reference in read and not any(each.reference in one for one in validation):
            continue  # It is reported as a series that a part reads.
        elif datasets and not any(can_evaluate(each, dataset, produced) for dataset in datasets):
            last = datasets[-1]
            yield Problem(
                f"dataset '{last.name}' has no series '{each.reference}', so {each.name} has no "
                "references",
                Setting(None, "evaluation", (each.index, -2)),
                f'name them in the middle, as in ("{each.output}", "{last.series[-1]}", ...)',
                (Setting(last, "series", remark="its series are named here"),),
                severity,
            )
    inputs = [series for dataset in validation for series in dataset.series]
    for key, known in ("val_preview_input_series", inputs), ("val_preview_output_series", produced):
        for index, series in enumerate(getattr(assembly.main, key) or ()):
            if validation and series not in known:
                message = f"validation has no series '{series}' to show"
                yield warning(message, Setting(None, key, (index,)), series_hint(series, known))


def series_hint(series: str, known: Sequence[str]) -> str:
    return did_you_mean(series, known) or f"the series are: {', '.join(dict.fromkeys(known))}"


def output_problems(files: OutputFiles, tests: Sequence[Dataset]) -> Iterator[Problem]:
    """What shows before the model has run. Only then is it known which suffix a writer adds."""
    assembly, targets = files.assembly, []
    for dataset in dict.fromkeys(tests):
        produced = produced_series(assembly, dataset)
        for index, (series, path, _) in enumerate(dataset.outputs):
            if series in produced or not assembly.runners:
                targets.append((path, Setting(dataset, "outputs", (index, 1))))
            else:
                message = f"no runner makes series '{series}' here, so '{path}' is not written"
                setting = Setting(dataset, "outputs", (index, 0))
                yield warning(message, setting, series_hint(series, produced))
        yield from _encoding_problems(assembly, dataset)
    for dataset in dict.fromkeys([*training_nodes(assembly), *assembly.validation_sets]):
        if dataset.outputs and dataset not in tests:
            message = f"only test sets write outputs, and '{dataset.name}' is not one"
            yield warning(message, Setting(dataset, "outputs"), "add it to test_datasets")
    if assembly.trainers and (cause := why_unwritable(assembly.main.output, folder=True)):
        yield Problem(f"cannot write '{assembly.main.output}': {cause}", Setting(None, "output"))
        return
    for path, setting in [*targets, *_saved_parts(assembly), *_saved_vocabularies(assembly)]:
        if cause := files.why_forbidden(path, tests):
            yield Problem(cause, setting)


def written_file_problems(
    files: OutputFiles, tests: Sequence[Dataset], rehearsed: Sequence[Target]
) -> Iterator[Problem]:
    """What is wrong with the files that the writers were seen to make, and with the parts' own."""
    targets = [*rehearsed, *_saved_parts(files.assembly)]
    yield from filter(None, (files.problem(path, setting, tests) for path, setting in targets))
    # A vocabulary has an `overwrite` of its own, so its file can only clash with the others.
    yield from _clashes([*targets, *_saved_vocabularies(files.assembly)])


def _clashes(targets: Iterable[Target]) -> Iterator[Problem]:
    earlier: list[tuple[Path, str, Setting]] = []
    for path, setting in targets:
        if is_stream(path):
            continue
        file = Path(path).resolve()
        for other_file, other_path, other_setting in earlier:
            related = (replace(other_setting, remark="the other one is here"),)
            if file == other_file and _are_same_outputs(setting, other_setting):
                yield warning(f"two outputs are written to '{path}'", setting, None, *related)
            elif file == other_file:
                message = f"two outputs are written to '{path}', so one of them would be lost"
                yield Problem(message, setting, related=related)
            elif file.is_relative_to(other_file) or other_file.is_relative_to(file):
                message = f"'{path}' and '{other_path}' need one name for a file and for a folder"
                yield Problem(message, setting, related=related)
        earlier.append((file, path, setting))


def _are_same_outputs(one: Setting, other: Setting) -> bool:
    """Whether both are one series for the same examples, so that nothing is lost."""
    if not (isinstance(one.owner, Dataset) and isinstance(other.owner, Dataset)):
        return False
    first, second = one.owner.content_hash(), other.owner.content_hash()
    shared = first.keys() & second.keys()
    has_same_examples = bool(shared) and all(first[name] == second[name] for name in shared)
    series = one.owner.outputs[one.index[0]].series, other.owner.outputs[other.index[0]].series
    return has_same_examples and series[0] == series[1]


def _saved_parts(assembly: Assembly) -> Iterator[Target]:
    for part in assembly.graph.parts if assembly.trainers else ():
        if part.save_checkpoint is not None:
            yield str(weights_file(part.save_checkpoint)), Setting(part, "save_checkpoint")


def _saved_vocabularies(assembly: Assembly) -> Iterator[Target]:
    for built in assembly.builder.objects.values() if assembly.trainers else ():
        if isinstance(built, Vocabulary):
            yield from ((path, Setting(built, "save_file")) for path in built.requested_files)


def _encoding_problems(assembly: Assembly, dataset: Dataset) -> Iterator[Problem]:
    """An untrained model may never say the one word that the writer cannot encode."""
    runners = {runner.output_series: runner for runner in assembly.runners}
    for index, (series, _, writer) in enumerate(dataset.outputs):
        encoding = getattr(writer, "encoding", None)
        if series not in runners or not encoding or codecs.lookup(encoding).name.startswith("utf"):
            continue
        try:
            _all_words(runners[series]).encode(encoding)
        except UnicodeEncodeError as error:
            character = error.object[error.start]
            yield Problem(
                f"series '{series}' can hold {character!r}, which {encoding} cannot encode",
                Setting(dataset, "outputs", (index, 2)),
                "give the writer another `encoding`, such as utf-8",
            )


def _all_words(runner: Runner) -> str:
    """The words that the runner can give, as its `postprocess` leaves them."""
    vocabulary = getattr(runner.decoder, "vocabulary", None)
    if not isinstance(vocabulary, Vocabulary):
        return ""
    outputs = [vocabulary.decode([index]) for index in range(len(vocabulary))]
    try:
        outputs = list(runner.postprocess(outputs)) if runner.postprocess else outputs
    except Exception:  # It expects other outputs than lone words, so nothing can be said.
        return ""
    return " ".join(map(as_line, outputs))

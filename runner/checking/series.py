"""Checks that the series which parts, evaluators and previews name do exist."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from runner.assembly import Assembly, nodes_of
from runner.dataset import Dataset
from runner.decoders import BaseDecoder
from runner.errors import Problem, RunnerError, Setting, Severity, did_you_mean, warning
from runner.feeding import Field
from runner.graph import Part, fields_of, parts_of, readers_of
from runner.runners import Runner
from runner.running.dataset_run import can_evaluate
from runner.trainers import Reference, Trainer
from runner.training.plan import training_nodes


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
    """`needs` pairs datasets with the fields that are read from them, and the parts that read.

    If no dataset has a series, the part's spelling is blamed. Otherwise each dataset that lacks
    it is.
    """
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
    if isinstance(part, Reference) and series == part.rejected.series:
        return replace(part.setting, remark=remark)
    if series == getattr(part, "pair_id", None):
        return Setting(part, "pair_id", remark=remark)
    several = getattr(part, "data_ids", ())
    if not hasattr(part, "data_id") and series in several:
        return Setting(part, "data_ids", (list(several).index(series),), remark)
    return Setting(part, "data_id", remark=remark)


def _named(part: Part | None) -> str:
    return "the model" if part is None else f"'{(part.built_by or part).name}'"


def input_problems(assembly: Assembly, tests: Sequence[Dataset]) -> Iterator[Problem]:
    """Each dataset must have the series that will be read from it, and some examples."""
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
        if dataset.is_empty:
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
    """Each evaluation needs its outputs and references. For the main metric, that is an error."""
    produced, validation = produced_series(assembly), assembly.validation_sets
    read = {field.series for field in _validated(assembly)}
    for each in assembly.evaluations:
        is_main = bool(validation) and each is assembly.main_evaluation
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

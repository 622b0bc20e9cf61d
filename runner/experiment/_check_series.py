"""The series that parts, evaluators, previews and writers name, against those that exist."""

from collections.abc import Iterator, Sequence

from runner.checking import missing_series, nodes_of
from runner.dataset import Dataset
from runner.decoders import BaseDecoder
from runner.errors import Problem, Setting, Severity, did_you_mean
from runner.experiment._check_settings import warning
from runner.experiment._inference import can_evaluate
from runner.experiment._model import Model
from runner.experiment._plan import training_nodes
from runner.feeding import Field
from runner.graph import Part
from runner.graph._walk import fields_of, parts_of, readers_of


def input_problems(model: Model, tests: Sequence[Dataset]) -> Iterator[Problem]:
    nodes = [node for runner in model.runners for node in nodes_of(runner)]
    inputs, everything = readers_of(nodes, targets=False), _validated(model)
    trained = training_nodes(model)
    needs = [(dataset, readers_of(losses)) for dataset, losses in trained.items()]
    for dataset in model.validation_sets:
        # Where tasks have corpora of their own, another validation set may hold a task's targets.
        others = model.validation_sets if len(trained) > 1 else []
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


def _validated(model: Model) -> dict[Field, Part | None]:
    """What validation must have: the runners' inputs, and the targets of their decoders."""
    nodes = [node for runner in model.runners for node in nodes_of(runner)]
    costs = [part.cost for part in parts_of(nodes) if isinstance(part, BaseDecoder)]
    return readers_of([*nodes, *costs])


def produced_series(model: Model, dataset: Dataset | None = None) -> list[str]:
    """The series that the model makes, or those that it can make of `dataset`."""
    # A missing input is an error of its own, so only missing targets count here.
    inputs = readers_of(model.nodes, targets=False)
    runners = [
        runner
        for runner in model.runners
        if dataset is None
        or all(each in inputs or each.series in dataset for each in fields_of([runner.fetch]))
    ]
    later = [series for series, _ in model.main.postprocess or ()]
    return [*(runner.output_series for runner in runners), *later]


def evaluation_problems(model: Model) -> Iterator[Problem]:
    produced, validation = produced_series(model), model.validation_sets
    read = {field.series for field in _validated(model)}
    for each in model.evaluations:
        is_main = bool(validation) and each is model.evaluations[-1]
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
        for index, series in enumerate(getattr(model.main, key) or ()):
            if validation and series not in known:
                message = f"validation has no series '{series}' to show"
                yield warning(message, Setting(None, key, (index,)), series_hint(series, known))


def series_hint(series: str, known: Sequence[str]) -> str:
    return did_you_mean(series, known) or f"the series are: {', '.join(dict.fromkeys(known))}"

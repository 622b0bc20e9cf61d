"""Paths that a run will write."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from runner._run_folder import is_run_file, weights_file
from runner._storage import why_unwritable
from runner.dataset import Dataset
from runner.errors import Problem, Setting
from runner.experiment._check_series import produced_series, series_hint
from runner.experiment._check_settings import warning
from runner.experiment._model import Model
from runner.experiment._plan import training_nodes
from runner.vocabulary import Vocabulary


def output_problems(model: Model, tests: Sequence[Dataset]) -> Iterator[Problem]:
    targets = []
    for dataset in dict.fromkeys(tests):
        produced = produced_series(model, dataset)
        for index, (series, path, _) in enumerate(dataset.outputs):
            if series in produced or not model.runners:
                targets.append((path, Setting(dataset, "outputs", (index, 1))))
            else:
                message = f"no runner makes series '{series}' here, so '{path}' is not written"
                setting = Setting(dataset, "outputs", (index, 0))
                yield warning(message, setting, series_hint(series, produced))
    for dataset in dict.fromkeys([*training_nodes(model), *model.validation_sets]):
        if dataset.outputs and dataset not in tests:
            message = f"only test sets write outputs, and '{dataset.name}' is not one"
            yield warning(message, Setting(dataset, "outputs"), "add it to test_datasets")
    if model.trainers:
        targets += _side_files(model)
    if model.trainers and (cause := why_unwritable(model.main.output, folder=True)):
        yield Problem(f"cannot write '{model.main.output}': {cause}", Setting(None, "output"))
        return
    written: dict[Path, Setting] = {}
    for path, setting in targets:
        if cause := why_forbidden(model, path, tests):
            yield Problem(cause, setting)
        elif (first := written.setdefault(Path(path).resolve(), setting)) is not setting:
            other = replace(first, remark="the other one is here")
            yield warning(f"two outputs are written to '{path}'", setting, None, other)


def why_forbidden(model: Model, path: str, tests: Sequence[Dataset] = ()) -> str | None:
    """Why the experiment must not write this file."""
    if cause := why_unwritable(path):
        return f"cannot write '{path}': {cause}"
    target, folder = Path(path).resolve(), Path(model.main.output).resolve()
    inputs = [*model.input_files(tests), str(model.builder.document.path)]
    if target.exists() and any(target == Path(each).resolve() for each in inputs):
        return f"writing '{path}' would overwrite an input"
    if folder.is_relative_to(target) or is_run_file(folder, target):
        return f"'{path}' is a name that the run folder needs"
    return None


def _side_files(model: Model) -> Iterator[tuple[str, Setting]]:
    for part in model.graph.parts:
        if part.save_checkpoint is not None:
            yield str(weights_file(part.save_checkpoint)), Setting(part, "save_checkpoint")
    for built in model.builder.objects.values():
        for path in built.requested_files if isinstance(built, Vocabulary) else ():
            yield path, Setting(built, "save_file")

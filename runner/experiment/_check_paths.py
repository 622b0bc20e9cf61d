"""Paths that a run will write."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.dataset import Dataset
from runner.errors import Problem, Setting
from runner.experiment._check_series import produced_series, series_hint
from runner.experiment._check_settings import warning
from runner.experiment._folder import is_run_file
from runner.experiment._model import Model
from runner.experiment._plan import training_nodes


def output_problems(model: Model, tests: Sequence[Dataset]) -> Iterator[Problem]:
    protected = {
        Path(path).resolve()
        for path in [*model.input_files(tests), str(model.builder.document.path)]
    }
    folder = Path(model.main.output).resolve()
    written: dict[Path, Setting] = {}
    for dataset in dict.fromkeys(tests):
        produced = produced_series(model, dataset)
        for index, (series, path, _) in enumerate(dataset.outputs):
            setting = Setting(dataset, "outputs", (index, 1))
            if series not in produced:
                message = f"no runner makes series '{series}' here, so '{path}' is not written"
                yield warning(
                    message, Setting(dataset, "outputs", (index, 0)), series_hint(series, produced)
                )
            elif cause := why_unwritable(path):
                yield Problem(f"cannot write '{path}': {cause}", setting)
            elif (target := Path(path).resolve()) in protected:
                yield Problem(f"writing '{path}' would overwrite an input", setting)
            elif folder.is_relative_to(target) or is_run_file(folder, target):
                yield Problem(f"'{path}' is a name that the run folder needs", setting)
            elif target in written:
                other = Setting(written[target].owner, "outputs", written[target].index, "and here")
                yield warning(f"two outputs are written to '{path}'", setting, None, other)
            else:
                written[target] = setting
    for dataset in dict.fromkeys([*training_nodes(model), *model.validation_sets]):
        if dataset.outputs and dataset not in tests:
            message = f"only test sets write outputs, and '{dataset.name}' is not one"
            yield warning(message, Setting(dataset, "outputs"), "add it to test_datasets")


def why_unwritable(name: str, folder: bool = False) -> str | None:
    """Why a file, or a folder, could not be written there. Missing parents would be made."""
    try:
        path = Path(name).resolve()
        existing = next(each for each in (path, *path.parents) if each.exists())
    except (OSError, ValueError, RuntimeError) as error:
        return getattr(error, "strerror", None) or str(error)
    if existing == path and path.is_dir() != folder:
        return "it is a file, not a folder" if folder else "it is a folder"
    if name.endswith(os.sep) and not folder:
        return "it names a folder"
    if existing != path and not existing.is_dir():
        return f"'{existing}' is a file, not a folder"
    if any(len(os.fsencode(piece)) > 240 for piece in path.relative_to(existing).parts):
        return "the name is too long"
    return None if os.access(existing, os.W_OK) else f"there is no permission to write '{existing}'"


def folder_problems(model: Model) -> Iterator[Problem]:
    if cause := why_unwritable(model.main.output, folder=True):
        yield Problem(f"cannot write '{model.main.output}': {cause}", Setting(None, "output"))
    for part in model.graph.parts:
        path = part.save_checkpoint
        if path is not None and (cause := why_unwritable(f"{path}.safetensors")):
            yield Problem(f"cannot write '{path}': {cause}", Setting(part, "save_checkpoint"))

"""The whole state of a run, saved so that it can go on. Loading never unpickles objects."""

import io
import pickle
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner._storage import atomic
from runner.errors import RunnerError, SettingError
from runner.experiment._model import Model

# Format 2 added the names of the optimizers' parameters.
_FORMAT_VERSION = 2
_KEPT = 2
_NAME = re.compile(r"step-(\d+)\.pt")


def stateful_objects(model: Model) -> dict[str, Any]:
    """What has a `state_dict` and is no part of the graph, by its section or place."""
    objects = dict(model.builder.objects)
    known = set(map(id, objects.values()))
    for number, trainer in enumerate(model.shares):
        unnamed = (each for each in trainer.objectives if id(each) not in known)
        objects |= {f"{number}/{place}": each for place, each in enumerate(unnamed)}
    in_graph = set(map(id, model.graph.modules()))
    return {
        name: each
        for name, each in objects.items()
        if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        if not isinstance(each, type) and not (isinstance(each, nn.Module) and id(each) in in_graph)
    }


def require_storable(state: object) -> None:
    """Refuse a state that a resumed run would refuse to load."""
    buffer = io.BytesIO()
    try:
        with torch.serialization.skip_data():
            torch.save(state, buffer)
        buffer.seek(0)
        strangers = torch.serialization.get_unsafe_globals_in_checkpoint(buffer)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        strangers = [str(error)]
    if strangers:
        raise SettingError(
            f"its state_dict cannot go into a checkpoint: {', '.join(strangers)}",
            hint="give only tensors, numbers, strings, and lists, tuples and dicts of them",
        )


class Checkpoints:
    """The last two checkpoints in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, step: int, state: dict[str, Any]) -> None:
        self._folder.mkdir(exist_ok=True)
        with atomic(self._folder / f"step-{step}.pt") as scratch, scratch.open("wb") as file:
            try:
                torch.save({"format": _FORMAT_VERSION, **state}, file)
            except RuntimeError as error:
                # Torch hides a failed write behind its own failure to finish the archive.
                raise error.__context__ or error from None
        files = self._files()
        kept = [number for number in files if number <= step][:_KEPT]
        for number in files.keys() - kept:
            files[number].unlink()

    def latest(self, warn: Callable[[str], None]) -> dict[str, Any]:
        """The newest one that is whole."""
        for path in self._files().values():
            try:
                with zipfile.ZipFile(path) as archive:
                    if archive.testzip() is not None:
                        raise ValueError("a checksum is wrong")
                state = torch.load(path, "cpu", weights_only=True)
                version = state["format"]
            except Exception as error:  # A damaged archive can fail in any way at all.
                cause = "it holds objects" if isinstance(error, pickle.UnpicklingError) else error
                warn(f"checkpoint '{path}' is damaged, and is skipped: {cause}")
                continue
            if version > _FORMAT_VERSION:
                raise RunnerError(f"'{path}' needs a later version of runner")
            return state
        hint = "start again with --overwrite; initial_variables can name the best weights"
        raise RunnerError(f"no checkpoint in '{self._folder}' is whole", hint)

    def _files(self) -> dict[int, Path]:
        """By step, the newest first."""
        found = ((_NAME.fullmatch(path.name), path) for path in self._folder.glob("step-*.pt"))
        return dict(sorted(((int(name[1]), path) for name, path in found if name), reverse=True))

"""Hooks listen to the loop: the console, `metrics.jsonl`, TensorBoard, previews and reports."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, BinaryIO

from runner.assembly import Assembly
from runner.console import Console, format_metrics
from runner.dataset import Dataset
from runner.run_folder.layout import EVENTS, METRICS, RunFolder
from runner.running.dataset_run import Outputs
from runner.training.examples import keep_outputs, preview
from runner.training.step import TrainingState


@dataclass(frozen=True)
class Record:
    """The numbers of a stretch of training, or the scores of one dataset.

    Attributes:
        kind: "train", "validation", "test", "average" or "rescoring".
        weights_of: The step of the earlier weights that a "rescoring" is of.
    """

    step: int
    epoch: int
    seconds: float
    kind: str
    numbers: Mapping[str, float]
    dataset: str | None = None
    weights_of: int | None = None


class Hook:
    """Something that the loop tells what happens. A subclass overrides what it cares about."""

    def on_start(self, step: int, planned_steps: int | None) -> None:
        """Training begins or goes on. Files may be opened now, and are closed in `close`."""

    def on_step(self, state: TrainingState) -> None:
        """A step has been taken."""

    def on_record(self, record: Record) -> None:
        """There are new numbers."""

    def on_validation(self, dataset: Dataset, outputs: Outputs) -> None:
        """A validation has ended with the set that chooses checkpoints."""

    def on_result(self, kind: str, dataset: Dataset, outputs: Outputs) -> None:
        """These are the outputs of the best weights so far, on a "validation" or a "test" set."""

    def on_message(self, text: str) -> None:
        """The loop has something to tell the user."""

    def on_end(self) -> None:
        """The run is about to be marked as finished."""

    def close(self) -> None:
        """The loop is over, whether the run has finished, stopped or failed."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should hold, under keys that no other hook uses."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take that back from a checkpoint, before `on_start`."""


class Hooks(Hook):
    """Passes each event on to several hooks, in order."""

    def __init__(self, hooks: Sequence[Hook] = ()) -> None:
        self._hooks = hooks

    def on_start(self, step: int, planned_steps: int | None) -> None:
        for hook in self._hooks:
            hook.on_start(step, planned_steps)

    def on_step(self, state: TrainingState) -> None:
        for hook in self._hooks:
            hook.on_step(state)

    def on_record(self, record: Record) -> None:
        for hook in self._hooks:
            hook.on_record(record)

    def on_validation(self, dataset: Dataset, outputs: Outputs) -> None:
        for hook in self._hooks:
            hook.on_validation(dataset, outputs)

    def on_result(self, kind: str, dataset: Dataset, outputs: Outputs) -> None:
        for hook in self._hooks:
            hook.on_result(kind, dataset, outputs)

    def on_message(self, text: str) -> None:
        for hook in self._hooks:
            hook.on_message(text)

    def on_end(self) -> None:
        for hook in self._hooks:
            hook.on_end()

    def close(self) -> None:
        with ExitStack() as stack:  # If one fails to close, the others still do.
            for hook in self._hooks:
                stack.callback(hook.close)

    def state_dict(self) -> dict[str, Any]:
        return {key: value for hook in self._hooks for key, value in hook.state_dict().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for hook in self._hooks:
            hook.load_state_dict(state)


def built_in_hooks(assembly: Assembly, folder: RunFolder, console: Console) -> Hooks:
    """The hooks of the worker that writes."""
    hooks: list[Hook] = [
        ConsoleLines(console),
        MetricsFile(folder),
        Examples(assembly, folder, console),
    ]
    # A plain folder called `tensorboard`, such as a run's own, has no origin.
    spec = find_spec("tensorboard")
    if spec is not None and spec.origin is not None:
        hooks.append(TensorBoard(assembly, folder))
    return Hooks(hooks)


class ConsoleLines(Hook):
    """Writes to the terminal and to the log, and moves the progress bar."""

    def __init__(self, console: Console) -> None:
        self._console, self._bar = console, ExitStack()

    def on_start(self, step: int, planned_steps: int | None) -> None:
        self._bar.enter_context(self._console.progress(step, planned_steps))

    def on_step(self, state: TrainingState) -> None:
        if self._console.has_bar and (numbers := state.meter.read()):
            self._console.advance(state.step, _status(state.epoch, numbers))

    def on_record(self, record: Record) -> None:
        if record.kind == "train":
            status = _status(record.epoch, record.numbers)
            self._console.say(f"step {record.step}  {status}", routine=True)
            return
        step = record.step if record.weights_of is None else record.weights_of
        scores = format_metrics(record.numbers) or "nothing to score"
        self._console.say(f"step {step}  {record.kind} on {record.dataset}:  {scores}")

    def on_message(self, text: str) -> None:
        self._console.say(text)

    def close(self) -> None:
        self._bar.close()


def _status(epoch: int, numbers: Mapping[str, float]) -> str:
    speed = f"{numbers['tokens_per_second']:,.0f} tokens/s"
    return f"epoch {epoch}  loss {numbers['loss']:.3f}  {speed}"


class MetricsFile(Hook):
    """Writes each record as a line of `metrics.jsonl`.

    A checkpoint holds the file's length. A resume cuts the file back to it, since the steps
    after the checkpoint are taken again.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._path, self._length_at_start = folder / METRICS, 0
        self._file: BinaryIO | None = None

    def on_start(self, step: int, planned_steps: int | None) -> None:
        self._file = self._path.open("ab", buffering=0)
        self._file.truncate(min(self._length_at_start, self._file.tell()))

    def on_record(self, record: Record) -> None:
        assert self._file is not None
        labels = {key: x for key, x in vars(record).items() if key != "numbers" and x is not None}
        line = json.dumps(labels | as_json_numbers(record.numbers)).encode() + b"\n"
        while line:  # An unbuffered write may take only a part.
            line = line[self._file.write(line) :]

    def on_end(self) -> None:
        self._sync()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def state_dict(self) -> dict[str, Any]:
        return {"metrics_offset": self._sync()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._length_at_start = state["metrics_offset"]

    def _sync(self) -> int:
        """Make what is written durable, and return its length."""
        assert self._file is not None
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size


def as_json_numbers(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity, so they become null."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


class Examples(Hook):
    """Shows a few outputs at each validation, and keeps the best weights' for `runner compare`."""

    def __init__(self, assembly: Assembly, folder: RunFolder, console: Console) -> None:
        self._assembly, self._folder, self._console = assembly, folder, console

    def on_validation(self, dataset: Dataset, outputs: Outputs) -> None:
        with self._assembly.blaming(dataset, "showing examples", passing=OSError):
            for line in preview(self._assembly, dataset, outputs):
                self._console.say(line)

    def on_result(self, kind: str, dataset: Dataset, outputs: Outputs) -> None:
        with self._assembly.blaming(dataset, "keeping the outputs", passing=OSError):
            keep_outputs(self._folder, self._assembly, kind, dataset, outputs)


class TensorBoard(Hook):
    """Writes each number as an event, and the embeddings of `visualize_embeddings` at the end."""

    def __init__(self, assembly: Assembly, folder: RunFolder) -> None:
        self._assembly, self._path = assembly, folder / EVENTS
        self._writer: Any = None

    def on_start(self, step: int, planned_steps: int | None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(self._path), purge_step=step + 1, flush_secs=20)

    def on_record(self, record: Record) -> None:
        prefix = record.kind if record.dataset is None else f"{record.kind}/{record.dataset}"
        for name, value in record.numbers.items():
            self._writer.add_scalar(f"{prefix}/{name}", value, record.step)

    def on_end(self) -> None:
        for sequence in self._assembly.main.visualize_embeddings or ():
            factors = zip(sequence.data_ids, sequence.tables, sequence.vocabularies, strict=True)
            for series, table, vocabulary in factors:
                words = [word.strip() or repr(word) for word in vocabulary.words]
                tag = f"{sequence.name}.{series}"
                self._writer.add_embedding(table.weight.detach().cpu(), words, tag=tag)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

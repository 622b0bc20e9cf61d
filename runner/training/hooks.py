"""Hooks listen to the loop: the console, `metrics.jsonl`, TensorBoard, previews and reports."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

from runner import secrets
from runner.assembly import Assembly
from runner.config.printing import format_value, withhold_secrets
from runner.console import Console, format_metrics
from runner.dataset import Dataset
from runner.hooks import EVENTS, Hook, Record, Run
from runner.run_folder.layout import EVENTS as BOARD_FOLDER
from runner.run_folder.layout import METRICS, RunFolder
from runner.run_folder.record import writable_sections
from runner.run_folder.sweep import SweepFolder
from runner.running.dataset_run import Outputs
from runner.training.examples import keep_outputs, preview
from runner.training.plan import TrainingPlan
from runner.training.updater import Updater


def new_run(plan: TrainingPlan, updaters: Sequence[Updater], say: Callable[[str], None]) -> Run:
    """What hooks are given. The caller provides its `numbers`, and keeps its place up to date."""
    assembly = plan.assembly
    document, folder = assembly.builder.document, Path(assembly.main.output)
    known = withhold_secrets(document).secrets.values()
    settings = {
        f"{name}.{key}": secrets.hide(format_value(value), known)
        for name, values in writable_sections(document)[0].items()
        if name == "main" or name in assembly.builder.objects
        for key, value in values.items()
    }
    sweep = folder.absolute().parent
    group = sweep.name if SweepFolder(sweep).holds_sweep else None
    name = secrets.hide(folder.name if group else assembly.main.name or folder.name, known)
    optimizers = [each.optimizer for each in updaters]
    section = assembly.builder.build_section
    return Run(folder, name, settings, section, dict, say, optimizers, plan.planned_steps, group)


class Hooks:
    """Tells each hook of an event, if it has a method for it. Ours come first, then the user's.

    Ours also have methods that are not for users: `on_outputs`, `on_preview` and `close`.
    """

    def __init__(
        self, assembly: Assembly, folder: RunFolder, console: Console, leads: bool
    ) -> None:
        self._assembly, self._metrics = assembly, MetricsFile(folder) if leads else None
        self._own: list[Any] = []
        if leads:
            lines = ConsoleLines(console, next(iter(assembly.shares)).objectives[0].counts_tokens)
            self._own = [lines, self._metrics, Examples(assembly, folder, console)]
        # A plain folder called `tensorboard`, such as a run's own, has no origin.
        if leads and (spec := find_spec("tensorboard")) is not None and spec.origin is not None:
            self._own.append(TensorBoard(assembly, folder))
        hooks = assembly.main.hooks
        self._users = [each for each in hooks if leads or getattr(each, "on_every_worker", False)]

    def tell(self, event: str, *arguments: Any) -> None:
        for hook in self._own:
            if hasattr(hook, event):
                getattr(hook, event)(*arguments)
        for hook in self._users if event in EVENTS else ():
            if hasattr(hook, event):
                with self._assembly.blaming(hook, f"its {event}"):
                    getattr(hook, event)(*arguments)

    def tell_of_failure(self, run: Run, error: BaseException) -> None:
        """A hook that fails now must neither hide the error, nor keep it from the other hooks."""
        for hook in (each for each in self._users if hasattr(each, "on_failure")):
            try:
                hook.on_failure(run, error)
            except Exception as failure:
                run.say(f"warning: on_failure of {type(hook).__name__} failed: {failure!r}")

    def close(self) -> None:
        with ExitStack() as stack:  # If one fails to close, the others still do.
            for hook in (each for each in self._own if hasattr(each, "close")):
                stack.callback(hook.close)

    def state_dict(self) -> dict[str, Any]:
        """That of our own hooks. The user's are saved with all other objects that have a state."""
        return self._metrics.state_dict() if self._metrics else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._metrics:
            self._metrics.load_state_dict(state)


class ConsoleLines(Hook):
    """Writes to the terminal and to the log, and moves the progress bar."""

    def __init__(self, console: Console, counts_tokens: bool) -> None:
        self._console, self._bar = console, ExitStack()
        self._unit = "tokens" if counts_tokens else "examples"

    def on_start(self, run: Run) -> None:
        self._bar.enter_context(self._console.progress(run.step, run.planned_steps))

    def on_step(self, run: Run) -> None:
        if self._console.has_bar and (numbers := run.numbers()):
            self._console.advance(run.step, self._status(run.epoch, numbers))

    def on_log(self, run: Run, record: Record) -> None:
        if record.kind == "train":
            status = self._status(record.epoch, record.numbers)
            self._console.say(f"step {record.step}  {status}", routine=True)
            return
        step = record.step if record.weights_of is None else record.weights_of
        scores = format_metrics(record.numbers) or "nothing to score"
        what = record.kind if record.dataset is None else f"{record.kind} on {record.dataset}"
        self._console.say(f"step {step}  {what}:  {scores}")

    def close(self) -> None:
        self._bar.close()

    def _status(self, epoch: int, numbers: Mapping[str, float]) -> str:
        speed = f"{numbers['tokens_per_second']:,.0f} {self._unit}/s"
        return f"epoch {epoch}  loss {numbers['loss']:.3f}  {speed}"


class MetricsFile(Hook):
    """Writes each record as a line of `metrics.jsonl`.

    A checkpoint holds the file's length. A resume cuts the file back to it, since the steps
    after the checkpoint are taken again.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._path, self._length_at_start = folder / METRICS, 0
        self._file: BinaryIO | None = None

    def on_start(self, run: Run) -> None:
        self._file = self._path.open("ab", buffering=0)
        self._file.truncate(min(self._length_at_start, self._file.tell()))

    def on_log(self, run: Run, record: Record) -> None:
        assert self._file is not None
        labels = {key: x for key, x in vars(record).items() if key != "numbers" and x is not None}
        line = json.dumps(labels | as_json_numbers(record.numbers)).encode() + b"\n"
        while line:  # An unbuffered write may take only a part.
            line = line[self._file.write(line) :]

    def on_end(self, run: Run) -> None:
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

    def on_preview(self, dataset: Dataset, outputs: Outputs) -> None:
        with self._assembly.blaming(dataset, "showing examples", passing=OSError):
            for line in preview(self._assembly, dataset, outputs):
                self._console.say(line)

    def on_outputs(self, kind: str, dataset: Dataset, outputs: Outputs) -> None:
        with self._assembly.blaming(dataset, "keeping the outputs", passing=OSError):
            keep_outputs(self._folder, self._assembly, kind, dataset, outputs)


class TensorBoard(Hook):
    """Writes each number as an event, and the embeddings of `visualize_embeddings` at the end."""

    def __init__(self, assembly: Assembly, folder: RunFolder) -> None:
        self._assembly, self._path = assembly, folder / BOARD_FOLDER
        self._writer: Any = None

    def on_start(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(self._path), purge_step=run.step + 1, flush_secs=20)

    def on_log(self, run: Run, record: Record) -> None:
        prefix = record.kind if record.dataset is None else f"{record.kind}/{record.dataset}"
        for name, value in record.numbers.items():
            self._writer.add_scalar(f"{prefix}/{name}", value, record.step)

    def on_end(self, run: Run) -> None:
        for sequence in self._assembly.main.visualize_embeddings or ():
            factors = zip(sequence.data_ids, sequence.tables, sequence.vocabularies, strict=True)
            for series, table, vocabulary in factors:
                words = [word.strip() or repr(word) for word in vocabulary.words]
                tag = f"{sequence.name}.{series}"
                self._writer.add_embedding(table.weight.detach().cpu(), words, tag=tag)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

"""`Hook`, and what its methods are given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_TAKEN_NAMES = "step", "epoch", "seconds", "kind", "dataset", "loss", "learning_rate"


@dataclass(frozen=True)
class Record:
    """The numbers of a stretch of training, or the scores of one dataset.

    Attributes:
        kind: "train", "validation", "test", "average", "rescoring", or "hook" for a hook's own.
        weights_of: The step of the earlier weights that a "rescoring" is of.
    """

    step: int
    epoch: int
    seconds: float
    kind: str
    numbers: Mapping[str, float]
    dataset: str | None = None
    weights_of: int | None = None


@dataclass
class Run:
    """What a hook can see of the run, and do to it.

    Attributes:
        folder: The run folder.
        settings: Each value of the INI as text, by "section.key", without secrets.
        section: Gives the object that a section has built, such as the model.
        numbers: Gives the mean loss and the other numbers since the last line of the log.
        say: Prints a line, and keeps it in the log.
        group: The name of the sweep that the run is a trial of, if it is one.
        is_trial: The check is only trying the hook.
        epoch: That of the last step, from 1.
        outputs: The outputs of the last validation or test set, by series.
        test_scores: At the end, the scores of each test set.
        final_files: At the end, the chosen weights, the INI and the metrics.
    """

    folder: Path
    name: str
    settings: Mapping[str, str]
    section: Callable[[str], Any]
    numbers: Callable[[], dict[str, float]]
    say: Callable[[str], None]
    optimizers: list[Any]
    planned_steps: int | None
    group: str | None = None
    is_trial: bool = False
    step: int = 0
    epoch: int = 1
    outputs: Mapping[str, list[Any]] = field(default_factory=dict)
    test_scores: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    final_files: list[Path] = field(default_factory=list)
    logged: dict[str, float] = field(default_factory=dict)
    stop_reason: str | None = None

    def log(self, name: str, value: Any) -> None:
        """Put a number in the log. Those of `on_step` are averaged until the next line."""
        if not isinstance(name, str) or name in _TAKEN_NAMES:
            raise ValueError(f"{name!r} cannot be the name of a logged number")
        self.logged[name] = float(value.detach() if hasattr(value, "detach") else value)

    def stop(self, reason: str = "a hook stopped it") -> None:
        """End training after this step. The run then finishes as usual, with its test sets."""
        self.stop_reason = str(reason)


class Hook:
    """Is told what happens in training. Any object with some of these methods will do.

    One that also has `state_dict` and `load_state_dict` is kept in each checkpoint.

    Attributes:
        on_every_worker: Under `torchrun`, call it in every process and not just the first. A hook
            that changes the model needs this.
    """

    kind_description = "a hook"
    on_every_worker = False

    def on_start(self, run: Run) -> None:
        """Training begins or, if `run.step` is above 0, goes on from a checkpoint."""

    def on_step(self, run: Run) -> None:
        """A step has been taken."""

    def on_log(self, run: Run, record: Record) -> None:
        """A line has been added to `metrics.jsonl`."""

    def on_epoch(self, run: Run) -> None:
        """The last step has ended an epoch."""

    def on_validation(self, run: Run, scores: Mapping[str, float]) -> None:
        """A validation has ended. The model still has the weights that were scored."""

    def on_checkpoint(self, run: Run, path: Path) -> None:
        """A checkpoint has been written."""

    def on_end(self, run: Run) -> None:
        """The run has finished, and the model has its best weights."""

    def on_failure(self, run: Run, error: BaseException) -> None:
        """An error has ended the run or, if it is a `KeyboardInterrupt`, a signal has."""


EVENTS = [name for name in vars(Hook) if name.startswith("on_") and callable(vars(Hook)[name])]

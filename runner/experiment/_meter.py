"""Losses, channels and speed, averaged from one log line to the next."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from runner.monitoring._channels import Entry, Recorder
from runner.trainers import GenericTrainer, Objective

_LABELS = ("step", "epoch", "seconds", "kind", "dataset")
_OWN_NUMBERS = ("loss", "tokens_per_second", "learning_rate")


def new_recorder(trainers: Iterable[GenericTrainer]) -> Recorder:
    """One whose channels cannot take the place of anything else in a line of the log."""
    taken = Counter(_LABELS + _OWN_NUMBERS)
    for trainer in trainers:
        taken |= Counter(objective.name for objective in trainer.objectives)
    return Recorder(taken.elements())


class Meter:
    def __init__(self) -> None:
        # For each objective's name: its total and its size.
        self._sums: dict[str, list[float]] = {}
        self._weights: dict[str, float] = {}
        self._channels: dict[str, list[float]] = {}
        self._tokens = self._seconds = 0.0

    def add(self, objectives: Sequence[Objective], measured: Tensor) -> None:
        rows = measured.tolist()
        seen: list[str] = []
        for objective, (total, size) in zip(objectives, rows, strict=True):
            repeats = seen.count(objective.name)
            seen.append(objective.name)
            name = f"{objective.name}[{repeats}]" if repeats else objective.name
            before = self._sums.get(name, [0.0, 0.0])
            self._sums[name] = [before[0] + total, before[1] + size]
            self._weights[name] = objective.weight
        self._tokens += rows[0][1]

    def add_channels(self, entries: Iterable[Entry]) -> None:
        for name, total, count in entries:
            before = self._channels.get(name, [0.0, 0.0])
            self._channels[name] = [before[0] + float(total), before[1] + float(count)]

    def add_time(self, seconds: float) -> None:
        self._seconds += seconds

    def read(self) -> dict[str, float]:
        """`loss` is the weighted sum of the objectives, each of which is given if they are many."""
        if not self._sums:
            return {}
        means = {name: total / (size or 1) for name, (total, size) in self._sums.items()}
        loss = sum(mean * self._weights[name] for name, mean in means.items())
        speed = self._tokens / self._seconds if self._seconds else 0.0
        own = {"loss": loss, **(means if len(means) > 1 else {}), "tokens_per_second": speed}
        return own | {name: total / size for name, (total, size) in self._channels.items() if size}

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._sums, "weights": self._weights, "channels": self._channels}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums, self._weights = dict(state["sums"]), dict(state["weights"])
        self._channels = dict(state.get("channels", {}))

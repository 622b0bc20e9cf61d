"""The best checkpoints so far."""

import math
from collections.abc import Mapping
from typing import Any

from runner._run_folder import BEST, VARIABLES, RunFolder
from runner._storage import write_text
from runner.experiment._weights import Weights


class BestCheckpoints:
    """Slots, not ranks: they fill in order, and then a strictly better score replaces the worst.

    Attributes:
        since_best: How many validations have passed without a new best.
    """

    def __init__(self, slots: int, maximise: bool) -> None:
        self._slots, self._sign = slots, 1 if maximise else -1
        self._scores: list[float] = []
        self._steps: list[int] = []
        self.since_best = 0

    @property
    def names(self) -> list[str]:
        """The filled slots' files, the best first."""
        return [self._name(slot) for slot in self._ranking()]

    @property
    def best(self) -> tuple[float, int] | None:
        """The best score and its step."""
        return next(((self._scores[each], self._steps[each]) for each in self._ranking()), None)

    def offer(self, score: float, step: int) -> str | None:
        """Count a validation. If its weights are to be kept, return the name to give them."""
        best, slot = self.best, len(self._scores)
        is_best = best is None or self._merit(score) > self._merit(best[0])
        self.since_best = 0 if is_best else self.since_best + 1
        if slot >= self._slots:
            slot = self._ranking()[-1]
            if self._merit(score) <= self._merit(self._scores[slot]):
                return None
        self._scores[slot : slot + 1], self._steps[slot : slot + 1] = [score], [step]
        return self._name(slot)

    def write(self, folder: RunFolder, name: str, weights: Weights) -> None:
        weights.write(folder / name)
        write_text(folder / BEST, self.names[0] + "\n")

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self._scores, "steps": self._steps, "since_best": self.since_best}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._scores, self._steps = list(state["scores"]), list(state["steps"])
        self.since_best = state["since_best"]

    def _name(self, slot: int) -> str:
        return VARIABLES if self._slots == 1 else f"{VARIABLES}.{slot}"

    def _merit(self, score: float) -> float:
        return -math.inf if math.isnan(score) else self._sign * score

    def _ranking(self) -> list[int]:
        slots = range(len(self._scores))
        return sorted(slots, key=lambda slot: (-self._merit(self._scores[slot]), self._steps[slot]))

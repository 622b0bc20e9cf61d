"""The best checkpoints so far."""

import math
from collections.abc import Mapping
from typing import Any

from runner._run_folder import BEST, VARIABLES, RunFolder
from runner._storage import write_text
from runner.experiment._weights import Weights


class BestCheckpoints:
    """Slots, not ranks: they fill in order, and then a strictly better score replaces the worst.

    While the score has never moved, it says nothing, and the later weights count as the better.

    Attributes:
        since_best: How many validations have passed without a new best.
    """

    def __init__(self, slots: int, maximise: bool) -> None:
        self._slots, self._sign = slots, 1 if maximise else -1
        self._scores: list[float] = []
        self._steps: list[int] = []
        self.since_best = 0
        self.has_moved = False
        self._flat_until = -1  # The last step at which the score had never moved.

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
        self.has_moved |= best is not None and self._merit(score) != self._merit(best[0])
        if not self.has_moved:
            self._flat_until = step
        if slot >= self._slots:
            slot = self._ranking()[-1]
            if self.has_moved and self._merit(score) <= self._merit(self._scores[slot]):
                return None
        self._scores[slot : slot + 1], self._steps[slot : slot + 1] = [score], [step]
        return self._name(slot)

    @property
    def kept(self) -> dict[str, tuple[float, int]]:
        """The score and the step of each filled slot's file."""
        slots = enumerate(zip(self._scores, self._steps, strict=True))
        return {self._name(slot): each for slot, each in slots}

    def rescore(self, scores: list[float]) -> None:
        """Give the slots new scores, in the order of `kept`, and start counting anew."""
        self._scores, self.since_best = scores, 0
        self.has_moved = len(set(map(self._merit, scores))) > 1
        self._flat_until = -1 if self.has_moved else max(self._steps, default=-1)

    def write(self, folder: RunFolder, name: str, weights: Weights) -> None:
        weights.write(folder / name)
        self.point_at_best(folder)

    def point_at_best(self, folder: RunFolder) -> None:
        write_text(folder / BEST, self.names[0] + "\n")

    def state_dict(self) -> dict[str, Any]:
        return {
            "scores": self._scores,
            "steps": self._steps,
            "since_best": self.since_best,
            "has_moved": self.has_moved,
            "flat_until": self._flat_until,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._scores, self._steps = list(state["scores"]), list(state["steps"])
        self.since_best = state["since_best"]
        # Format 1 does not say whether the score has moved.
        self.has_moved = state.get("has_moved", bool(self._scores))
        self._flat_until = state.get("flat_until", -1)

    def _name(self, slot: int) -> str:
        return VARIABLES if self._slots == 1 else f"{VARIABLES}.{slot}"

    def _merit(self, score: float) -> float:
        return -math.inf if math.isnan(score) else self._sign * score

    def _ranking(self) -> list[int]:
        def rank(slot: int) -> tuple[float, int]:
            step = self._steps[slot]
            return -self._merit(self._scores[slot]), -step if step <= self._flat_until else step

        return sorted(range(len(self._scores)), key=rank)

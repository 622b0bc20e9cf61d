"""The runner that scores pairs of a chosen and a rejected answer, without generating any text."""

from typing import Literal

import torch
from torch import Tensor

from runner.graph import Fetch, Loss
from runner.runners._base import Runner
from runner.trainers import Comparison, PreferenceObjective


class PreferenceRunner(Runner):
    """For each pair, the chosen answer's implicit reward less that of the rejected one.

    Logs DPO's `loss`, the mean `margin`, the share of positive margins as `accuracy`, and the share
    of pairs whose chosen answer is the likelier as `likelier`. A tie counts as wrong, so `accuracy`
    is 0 before training. An ensemble gives the mean of its models' margins.

    Args:
        output_series: The name of the series that it makes.
        objective: It has the decoder, the rejected answers, `beta` and the reference.
        choose_by: What chooses checkpoints, if this is the last runner and there is no evaluation.
    """

    rising_losses = ("accuracy", "margin", "likelier")

    def __init__(
        self,
        output_series: str,
        objective: PreferenceObjective,
        choose_by: Literal["loss", "accuracy", "margin", "likelier"] = "loss",
    ) -> None:
        fetch = Fetch.across_models(_mean_of_models, comparisons=objective.comparison)
        measures = {
            "loss": lambda pairs: pairs.loss(),
            "accuracy": lambda pairs: _mean(pairs.margins > 0),
            "margin": lambda pairs: _mean(pairs.margins),
            "likelier": lambda pairs: _mean(pairs.log_odds > 0),
        }
        losses = {name: Fetch(measures[name], pairs=fetch) for name in (choose_by, *measures)}
        super().__init__(output_series, objective.decoder, fetch, losses)

    def outputs(self, value: Comparison) -> list[float]:
        return value.margins.tolist()


def _mean(values: Tensor) -> Loss:
    return Loss(values.sum(), len(values))


def _mean_of_models(comparisons: list[Comparison]) -> Comparison:
    return Comparison(*(torch.stack(each).mean(dim=0) for each in zip(*comparisons, strict=True)))

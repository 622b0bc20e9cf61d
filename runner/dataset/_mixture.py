"""Several corpora, sampled by weight."""

import math
from collections.abc import Sequence
from typing import Annotated

from runner.arguments import Count, NonEmpty, NonNegativeFloat, PositiveInt
from runner.dataset._dataset import Dataset
from runner.dataset._options import BatchingScheme, Ratio
from runner.dataset._series import Joined
from runner.errors import SettingError


class Mixture(Dataset):
    """Datasets that training draws from by weight. For every other use they are concatenated.

    It has the series that all of them have. `with_inputs` follows the first dataset's pipeline.

    Args:
        name: What logs and messages call it.
        datasets: What it draws from.
        weights: Each dataset's share of the training examples, in any unit. By default, its size.
        epoch_size: How many examples are drawn in an epoch. By default, as many as there are.
        batching: Takes the place of the experiment's batch size for this dataset.
        buffer_size: Stream each dataset that sets none itself, this many examples at a time.
        shuffled: Whether training shuffles, unless a dataset sets its own. It does unless False.
        max_length: Training drops an example if one of its series has more tokens.
        min_length: Training drops an example if one of its series has fewer tokens.
        max_length_ratio: Training drops an example if one series is over this many times as long as
            another.
    """

    def __init__(
        self,
        name: str,
        datasets: Annotated[list[Dataset], NonEmpty()],
        weights: list[NonNegativeFloat] | None = None,
        epoch_size: PositiveInt | None = None,
        batching: BatchingScheme | None = None,
        buffer_size: PositiveInt | None = None,
        shuffled: bool | None = None,
        max_length: PositiveInt | None = None,
        min_length: Count | None = None,
        max_length_ratio: Ratio | None = None,
    ) -> None:
        joined = {key: Joined([each._get(key) for each in datasets]) for key in _common(datasets)}
        limits = (max_length, min_length, max_length_ratio)
        super().__init__(name, joined, batching, None, buffer_size, shuffled, *limits)
        self._recipes = datasets[0]._recipes
        self.datasets = list(datasets)
        self.weights = _shares(weights, datasets)
        self.epoch_size = epoch_size

    def is_plain(self, series: str) -> bool:
        return all(dataset.is_plain(series) for dataset in self.datasets)


def mix(
    name: str,
    datasets: Annotated[list[Dataset], NonEmpty()],
    weights: list[NonNegativeFloat] | None = None,
    epoch_size: PositiveInt | None = None,
    batching: BatchingScheme | None = None,
    buffer_size: PositiveInt | None = None,
    shuffled: bool | None = None,
    max_length: PositiveInt | None = None,
    min_length: Count | None = None,
    max_length_ratio: Ratio | None = None,
) -> Mixture:
    """Datasets that training draws from by weight.

    Args:
        name: What logs and messages call it.
        datasets: What it draws from.
        weights: Each dataset's share of the training examples, in any unit. By default, its size.
        epoch_size: How many examples are drawn in an epoch. By default, as many as there are.
        batching: Takes the place of the experiment's batch size for this dataset.
        buffer_size: Stream each dataset that sets none itself, this many examples at a time.
        shuffled: Whether training shuffles, unless a dataset sets its own. It does unless False.
        max_length: Training drops an example if one of its series has more tokens.
        min_length: Training drops an example if one of its series has fewer tokens.
        max_length_ratio: Training drops an example if one series is over this many times as long as
            another.
    """
    limits = (max_length, min_length, max_length_ratio)
    return Mixture(name, datasets, weights, epoch_size, batching, buffer_size, shuffled, *limits)


def _common(datasets: Sequence[Dataset]) -> list[str]:
    if not datasets:
        raise SettingError("a mixture needs at least one dataset", "datasets")
    common = [key for key in datasets[0].series if all(key in each for each in datasets)]
    if not common:
        found = "; ".join(f"'{each.name}' has {each.series}" for each in datasets)
        raise SettingError(f"the datasets have no series in common: {found}", "datasets")
    return common


def _shares(weights: Sequence[float] | None, datasets: Sequence[Dataset]) -> list[float]:
    if weights is None:
        sizes = list(map(len, datasets))
        weights = sizes if any(sizes) else [1] * len(datasets)
    if len(weights) != len(datasets):
        raise SettingError(
            f"there are {len(weights)} weights for {len(datasets)} datasets",
            "weights",
            related=["datasets"],
        )
    total = sum(weights)
    if min(weights) < 0 or not 0 < total < math.inf:
        raise SettingError("weights must be finite, not negative, and not all zero", "weights")
    return [weight / total for weight in weights]

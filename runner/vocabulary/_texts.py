"""The text that a vocabulary is learned from."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np

from runner._storage import digest
from runner.arguments import NonEmpty
from runner.dataset import Dataset
from runner.errors import Problem, Setting, SettingError, did_you_mean

Datasets = Annotated[list[Dataset], NonEmpty()]
SeriesIds = Annotated[list[str], NonEmpty()]

# PyTorch's data marks with this label what is neither to be learnt nor scored.
IGNORED = "-100"


class Texts:
    """The named series of each dataset that has them. Iteration gives each sentence's tokens."""

    def __init__(self, datasets: Sequence[Dataset], series_ids: Sequence[str]) -> None:
        known = list(dict.fromkeys(series for each in datasets for series in each.series))
        names = " or ".join(f"'{each.name}'" for each in datasets)
        problems = [
            Problem(
                f"there is no series '{series}' in dataset {names}",
                Setting(None, "series_ids", (index,)),
                did_you_mean(series, known) or f"the series are {known}",
            )
            for index, series in enumerate(series_ids)
            if series not in known
        ]
        if problems:
            raise SettingError.gather(problems)
        self._sources = [(each, key) for each in datasets for key in series_ids if key in each]
        self._names = names

    def __len__(self) -> int:
        return sum(len(dataset) for dataset, _ in self._sources)

    def __iter__(self) -> Iterator[Sequence[str]]:
        for dataset, series in self._sources:
            for index, example in enumerate(dataset.get_series(series)):
                if (tokens := as_tokens(example)) is not None:
                    yield tokens
                else:
                    raise SettingError(
                        f"example {index + 1} of series '{series}' in dataset '{dataset.name}' "
                        "is not text, so no vocabulary can be learned from it",
                        "series_ids",
                        location=dataset.locate(series, index),
                    )

    def preferring(self, series: str) -> "Texts":
        """Only this series, if it is among them."""
        datasets = [dataset for dataset, name in self._sources if name == series]
        return Texts(datasets, [series]) if datasets else self

    def fingerprint(self) -> str | None:
        keys = [dataset.fingerprint(series) for dataset, series in self._sources]
        return None if None in keys else digest(*keys)

    def empty_error(self) -> SettingError:
        message = f"dataset {self._names} has no text to learn a vocabulary from"
        return SettingError(message, "datasets")


def as_tokens(example: Any) -> list[str] | None:
    """The tokens of an example, or None if it is not text. A whole number counts as a token."""
    if isinstance(example, str):
        return example.split()
    if isinstance(example, np.ndarray | np.generic) and example.dtype.kind in "iuU":
        example = example.tolist()
    tokens = example if isinstance(example, list | tuple) else [example]
    try:
        "".join(tokens)  # Much quicker than a test of each token.
    except TypeError:
        numbers = [each for each in tokens if not isinstance(each, str)]
        if not all(isinstance(each, int | np.integer) for each in numbers):
            return None
        # Among words, only the mark for "ignore" may be a number.
        is_text = len(numbers) == len(tokens) or set(map(str, numbers)) == {IGNORED}
        return list(map(str, tokens)) if is_text else None
    return tokens if isinstance(tokens, list) else list(tokens)

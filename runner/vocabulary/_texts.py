"""The text that a vocabulary is learned from."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from runner._storage import digest
from runner.arguments import NonEmpty
from runner.dataset import Dataset
from runner.errors import Problem, Setting, SettingError, did_you_mean

Datasets = Annotated[list[Dataset], NonEmpty()]
SeriesIds = Annotated[list[str], NonEmpty()]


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
                if isinstance(example, str):
                    yield example.split()
                elif _is_tokens(example):
                    yield example
                elif numbers := class_numbers(example):
                    yield numbers
                else:
                    raise SettingError(
                        f"example {index + 1} of series '{series}' in dataset '{dataset.name}' "
                        "is not text, so no vocabulary can be learned from it",
                        "series_ids",
                        location=dataset.locate(series, index),
                    )

    def fingerprint(self) -> str | None:
        keys = [dataset.fingerprint(series) for dataset, series in self._sources]
        return None if None in keys else digest(*keys)

    def empty_error(self) -> SettingError:
        message = f"dataset {self._names} has no text to learn a vocabulary from"
        return SettingError(message, "datasets")


def class_numbers(example: Any) -> list[str] | None:
    """The tokens of a label that is a whole number, or of a list of such labels."""
    numbers = example if isinstance(example, list) else [example]
    return list(map(str, numbers)) if all(isinstance(each, int) for each in numbers) else None


def _is_tokens(example: Any) -> bool:
    try:
        "".join(example)  # Much quicker than a test of each token.
    except TypeError:
        return False
    return isinstance(example, list | tuple)

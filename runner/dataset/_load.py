"""Datasets from files, and weighted mixtures of datasets."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Annotated, Any

from runner.arguments import Count, InputGlob, NonEmpty, NonNegativeFloat, PositiveInt, Range
from runner.dataset._dataset import BatchingScheme, Dataset, LengthFilter, OutputEntry, Ratio
from runner.dataset._files import read_files
from runner.dataset._series import (
    FromAll,
    InMemory,
    Joined,
    MissingSeriesError,
    PerExample,
    Preprocessor,
    Read,
    Recipe,
    Selection,
    Series,
    SeriesFunction,
    unequal_lengths,
)
from runner.errors import Problem, Setting, SettingError, did_you_mean
from runner.readers import Reader

_Globs = InputGlob | list[InputGlob]
_Entry = _Globs | tuple[_Globs, Reader] | tuple[Preprocessor, str] | SeriesFunction
# A whole number counts from the beginning, and any other is a share of the whole.
Place = Count | Annotated[float, Range(at_least=0, at_most=1)]

# This is a ContextVar because a user's own function may call `load`, and would not pass a flag on.
_UNOPENED = ContextVar("unopened", default=False)


@contextmanager
def unopened() -> Iterator[None]:
    """Inside this block, the functions that make datasets read no data.

    Their datasets are empty, but know their readers and preprocessors for `Dataset.with_inputs`.
    This lets a trained model be used where its training files are not.
    """
    token = _UNOPENED.set(True)
    try:
        yield
    finally:
        _UNOPENED.reset(token)


def is_unopened() -> bool:
    return _UNOPENED.get()


def load(
    name: str,
    series: Annotated[list[str], NonEmpty()],
    data: list[_Entry],
    batching: BatchingScheme | None = None,
    outputs: list[OutputEntry] | None = None,
    buffer_size: PositiveInt | None = None,
    shuffled: bool | None = None,
    max_length: PositiveInt | None = None,
    min_length: Count | None = None,
    max_length_ratio: Ratio | None = None,
    start: Place | None = None,
    stop: Place | None = None,
) -> Dataset:
    """A dataset from files, which are checked now and read as they are needed.

    Args:
        name: What logs and messages call it.
        series: The names of the series.
        data: For each series: a glob or a list of globs, read as tokens; `(globs, reader)`;
            `(preprocessor, "source series")`; or a function that is given a dict from the other
            series' names to functions that return their iterators.
        batching: Takes the place of the experiment's batch size for this dataset.
        outputs: What to write: `(series, path)` or `(series, path, writer)`.
        buffer_size: Stream the data, with this many examples in memory at a time.
        shuffled: Whether training shuffles the examples. It does unless this is False.
        max_length: Training drops an example if one of its series has more tokens.
        min_length: Training drops an example if one of its series has fewer tokens.
        max_length_ratio: Training drops an example if one series is over this many times as long
            as another.
        start: Leave out this many of the first examples, or this share of them, such as 0.9.
        stop: Leave out all that comes after this many examples, or after this share of them.
    """
    if len(series) != len(data):
        raise SettingError(
            f"`series` has {len(series)} names, and `data` has {len(data)} entries",
            "data",
            hint="give one entry for each series; several files for one series go in a list",
            related=["series"],
        )
    problems: list[Problem] = []
    recipes = _recipes(series, data, problems)
    settings = {key: Setting(None, "data", (series.index(key),)) for key in series}
    if is_unopened():
        made: dict[str, Series] = {key: InMemory([]) for key in recipes}
    else:
        made = make_series(recipes, settings, problems, {})
        problems += unequal_lengths(name, made, settings)
    try:
        LengthFilter(min_length, max_length, max_length_ratio)
    except SettingError as error:
        problems += error.problems
    if problems:
        raise SettingError.gather(problems)
    if (start, stop) != (None, None) and not is_unopened():
        kept = stretch_of(len(made[series[0]]), start, stop, "examples")
        made = {key: Selection(whole, kept) for key, whole in made.items()}
    dataset = Dataset(
        name,
        {key: made[key] for key in series},
        batching,
        outputs,
        buffer_size,
        shuffled,
        max_length,
        min_length,
        max_length_ratio,
    )
    dataset.recipes = recipes
    return dataset


def stretch_of(length: int, start: float | None, stop: float | None, unit: str) -> range:
    """The places that a `start` and a `stop` mean, in data that has `length` of the `unit`."""

    def place(given: float, argument: str) -> int:
        # Rounding first keeps 0.29 of 100 from becoming 28.
        found = given if isinstance(given, int) else int(round(given * length, 6))
        if not 0 <= found <= length:
            raise SettingError(f"{argument} is {given}, and there are {length:,} {unit}", argument)
        return found

    kept = range(place(start or 0, "start"), place(length if stop is None else stop, "stop"))
    if not kept:
        raise SettingError(
            f"none of the {length:,} {unit} lies between start and stop",
            "start" if stop is None else "stop",
            hint=f"a whole number counts {unit}, and one with a point, such as 1.0, is a share",
        )
    return kept


def _recipes(series: list[str], data: Sequence[Any], problems: list[Problem]) -> dict[str, Recipe]:
    """The recipe of each entry: files first, then preprocessors, then whole-series functions."""
    reads: dict[str, Recipe] = {}
    per_example: dict[str, Recipe] = {}
    functions: dict[str, SeriesFunction] = {}
    for index, (key, entry) in enumerate(zip(series, data, strict=True)):
        first, second = entry if isinstance(entry, tuple) and len(entry) == 2 else (None, None)
        if (earlier := series.index(key)) < index:
            here, there = (Setting(None, "series", (place,)) for place in (index, earlier))
            problems.append(Problem(f"series '{key}' is named twice", here, related=(there,)))
        elif patterns := _patterns(entry):
            reads[key] = Read(patterns)
        elif (patterns := _patterns(first)) and callable(second):
            reads[key] = Read(patterns, second)
        elif callable(first) and isinstance(second, str):
            per_example[key] = PerExample(first, second)
        elif callable(entry):
            functions[key] = entry
        else:
            problems.append(
                Problem(
                    f"the entry for series '{key}' names no file and no preprocessor",
                    Setting(None, "data", (index,)),
                    'write "path", ["path", ...], ("path", reader) or (preprocessor, "series")',
                )
            )
    recipes = reads | per_example
    for key, function in functions.items():
        recipes[key] = FromAll(function, list(recipes))
    return recipes


def _patterns(entry: Any) -> tuple[str, ...]:
    items = entry if isinstance(entry, list) else [entry]
    are_paths = all(isinstance(item, str | os.PathLike) for item in items)
    return tuple(map(os.fspath, items)) if are_paths else ()


def make_series(
    recipes: Mapping[str, Recipe],
    settings: Mapping[str, Setting],
    problems: list[Problem],
    given: Mapping[str, Series],
) -> dict[str, Series]:
    """Follow the recipes. A failed series is not reported again for those made from it."""
    made = dict(given)
    failed = settings.keys() - recipes.keys() - given.keys()
    for key, recipe in recipes.items():
        try:
            if isinstance(recipe, Read):
                made[key] = read_files(recipe.patterns, recipe.reader)
            elif isinstance(recipe, PerExample) or not (failed or _differ_in_length(made)):
                made[key] = recipe.derive(made)
        except SettingError as error:
            problems += [replace(each, setting=settings[key]) for each in error.problems]
        except MissingSeriesError as error:
            if (source := str(error.args[0])) not in failed:
                problem = _unknown_source(key, source, settings)
                if isinstance(recipe, FromAll) and (named := recipe.setting_of_series(source)):
                    problem = replace(problem, setting=named, related=(problem.setting,))
                problems.append(problem)
        if key not in made:
            failed.add(key)
    return made


def _differ_in_length(made: Mapping[str, Series]) -> bool:
    return len(set(map(len, made.values()))) > 1


def _unknown_source(key: str, source: str, settings: Mapping[str, Setting]) -> Problem:
    if source in settings:
        return Problem(
            f"series '{key}' is derived from '{source}', which is not made before it",
            settings[key],
            "files are read first, then preprocessors apply in order, then bare functions",
        )
    others = [name for name in settings if name != key]
    return Problem(
        f"series '{key}' is derived from '{source}', which this dataset does not have",
        settings[key],
        did_you_mean(source, others) or f"its other series are {others}",
    )


class Mixture(Dataset):
    """Datasets that training draws from by weight. For every other use they are concatenated.

    It has the series that all of them have. `with_inputs` follows the first dataset's pipeline.
    """

    def __init__(
        self,
        name: str,
        datasets: list[Dataset],
        weights: list[float] | None = None,
        epoch_size: int | None = None,
        **options: Any,
    ) -> None:
        joined = {
            key: Joined([each.series_object(key) for each in datasets]) for key in _common(datasets)
        }
        super().__init__(name, joined, **options)
        self.recipes, self.file_reader = datasets[0].recipes, datasets[0].file_reader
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
    return Mixture(
        name,
        datasets,
        weights,
        epoch_size,
        batching=batching,
        buffer_size=buffer_size,
        shuffled=shuffled,
        max_length=max_length,
        min_length=min_length,
        max_length_ratio=max_length_ratio,
    )


def _common(datasets: Sequence[Dataset]) -> list[str]:
    if not datasets:
        raise SettingError("a mixture needs at least one dataset", "datasets")
    if batched := [each.name for each in datasets if each.makes_batches]:
        hint = "join the torch datasets with ConcatDataset, or give each trainer its own dataset"
        raise SettingError(f"'{batched[0]}' makes its own batches", "datasets", hint=hint)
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

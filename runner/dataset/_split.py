"""`split`: one dataset as training, validation and test sets, or as folds.

scikit-learn's splitters are not used. None keeps groups together, stratifies and takes shares all
at once in linear time, and a new version of it could move the examples of a run that is resumed.
"""

import random
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from runner.arguments import Count, Fraction, PositiveInt, Range
from runner.dataset._dataset import Dataset, Output, OutputEntry
from runner.dataset._load import Mixture, is_unopened
from runner.dataset._series import Selection, examples_hash
from runner.dataset._torch import IndexedDataset, LoaderDataset
from runner.errors import SettingError, did_you_mean

_DEFAULT_SHARE = 0.1
# A series counts as classes if it has at least this many groups of examples for each of its values.
# Training gets a group of each class, so a series that names the groups would leave no others.
_LEAST_FOR_A_CLASS = 5

# The examples that stay together, by their indices.
_Group = list[int]


class Split:
    """The parts of a dataset. An INI file names them as `<data.train>`, and so on."""

    kind_description = "a split, whose .train, .validation and .test are datasets"

    def __init__(self, parts: dict[str, Dataset]) -> None:
        self._parts = parts

    @property
    def train(self) -> Dataset:
        return self._parts["train"]

    @property
    def validation(self) -> Dataset:
        return self._part("validation")

    @property
    def test(self) -> Dataset:
        return self._part("test")

    def _part(self, name: str) -> Dataset:
        if name not in self._parts:
            hint = f"give it a share, such as {name}=0.1"
            raise SettingError(f"this split has no {name} set", name, hint=hint)
        return self._parts[name]


def split(
    name: str,
    dataset: Dataset,
    validation: Count | Fraction | None = None,
    test: Count | Fraction = _DEFAULT_SHARE,
    stratify: str | None = None,
    group: str | None = None,
    ordered: bool = False,
    ignore: list[str] | None = None,
    keep_equal_together: bool = True,
    folds: Annotated[int, Range(at_least=2)] | None = None,
    fold: PositiveInt | None = None,
    seed: int = 0,
    outputs: list[OutputEntry] | None = None,
) -> Split:
    """A dataset's `.train`, `.validation` and `.test`. Equal examples stay on one side.

    Args:
        name: The parts are called NAME.train, NAME.validation and NAME.test.
        dataset: The examples. The parts take over its batching and its limits.
        validation: A share of the examples, by default 0.1, or a whole number of them.
        test: The same for the test set; 0 is none.
        stratify: The series of classes, of which each part gets its share. By default, the last
            series that has few different values.
        group: Examples stay together if they have the same value in this series.
        ordered: Do not shuffle: the first examples train, and the last ones test.
        ignore: Examples count as equal even if they differ in these series, such as the target.
            By default, that is any series of row numbers.
        keep_equal_together: Turn it off where examples repeat by nature, as in a small table.
        folds: In place of `validation`: cut all but the test set into this many parts.
        fold: Which of the folds validates, from 1. The others train.
        seed: Decides the split. It is not the experiment's, so all seeds of a sweep share a split.
        outputs: What to write for the test set: `(series, path)` or `(series, path, writer)`.
    """
    _require_consistent(dataset, validation, stratify, ordered, folds, fold)
    if outputs and not test:
        raise SettingError("outputs are written for the test set, and there is none", "outputs")
    if ignore and not keep_equal_together:
        raise SettingError("examples are not compared, so there is nothing to ignore", "ignore")
    if validation is None:
        validation = _DEFAULT_SHARE
    chosen: dict[str, list[_Group]] = {"train": [], "validation": [], "test": []}
    if not is_unopened():
        named: dict[str, Sequence[str | None]] = {
            "stratify": [stratify],
            "group": [group],
            "ignore": ignore or [],
        }
        _require_series(dataset, named)
        groups = _groups(dataset, _compared(dataset, ignore) if keep_equal_together else [], group)
        classes = None if ordered else _classes(dataset, stratify, len(groups))
        if not ordered:
            random.Random(seed).shuffle(groups)
        tested, validated = (x / len(dataset) if x >= 1 else x for x in (test, validation))
        if tested + (0 if folds else validated) >= 1:
            message = f"this leaves none of the {len(dataset):,} examples for training"
            raise SettingError(message, "test" if folds else "validation", related=["test"])
        rest, chosen["test"] = _dealt(groups, [1 - tested, tested], classes, ordered)
        share = validated / (1 - tested)
        shares = [1 / folds] * folds if folds else [1 - share, share]
        parts = _dealt(rest, shares, classes, ordered, first_trains=not folds)
        chosen["validation"] = parts.pop((fold or 1) - 1 if folds else 1)
        chosen["train"] = [each for part in parts for each in part]
    wanted = {"train": 1, "validation": validation, "test": test}
    made = {key: _part(f"{name}.{key}", dataset, chosen[key]) for key in wanted if wanted[key]}
    if (empty := next((x for x in made if not chosen[x]), None)) and not is_unopened():
        raise SettingError(
            f"the {empty} set would be empty: the {len(dataset):,} examples make only "
            f"{len(groups):,} groups of equal ones" + (f", or of one {group!r}" if group else ""),
            None if empty == "train" else empty,
            hint="give it a larger share, or bring more examples",
        )
    if outputs:
        made["test"].outputs = [Output(*entry) for entry in outputs]
    return Split(made)


def _require_consistent(
    dataset: Dataset,
    validation: float | None,
    stratify: str | None,
    ordered: bool,
    folds: int | None,
    fold: int | None,
) -> None:
    if isinstance(dataset, IndexedDataset | LoaderDataset | Mixture):
        hint = "split its sources; from_text has start and stop, and torch has Subset"
        raise SettingError(
            "this dataset draws its examples anew, so it cannot be split", "dataset", hint=hint
        )
    if dataset.outputs:
        hint = "give `outputs` to the split, which writes them for its test set"
        raise SettingError("the outputs of this dataset would not be written", "dataset", hint=hint)
    if folds and validation is not None:
        raise SettingError(
            "a fold is the validation set, so leave this out", "validation", related=["folds"]
        )
    if fold is not None and fold > (folds or 0):
        raise SettingError(f"there are {folds or 'no'} folds", "fold", related=["folds"])
    if ordered and stratify is not None:
        raise SettingError("examples that stay in order cannot be stratified", "stratify")


def _require_series(dataset: Dataset, named: dict[str, Sequence[str | None]]) -> None:
    for argument, names in named.items():
        for name in (each for each in names if each is not None and each not in dataset):
            hint = did_you_mean(name, dataset.series) or f"it has {dataset.series[:20]}"
            raise SettingError(f"'{dataset.name}' has no series '{name}'", argument, hint=hint)


def _codes(dataset: Dataset, series: str) -> np.ndarray:
    """A number for each example, which is the same for equal ones."""
    seen: dict[Any, int] = {}
    keys = map(_key, dataset.get_series(series))
    return np.fromiter((seen.setdefault(key, len(seen)) for key in keys), np.int64, len(dataset))


def _key(example: Any) -> Any:
    # A hash stands for a long text, so that a corpus on disk is not drawn into memory.
    if isinstance(example, str) and len(example) < 64:
        return " ".join(example.split())
    return examples_hash([example.split() if isinstance(example, str) else example])


def _compared(dataset: Dataset, ignore: list[str] | None) -> list[str]:
    """The series that tell examples apart. A row number would hide that two are equal."""
    plain = [name for name in dataset.series if dataset.is_plain(name)]
    if ignore is not None:
        return [name for name in plain if name not in ignore]
    kept = [name for name in plain if not _counts_rows(dataset, name)]
    return kept if len(kept) > 1 else plain


def _counts_rows(dataset: Dataset, series: str) -> bool:
    numbers = set()
    for example in dataset.get_series(series):
        text = example[0] if isinstance(example, list) and len(example) == 1 else example
        if not isinstance(text, str | int) or not str(text).isdecimal() or text in numbers:
            return False
        numbers.add(text)
    return True


def _groups(dataset: Dataset, compared: Sequence[str], group: str | None) -> list[_Group]:
    """The examples that are linked by being equal or by sharing a group, by first appearance."""
    leaders = list(range(len(dataset)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    for names in filter(None, [compared, [group] if group else []]):
        first: dict[bytes, int] = {}
        for index, row in enumerate(np.stack([_codes(dataset, each) for each in names], axis=1)):
            leaders[leader(index)] = leader(first.setdefault(row.tobytes(), index))
    groups: dict[int, _Group] = {}
    for index in range(len(dataset)):
        groups.setdefault(leader(index), []).append(index)
    return list(groups.values())


def _classes(dataset: Dataset, stratify: str | None, group_count: int) -> list[int] | None:
    if stratify is not None:
        return _codes(dataset, stratify).tolist()
    for name in reversed([each for each in dataset.series if dataset.is_plain(each)]):
        codes = _codes(dataset, name)
        if 1 <= codes.max(initial=0) < group_count // _LEAST_FOR_A_CLASS:
            return codes.tolist()
    return None


def _dealt(
    groups: list[_Group],
    shares: list[float],
    classes: list[int] | None,
    ordered: bool,
    first_trains: bool = True,
) -> list[list[_Group]]:
    """Deal the groups out, one class after another, each to the part that is furthest behind.

    With `first_trains`, the first part gets the first group of each class, so it knows them all.
    """
    parts: list[list[_Group]] = [[] for _ in shares]
    sizes, done, previous = [0] * len(shares), 0, None
    ends = np.cumsum(shares) * sum(map(len, groups))
    if classes is not None:
        groups = sorted(groups, key=lambda group: classes[group[0]])
    for group in groups:
        if ordered:
            place = min(int(ends.searchsorted(done + len(group) / 2)), len(shares) - 1)
        elif classes is not None and first_trains and classes[group[0]] != previous:
            place, previous = 0, classes[group[0]]
        else:
            owed = [x * (done + len(group)) - size for x, size in zip(shares, sizes, strict=True)]
            place = owed.index(max(owed))
        parts[place].append(group)
        sizes[place] += len(group)
        done += len(group)
    return parts


def _part(name: str, whole: Dataset, groups: list[_Group]) -> Dataset:
    indices = np.array(sorted(index for group in groups for index in group), np.int64)
    series = {key: Selection(whole.series_object(key), indices) for key in whole.series}
    part = Dataset(name, series, whole.batching, None, whole.buffer_size, whole.shuffled)
    part.recipes, part.file_reader = whole.recipes, whole.file_reader
    part.length_filter, part.built_by = whole.length_filter, whole
    return part

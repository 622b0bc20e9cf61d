"""A dataset of PyTorch's as one of ours. Nothing here imports torch."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from itertools import tee
from typing import Annotated, Any

import numpy as np

from runner._storage import digest
from runner.arguments import NonEmpty, PositiveInt
from runner.dataset._dataset import Dataset
from runner.dataset._load import is_unopened
from runner.dataset._options import BatchingScheme, OutputEntry
from runner.dataset._series import Series, picked
from runner.errors import Setting, SettingError, did_you_mean

_Row = tuple[Any, ...]


def from_torch(
    name: str,
    dataset: object,
    series: Annotated[list[str], NonEmpty()],
    batching: BatchingScheme | None = None,
    outputs: list[OutputEntry] | None = None,
    buffer_size: PositiveInt | None = None,
    shuffled: bool | None = None,
) -> Dataset:
    """The items of a `torch.utils.data.Dataset`, as NumPy arrays and plain values.

    Args:
        name: What logs and messages call it.
        dataset: Map-style or iterable. It must give its items in the same order each time.
        series: A name for each member of a tuple, or the keys to take from a dict.
        batching: Takes the place of the experiment's batch size for this dataset.
        outputs: What to write: `(series, path)` or `(series, path, writer)`.
        buffer_size: Fetch the items again in each epoch, this many at a time, so that random
            transforms vary. Without it, they are fetched once and kept.
        shuffled: Whether training shuffles the examples. It does unless this is False.
    """
    for index, key in enumerate(series):
        if series.index(key) < index:
            raise SettingError(f"series '{key}' is named twice", Setting(None, "series", (index,)))
    rows = _Rows(dataset, series, buffer_size or 0)
    data: dict[str, Iterable[Any]]
    if buffer_size is None or is_unopened():
        kept = [] if is_unopened() else list(rows)
        data = {key: [row[place] for row in kept] for place, key in enumerate(series)}
    else:
        length = rows.count()
        rows.pick(range(min(length, 1)))  # So that names that do not fit are found now.
        data = {key: _Streamed(rows, place, length) for place, key in enumerate(series)}
    return Dataset(name, data, batching, outputs, buffer_size, shuffled)


class _Rows:
    """The items, each with one value for each series."""

    def __init__(self, dataset: Any, series: list[str], buffer_size: int) -> None:
        kinds = [kind.__name__ for kind in type(dataset).__mro__]
        # An IterableDataset inherits a `__getitem__` that only raises.
        indexed = hasattr(dataset, "__getitem__") and "IterableDataset" not in kinds
        self._indexed = indexed and hasattr(dataset, "__len__")
        is_repeatable = isinstance(dataset, Iterable) and not isinstance(dataset, Iterator)
        if isinstance(dataset, str | type | Dataset) or not (self._indexed or is_repeatable):
            raise SettingError(
                f"expected a torch.utils.data.Dataset, found {kinds[0]}",
                "dataset",
                hint="refer to a section that builds one, with __len__ and __getitem__ or __iter__",
            )
        self.kind = kinds[0]
        self._dataset, self._series, self._buffer_size = dataset, series, buffer_size
        self._latest: weakref.ref[_Pass] | None = None
        self._picked: tuple[list[int], list[_Row]] = [], []

    def __iter__(self) -> Iterator[_Row]:
        items = self._dataset
        if self._indexed:
            items = (self._dataset[index] for index in range(len(self._dataset)))
        return (self._row(item, index) for index, item in enumerate(items))

    def count(self) -> int:
        return len(self._dataset) if self._indexed else sum(1 for _ in self._dataset)

    def pick(self, indices: Sequence[int]) -> list[_Row]:
        """A subset asks once for each series, and all must get the same fetch."""
        if self._picked[0] != list(indices):
            if self._indexed:
                rows = [self._row(self._dataset[index], index) for index in indices]
            else:
                rows = picked(self, indices)
            self._picked = list(indices), rows
        return self._picked[1]

    def follow(self, place: int) -> Iterator[Any]:
        """One series, from the pass that others have just begun, or else from a new one."""
        current = self._latest() if self._latest else None
        if current is None or current.start is None:
            current = _Pass(self, self._buffer_size)
            self._latest = weakref.ref(current)
        return _Follower(current, place)

    def _row(self, item: Any, index: int) -> _Row:
        if isinstance(item, Mapping):
            for place, key in enumerate(self._series):
                if key not in item:
                    keys = list(map(str, item))
                    raise SettingError(
                        f"item {index} of the {self.kind} has no key '{key}'",
                        Setting(None, "series", (place,)),
                        hint=did_you_mean(key, keys) or f"it has {keys}",
                    )
            return tuple(_plain(item[key]) for key in self._series)
        has_members = isinstance(item, tuple if len(self._series) == 1 else tuple | list)
        members = item if has_members else [item]
        if len(members) != len(self._series):
            raise SettingError(
                f"item {index} of the {self.kind} has {len(members)} member(s), "
                f"and `series` has {len(self._series)} name(s)",
                "series",
                hint="name each member, in order, even one that the model does not read",
            )
        return tuple(map(_plain, members))


class _Pass:
    """One fetch of each item. It lives while an iterator follows it.

    Series are read a buffer at a time, one after another, so each joins within the first buffer.
    """

    def __init__(self, rows: Iterable[_Row], buffer_size: int) -> None:
        self.start: Any = tee(rows, 1)[0]
        self.buffer_size = buffer_size


class _Follower(Iterator[Any]):
    def __init__(self, followed: _Pass, place: int) -> None:
        self._followed, self._place = followed, place
        self._rows = copy(followed.start)
        self._done = 0

    def __next__(self) -> Any:
        row = next(self._rows)
        self._done += 1
        if self._done > self._followed.buffer_size:
            self._followed.start = None  # Holding it would keep every row in memory.
        return row[self._place]


class _Streamed(Series):
    def __init__(self, rows: _Rows, place: int, length: int) -> None:
        self._rows, self._place, self._length = rows, place, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._rows.follow(self._place)

    def pick(self, indices: Sequence[int]) -> list[Any]:
        return [row[self._place] for row in self._rows.pick(indices)]

    def content_hash(self) -> str:
        # Random transforms change the items in each pass, and a run must still resume.
        return digest(self._rows.kind, self._place, self._length)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    if hasattr(value, "__array_interface__"):
        # A copy, since a dataset may fill the same memory again for its next item.
        array = np.array(value)
        return array if array.ndim else array.item()
    return value

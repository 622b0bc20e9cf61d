"""Wraps a PyTorch dataset as a `Dataset`, without importing torch."""

import hashlib
import random
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from itertools import tee
from typing import Annotated, Any

import numpy as np

from runner.arguments import NonEmpty, PositiveInt
from runner.dataset._dataset import BatchingScheme, Dataset, OutputEntry
from runner.dataset._load import is_unopened
from runner.dataset._series import Series, examples_hash, picked
from runner.errors import Setting, SettingError, did_you_mean
from runner.storage import digest

_Row = tuple[Any, ...]

# A pass over all items holds about this many bytes, and at most this many items, at a time.
_WINDOW_BYTES, _WINDOW_ITEMS = 1 << 24, 2048
# A validation or test set of up to this many bytes is fetched once and kept.
_KEPT_BYTES = 1 << 28
# This many items are fetched twice, to see whether the seeds decide what they are.
_COMPARED_ITEMS = 16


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
        dataset: Map-style or iterable. Training fetches the items of a map-style one anew in each
            epoch, so that random transforms vary. An iterable one must keep its order.
        series: A name for each member of a tuple, or the keys to take from a dict.
        batching: Takes the column of the experiment's batch size for this dataset.
        outputs: What to write: `(series, path)` or `(series, path, writer)`.
        buffer_size: Never keep the items, and read this many at a time in a pass from first to
            last. Without it, those of an iterable dataset are fetched once and kept.
        shuffled: Whether training shuffles the examples. It does unless this is False.
    """
    for index, key in enumerate(series):
        if series.index(key) < index:
            raise SettingError(f"series '{key}' is named twice", Setting(None, "series", (index,)))
    rows = Rows(dataset, series, buffer_size or 0)
    if rows.is_indexed and not is_unopened():
        return IndexedDataset(name, rows, batching, outputs, buffer_size, shuffled)
    data: dict[str, Iterable[Any]]
    if buffer_size is None or is_unopened():
        kept = [] if is_unopened() else list(rows)
        data = {key: [row[column] for row in kept] for column, key in enumerate(series)}
    else:
        length = rows.count()
        rows.pick(range(min(length, 1)))  # Report now if `series` does not fit the items.
        data = {key: _StreamedSeries(rows, column, length) for column, key in enumerate(series)}
    return Dataset(name, data, batching, outputs, buffer_size, shuffled)


class IndexedDataset(Dataset):
    """A map-style dataset, whose items are fetched when they are needed.

    Only `fetch_anew`, which training calls, draws new random numbers. Everywhere else an item is
    seeded by its index, so that its input and its reference agree whenever each is read.
    """

    def __init__(
        self,
        name: str,
        rows: "Rows",
        batching: BatchingScheme | None,
        outputs: list[OutputEntry] | None,
        buffer_size: int | None,
        shuffled: bool | None,
    ) -> None:
        self._rows, self._length = rows, rows.count()
        # Seed by name, so that a validation set and a test set of random items differ.
        self._first_seed = int(digest(name)[:8], 16)
        self._kept: list[_Row] | None = None
        self._picked: tuple[list[int], list[_Row]] = [], []
        series = {
            key: _IndexedSeries(self, column, self._length)
            for column, key in enumerate(rows.series)
        }
        super().__init__(name, series, batching, outputs, buffer_size, shuffled)
        # Fetching the first item also checks that the names in `series` fit it.
        self._item_bytes = max(_bytes_of(self._seeded(range(min(self._length, 1)))), 1)
        fitting = min(max(_WINDOW_BYTES // self._item_bytes, 1), _WINDOW_ITEMS)
        self.window_size = buffer_size or fitting

    def fetch(self, indices: Sequence[int]) -> dict[str, list[Any]]:
        """These examples of each series, the same each time."""
        return self._by_series(self._seeded(indices))

    def fetch_anew(self, indices: Sequence[int]) -> dict[str, list[Any]]:
        """These examples of each series, made with the caller's random numbers."""
        return self._by_series([self._rows.at(index) for index in indices])

    def keep_for_scoring(self) -> None:
        """Keep the items if they are small, or if fetching them again would give other ones."""
        is_small = self._item_bytes * self._length <= _KEPT_BYTES
        if self.buffer_size is None and (is_small or not all(self._are_repeatable)):
            self._kept = self._seeded(range(self._length))

    def _by_series(self, rows: list[_Row]) -> dict[str, list[Any]]:
        return {key: [row[column] for row in rows] for column, key in enumerate(self.series)}

    def _seeded(self, indices: Sequence[int]) -> list[_Row]:
        if self._kept is not None:
            return [self._kept[index] for index in indices]
        rows = []
        with _restoring_generators():
            for index in indices:
                _seed_generators(self._first_seed + index)
                rows.append(self._rows.at(index))
        return rows

    def rows_in_order(self) -> Iterator[_Row]:
        for start in range(0, self._length, self.window_size):
            yield from self._seeded(range(start, min(start + self.window_size, self._length)))

    def pick_rows(self, indices: Sequence[int]) -> list[_Row]:
        """These rows. The last answer is kept, so that all series of a subset share one fetch."""
        if self._picked[0] != list(indices):
            self._picked = list(indices), self._seeded(indices)
        return self._picked[1]

    @cached_property
    def _are_repeatable(self) -> list[bool]:
        """For each series, whether equal seeds give equal items. A private RNG breaks that."""
        same = [True] * len(self.series)
        with _restoring_generators():
            for index in range(0, self._length, max(self._length // _COMPARED_ITEMS, 1)):
                hashes = []
                for _ in range(2):
                    _seed_generators(self._first_seed + index)
                    hashes.append([examples_hash([value]) for value in self._rows.at(index)])
                same = [was and one == other for was, one, other in zip(same, *hashes, strict=True)]
        return same

    @cached_property
    def series_hashes(self) -> list[str]:
        """The hash of each series. If it is not repeatable, only its length is hashed."""
        running = [hashlib.sha256(str(self._length).encode()) for _ in self.series]
        repeatable = [column for column, same in enumerate(self._are_repeatable) if same]
        for row in self.rows_in_order():
            for column in repeatable:
                running[column].update(examples_hash([row[column]]).encode())
        return [each.hexdigest() for each in running]


class _IndexedSeries(Series):
    """A series of a map-style dataset."""

    def __init__(self, dataset: IndexedDataset, column: int, length: int) -> None:
        self._dataset, self._column, self._length = dataset, column, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return (row[self._column] for row in self._dataset.rows_in_order())

    def pick(self, indices: Sequence[int]) -> list[Any]:
        return [row[self._column] for row in self._dataset.pick_rows(indices)]

    def content_hash(self) -> str:
        return self._dataset.series_hashes[self._column]


@contextmanager
def _restoring_generators() -> Iterator[None]:
    torch = sys.modules.get("torch")  # A dataset that draws from torch has imported it.
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def _bytes_of(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_bytes_of, value))
    return value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value)


class Rows:
    """The items of the user's dataset as rows: tuples with one value for each series."""

    def __init__(self, dataset: Any, series: list[str], buffer_size: int) -> None:
        kinds = [kind.__name__ for kind in type(dataset).__mro__]
        # An IterableDataset inherits a `__getitem__` that only raises.
        indexed = hasattr(dataset, "__getitem__") and "IterableDataset" not in kinds
        self.is_indexed = indexed and hasattr(dataset, "__len__")
        is_repeatable = isinstance(dataset, Iterable) and not isinstance(dataset, Iterator)
        if isinstance(dataset, str | type | Dataset) or not (self.is_indexed or is_repeatable):
            raise SettingError(
                f"expected a torch.utils.data.Dataset, found {kinds[0]}",
                "dataset",
                hint="refer to a section that builds one, with __len__ and __getitem__ or __iter__",
            )
        self.kind = kinds[0]
        self._dataset, self.series, self._buffer_size = dataset, series, buffer_size
        self._latest: weakref.ref[_Pass] | None = None
        self._picked: tuple[list[int], list[_Row]] = [], []

    def __iter__(self) -> Iterator[_Row]:
        return (self._row(item, index) for index, item in enumerate(self._dataset))

    def at(self, index: int) -> _Row:
        return self._row(self._dataset[index], index)

    def count(self) -> int:
        return len(self._dataset) if self.is_indexed else sum(1 for _ in self._dataset)

    def pick(self, indices: Sequence[int]) -> list[_Row]:
        """These rows. The last answer is kept, so that all series of a subset share one fetch."""
        if self._picked[0] != list(indices):
            self._picked = list(indices), picked(self, indices)
        return self._picked[1]

    def follow(self, column: int) -> Iterator[Any]:
        """Iterate over one series. It shares a pass that has just begun, or starts a new one."""
        current = self._latest() if self._latest else None
        if current is None or current.start is None:
            current = _Pass(self, self._buffer_size)
            self._latest = weakref.ref(current)
        return _Follower(current, column)

    def _row(self, item: Any, index: int) -> _Row:
        if isinstance(item, Mapping):
            for column, key in enumerate(self.series):
                if key not in item:
                    keys = list(map(str, item))
                    raise SettingError(
                        f"item {index} of the {self.kind} has no key '{key}'",
                        Setting(None, "series", (column,)),
                        hint=did_you_mean(key, keys) or f"it has {keys}",
                    )
            return tuple(_as_numpy(item[key]) for key in self.series)
        has_members = isinstance(item, tuple if len(self.series) == 1 else tuple | list)
        members = item if has_members else [item]
        if len(members) != len(self.series):
            raise SettingError(
                f"item {index} of the {self.kind} has {len(members)} member(s), "
                f"and `series` has {len(self.series)} name(s)",
                "series",
                hint="name each member, in order, even one that the model does not read",
            )
        return tuple(map(_as_numpy, members))


class _Pass:
    """One iteration over the user's dataset, which the iterators of all series share.

    Sharing it keeps an input and its target together under random transforms. Series are read in
    turns, a buffer at a time, so all have joined by the end of the first buffer.
    """

    def __init__(self, rows: Iterable[_Row], buffer_size: int) -> None:
        self.start: Any = tee(rows, 1)[0]
        self.buffer_size = buffer_size


class _Follower(Iterator[Any]):
    """The iterator of one series within a `_Pass`."""

    def __init__(self, followed: _Pass, column: int) -> None:
        self._followed, self._column = followed, column
        self._rows = copy(followed.start)
        self._done = 0

    def __next__(self) -> Any:
        row = next(self._rows)
        self._done += 1
        if self._done > self._followed.buffer_size:
            self._followed.start = None  # Keeping the start would keep every row in memory.
        return row[self._column]


class _StreamedSeries(Series):
    """A series of an iterable dataset."""

    def __init__(self, rows: Rows, column: int, length: int) -> None:
        self._rows, self._column, self._length = rows, column, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return self._rows.follow(self._column)

    def pick(self, indices: Sequence[int]) -> list[Any]:
        return [row[self._column] for row in self._rows.pick(indices)]

    def content_hash(self) -> str:
        # Leave the items out: random transforms change them, and a run must still resume.
        return digest(self._rows.kind, self._column, self._length)


def _as_numpy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_as_numpy, value))
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    if hasattr(value, "__array_interface__"):
        # A copy, since a dataset may fill the same memory again for its next item.
        array = np.array(value)
        return array if array.ndim else array.item()
    return value

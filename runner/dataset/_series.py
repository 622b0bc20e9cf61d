"""The kinds of series that a dataset holds, the recipes that make them, and their hashes."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from inspect import isfunction
from itertools import accumulate, chain, compress, count, islice
from typing import Any

import numpy as np

from runner.errors import DataError, Location, Problem, Setting, SettingError
from runner.readers import Reader, UtfPlainTextReader
from runner.storage import digest

Preprocessor = Callable[[Any], Any]
SeriesFunction = Callable[[dict[str, Callable[[], Iterator[Any]]]], Iterable[Any]]


class Series:
    """A sequence of examples. `Dataset`'s methods of the same names describe these methods."""

    def __len__(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def pick(self, indices: Sequence[int]) -> list[Any]:
        """The examples at these indices, in this order."""
        return picked(self, indices)

    def unsplit(self) -> "Series":
        """The same examples as exact strings, if a built-in reader has split or trimmed them."""
        return self

    def files(self) -> list[str]:
        return []

    def listed_files(self) -> list[str]:
        """If it is read from list files, the files that they name."""
        return []

    def locate(self, index: int) -> Location | None:
        return None

    def fingerprint(self) -> str | None:
        return None

    def content_hash(self) -> str:
        return examples_hash(self)


class InMemory(Series):
    """Examples in a list.

    If each comes from one line, `label` is what messages call the file, and `first` is the number
    of the first line. `unsplit` has the same examples before a reader split them.
    """

    def __init__(
        self,
        examples: Sequence[Any],
        label: str | None = None,
        first: int = 1,
        unsplit: Sequence[Any] | None = None,
    ) -> None:
        self._examples, self._unsplit = examples, unsplit
        self._label, self._first = label, first

    def __len__(self) -> int:
        return len(self._examples)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._examples)

    def pick(self, indices: Sequence[int]) -> list[Any]:
        return [self._examples[index] for index in indices]

    def unsplit(self) -> Series:
        return self if self._unsplit is None else InMemory(self._unsplit, self._label, self._first)

    def locate(self, index: int) -> Location | None:
        return Location(self._label, index + self._first) if self._label else None


class Subset(InMemory):
    """Some examples of another series, which still know the file and line that they come from."""

    def __init__(self, whole: Series, indices: Sequence[int]) -> None:
        super().__init__(whole.pick(indices))
        self._whole, self._indices = whole, indices

    def unsplit(self) -> Series:
        whole = self._whole.unsplit()
        return self if whole is self._whole else Subset(whole, self._indices)

    def files(self) -> list[str]:
        return self._whole.files()

    def listed_files(self) -> list[str]:
        return self._whole.listed_files()

    def locate(self, index: int) -> Location | None:
        return self._whole.locate(self._indices[index])


class Selection(Series):
    """Some examples of another series, in its order. Unlike a `Subset`, it does not hold them."""

    def __init__(self, whole: Series, indices: range | np.ndarray) -> None:
        self._whole, self._indices = whole, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self._indices, range):
            return islice(self._whole, self._indices.start, self._indices.stop)
        return compress(self._whole, np.bincount(self._indices).astype(bool).tobytes())

    def pick(self, indices: Sequence[int]) -> list[Any]:
        return self._whole.pick([int(self._indices[index]) for index in indices])

    def unsplit(self) -> Series:
        return Selection(self._whole.unsplit(), self._indices)

    def files(self) -> list[str]:
        return self._whole.files()

    def listed_files(self) -> list[str]:
        return self._whole.listed_files()

    def locate(self, index: int) -> Location | None:
        return self._whole.locate(int(self._indices[index]))

    def fingerprint(self) -> str | None:
        return combined(self._whole.fingerprint(), self._key())

    def content_hash(self) -> str:
        return digest(self._whole.content_hash(), self._key())

    def _key(self) -> str:
        if isinstance(self._indices, range):
            return str(self._indices)
        return hashlib.sha256(self._indices.astype("<i8").tobytes()).hexdigest()


class Mapped(Series):
    """A preprocessor's result for each example of another series."""

    def __init__(self, function: Callable[[Any], Any], source: Series) -> None:
        self._function, self._source = function, source

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        return map(self._apply, count(), self._source)

    def pick(self, indices: Sequence[int]) -> list[Any]:
        return list(map(self._apply, indices, self._source.pick(indices)))

    def files(self) -> list[str]:
        return self._source.files()

    def locate(self, index: int) -> Location | None:
        return self._source.locate(index)

    def fingerprint(self) -> str | None:
        return combined(self._source.fingerprint(), behaviour_key(self._function))

    def content_hash(self) -> str:
        return self._source.content_hash()

    def _apply(self, index: int, example: Any) -> Any:
        try:
            return self._function(example)
        except SettingError as error:
            problem = error.problems[0]
            if problem.location or not (place := self.locate(index)):
                raise
            message = f"cannot preprocess line {place.line} of {place.file}: {problem.message}"
            raise DataError(message, place.file, place.line, hint=problem.hint) from error


class Computed(Series):
    """The result of a function of whole series. It is computed again for each pass."""

    def __init__(
        self, compute: Callable[[], Iterable[Any]], length: int, sources: Sequence[Series]
    ) -> None:
        self._compute, self._length, self._sources = compute, length, sources

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return iter(self._compute())

    def files(self) -> list[str]:
        return files_of(self._sources)

    def locate(self, index: int) -> Location | None:
        return self._sources[0].locate(index) if self._sources else None

    def content_hash(self) -> str:
        hashes = [source.content_hash() for source in self._sources]
        return digest(*hashes) if hashes else super().content_hash()


class Joined(Series):
    """Several series, one after another."""

    def __init__(self, parts: Sequence[Series]) -> None:
        self._parts = parts
        self._starts = list(accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._parts)

    def pick(self, indices: Sequence[int]) -> list[Any]:
        found: dict[int, Any] = {}
        for part, start in zip(self._parts, self._starts, strict=False):
            inside = [index for index in indices if 0 <= index - start < len(part)]
            found.update(zip(inside, part.pick([index - start for index in inside]), strict=True))
        return [found[index] for index in indices]

    def unsplit(self) -> Series:
        return Joined([part.unsplit() for part in self._parts])

    def files(self) -> list[str]:
        return files_of(self._parts)

    def listed_files(self) -> list[str]:
        return [path for part in self._parts for path in part.listed_files()]

    def locate(self, index: int) -> Location | None:
        number = bisect_right(self._starts, index) - 1
        return self._parts[number].locate(index - self._starts[number])

    def fingerprint(self) -> str | None:
        return combined(*(part.fingerprint() for part in self._parts))

    def content_hash(self) -> str:
        return digest(*(part.content_hash() for part in self._parts))


def files_of(series: Iterable[Series]) -> list[str]:
    return list(dict.fromkeys(path for each in series for path in each.files()))


def picked(examples: Iterable[Any], indices: Sequence[int]) -> list[Any]:
    """The examples at `indices`, in that order. No more is read than is needed."""
    if not indices:
        return []
    wanted = set(indices)
    numbered = enumerate(islice(examples, max(wanted) + 1))
    found = {index: example for index, example in numbered if index in wanted}
    return [found[index] for index in indices]


class MissingSeriesError(KeyError):
    """A recipe needs a series that is not there. The first argument is its name."""


@dataclass(frozen=True)
class Read:
    """The recipe of a series that a reader reads from files."""

    patterns: tuple[str, ...] = ()
    reader: Reader = UtfPlainTextReader

    def sources(self) -> list[str]:
        return []


@dataclass(frozen=True)
class PerExample:
    """The recipe of a series that a preprocessor makes from each example of `source`."""

    function: Preprocessor
    source: str

    def sources(self) -> list[str]:
        return [self.source]

    def derive(self, available: Mapping[str, Series]) -> Series:
        if self.source not in available:
            raise MissingSeriesError(self.source)
        return Mapped(self.function, available[self.source])


class FromAll:
    """The recipe of a series that a function makes from whole series.

    The function may read any of those that are `offered`, or any at all if that is None. Only
    running it shows which it does. One that sets `reads_exact_text` gets them unsplit.
    """

    def __init__(self, function: SeriesFunction, offered: list[str] | None) -> None:
        self._function, self._offered = function, offered
        self._sources: list[str] | None = None

    def sources(self) -> list[str]:
        if self._sources is None:
            openers = _Openers(dict.fromkeys(self._offered or (), ()), self._offered is None)
            # Run it on empty series. It may then fail, but only after opening those that it reads.
            with suppress(Exception):
                next(iter(self._function(openers)))
            self._sources = openers.used
        return self._sources

    def derive(self, available: Mapping[str, Series]) -> Series:
        names = available if self._offered is None else self._offered
        offered = {name: available[name] for name in names if name in available}
        if getattr(self._function, "reads_exact_text", False):
            offered = {name: series.unsplit() for name, series in offered.items()}
        openers = _Openers(offered)
        length = sum(1 for _ in self._function(openers))
        self._sources = self._sources or openers.used
        sources = [offered[name] for name in openers.used]
        return Computed(partial(self._compute, offered), length, sources)

    def setting_of_series(self, name: str) -> Setting | None:
        """Where the function was told to read this series, if it can say."""
        find = getattr(self._function, "setting_of_series", None)
        return None if find is None else find(name)

    def _compute(self, offered: Mapping[str, Series]) -> Iterable[Any]:
        return self._function(_Openers(offered))


Recipe = Read | PerExample | FromAll


class _Openers(dict[str, Callable[[], Iterator[Any]]]):
    """For each series, a function that returns its iterator. `used` lists those called so far."""

    def __init__(self, series: Mapping[str, Iterable[Any]], others_are_empty: bool = False) -> None:
        super().__init__({name: partial(self._open, name, each) for name, each in series.items()})
        self.used: list[str] = []
        self._others_are_empty = others_are_empty

    def __missing__(self, name: str) -> Callable[[], Iterator[Any]]:
        if not self._others_are_empty:
            raise MissingSeriesError(name)
        return partial(self._open, name, ())

    def _open(self, name: str, examples: Iterable[Any]) -> Iterator[Any]:
        if name not in self.used:
            self.used.append(name)
        return iter(examples)


def unequal_lengths(
    dataset: str, series: Mapping[str, Series], settings: Mapping[str, Setting]
) -> list[Problem]:
    """A problem for each series whose length is not that of the first."""

    def described(name: str) -> str:
        files = series[name].files()
        shown = ", ".join(files if len(files) <= 3 else [*files[:2], f"{len(files) - 2} more"])
        return f"'{name}' ({shown})" if files else f"'{name}'"

    # A preprocessor's series has the length of its source, and would only repeat the problem.
    names = [name for name, each in series.items() if not isinstance(each, Mapped)]
    return [
        Problem(
            f"the series of dataset '{dataset}' differ in their number of examples: "
            f"{described(name)} has {len(series[name])}, "
            f"and {described(names[0])} has {len(series[names[0]])}",
            settings.get(name, Setting()),
            hint="each example needs one line in every file; a blank line counts, even at the end"
            if series[name].files()
            else None,
            related=(settings[names[0]],) if settings else (),
        )
        for name in names[1:]
        if len(series[name]) != len(series[names[0]])
    ]


def behaviour_key(function: Any) -> str | None:
    """A key for what a reader or preprocessor does, or None if its results must not be cached.

    It declares a `cache_key`: a string that changes whenever its results do, or a tuple of the
    steps that it is made of. A key that comes from a base class or through `functools.wraps`
    describes other code, and does not count.
    """
    owner = function if isfunction(function) else type(function)
    if "cache_key" not in vars(owner) or hasattr(function, "__wrapped__"):
        return None
    key = function.cache_key
    if isinstance(key, tuple):
        return combined(*map(behaviour_key, key))
    # The name is part of the key, so that two functions may both call themselves "v1".
    return digest(owner.__module__, owner.__qualname__, key) if isinstance(key, str) else None


def combined(*keys: str | None) -> str | None:
    """One key for several, or None if any is missing."""
    return None if None in keys else digest(*keys)


def examples_hash(examples: Iterable[Any]) -> str:
    """A hash that is the same for equal examples in any process."""
    running = hashlib.sha256()
    for example in examples:
        running.update(f"{_hashable(example)!r}\n".encode())
    return running.hexdigest()


def _hashable(value: Any) -> Any:
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, list | tuple):
        return [item if isinstance(item, str) else _hashable(item) for item in value]
    if isinstance(value, Mapping):
        return [(_hashable(key), _hashable(item)) for key, item in value.items()]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.hasobject:
            return _hashable(array.tolist())
        return array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).hexdigest()
    # Use only the name of an unknown type, because its `repr` may hold a memory address.
    return type(value).__qualname__

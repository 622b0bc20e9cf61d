"""A series: a known number of examples, which can be gone through any number of times."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, count, islice
from typing import Any

from runner._storage import digest
from runner.dataset._keys import behaviour_key, combined, examples_hash
from runner.errors import DataError, Location, SettingError


class Series:
    def __len__(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def pick(self, indices: Sequence[int]) -> list[Any]:
        return picked(self, indices)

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
    """`label` names the lines that the examples were read from, if there is one for each.

    `first` is the number of the first of those lines.
    """

    def __init__(self, examples: Sequence[Any], label: str | None = None, first: int = 1) -> None:
        self._examples = examples
        self._label, self._first = label, first

    def __len__(self) -> int:
        return len(self._examples)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._examples)

    def pick(self, indices: Sequence[int]) -> list[Any]:
        return [self._examples[index] for index in indices]

    def locate(self, index: int) -> Location | None:
        return Location(self._label, index + self._first) if self._label else None


class Subset(InMemory):
    def __init__(self, whole: Series, indices: Sequence[int]) -> None:
        super().__init__(whole.pick(indices))
        self._whole, self._indices = whole, indices

    def files(self) -> list[str]:
        return self._whole.files()

    def listed_files(self) -> list[str]:
        return self._whole.listed_files()

    def locate(self, index: int) -> Location | None:
        return self._whole.locate(self._indices[index])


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
    """What a function makes of whole series."""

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

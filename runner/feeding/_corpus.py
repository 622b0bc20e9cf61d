"""A dataset, encoded for the fields that a model reads."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, count

import numpy as np

from runner._hardware import isolated
from runner.dataset import BatchingScheme, Dataset
from runner.dataset._mixture import Mixture
from runner.feeding._batch import Batch
from runner.feeding._batching import inference_batches
from runner.feeding._fields import Field
from runner.feeding._filtering import apply_filters
from runner.feeding._reading import column_reader
from runner.feeding._statistics import Statistics, summarize
from runner.feeding._window import Window, source_of


class Corpus:
    """The examples of `dataset` as arrays: all in memory, or a buffer at a time if it is streamed.

    Text becomes ids once, and the user's cache keeps them. The corpus of a mixture has one of its
    `parts` for each dataset, and numbers their examples one dataset after another.

    Args:
        buffer_size: Applies if the dataset has none of its own, as a mixture's does to its parts.
    """

    def __init__(
        self, dataset: Dataset, fields: Iterable[Field], *, buffer_size: int | None = None
    ) -> None:
        self.dataset = dataset
        self.buffer_size = dataset.buffer_size or buffer_size
        self.fields = tuple(dict.fromkeys(fields))
        mixed = dataset.datasets if isinstance(dataset, Mixture) else []
        self.parts = [Corpus(part, self.fields, buffer_size=self.buffer_size) for part in mixed]
        self.part_offsets = list(accumulate(map(len, self.parts), initial=0))[:-1]
        sources = {} if mixed else dict.fromkeys(map(source_of, self.fields))
        self._readers = {source: column_reader(dataset, source) for source in sources}
        self._statistics: dict[Field, Statistics] | None = None
        self._loaded: list[Window] | None = None
        if not mixed and self.buffer_size is None:
            self._loaded = list(self._read(max(len(self), 1)))

    def __len__(self) -> int:
        return sum(map(len, self.parts)) if self.parts else len(self.dataset)

    def statistics(self) -> dict[Field, Statistics]:
        """A summary of each field, from one pass over all examples."""
        if self._statistics is None:
            self._statistics = summarize(self.windows(), self.fields)
        return self._statistics

    def batches(self, scheme: BatchingScheme) -> Iterator[Batch]:
        """Every example once, shortest first within each buffer. `Batch.indices` has the order."""
        for examples in inference_batches(self.windows(), self.fields, scheme):
            yield examples.collate(self.fields)

    def take(self, indices: Sequence[int] | np.ndarray) -> Batch:
        """One batch of these examples, in this order."""
        wanted, order = np.unique(np.asarray(indices, np.int64), return_inverse=True)
        if not len(wanted) or wanted[0] < 0 or wanted[-1] >= len(self):
            raise IndexError(f"expected one or more indices below {len(self)}, got {indices}")
        found = []
        for window in self.windows():
            first, last = window.indices[0], window.indices[-1]
            if len(inside := wanted[(first <= wanted) & (wanted <= last)]):
                found.append(Window.join([window[inside - first]]))
            if last >= wanted[-1]:
                break
        return Window.join(found)[order].collate(self.fields)

    def windows(self, *place: int | str) -> Iterator[Window]:
        """All examples in order, as many at a time as may be in memory. No window is empty.

        `place` seeds the random preprocessors of streamed data, so that a pass can be repeated.
        """
        if self.parts:
            for part, offset in zip(self.parts, self.part_offsets, strict=True):
                yield from (window.shifted(offset) for window in part.windows(*place))
        elif self.buffer_size is not None:
            windows = self._read(self.buffer_size)
            for number in count():
                with isolated(*place, "window", number):
                    window = next(windows, None)
                if window is None:
                    return
                yield window
        else:
            yield from self._loaded or []

    def kept(self) -> Iterator[Window]:
        """As `windows`, without the examples that training drops for their length."""
        parts = zip(self.parts, self.part_offsets, strict=True)
        mixed = (window.shifted(offset) for part, offset in parts for window in part.kept())
        filters = list(filter(None, [self.dataset.length_filter]))
        for window in mixed if self.parts else self.windows():
            if len(window := apply_filters(window, self.fields, filters)[0]):
                yield window

    def telling_examples(self, training: bool = False) -> list[int]:
        """The first two examples, the longest of each field, and those of its `extremes`."""
        filtered = training and self._has_length_limits()
        windows = self.kept if filtered else self.windows
        summaries = summarize(windows(), self.fields) if filtered else self.statistics()
        longest = [each.longest for each in summaries.values() if each.longest is not None]
        measured = [field for field in self.fields if type(field).extremes is not Field.extremes]
        first: list[int] = []
        greatest: dict[tuple[Field, int], tuple[float, int]] = {}
        for window in windows():
            first += window.indices[: 2 - len(first)].tolist()
            for field in measured:
                for number, measures in enumerate(window.extremes(field)):
                    if measures.max() > greatest.get((field, number), (0, 0))[0]:
                        greatest[field, number] = measures.max(), window.indices[measures.argmax()]
            if len(first) == 2 and not measured:
                break
        return sorted({*first, *longest, *(int(index) for _, index in greatest.values())})

    def _has_length_limits(self) -> bool:
        in_parts = any(part._has_length_limits() for part in self.parts)
        return in_parts or self.dataset.length_filter is not None

    def _read(self, size: int) -> Iterator[Window]:
        total = len(self)
        readers = [read(size) for read in self._readers.values()]
        for start, *columns in zip(range(0, total, size), *readers, strict=True):
            rows = np.arange(min(size, total - start))
            indices = rows + start if start else rows
            yield Window(dict(zip(self._readers, columns, strict=True)), rows, indices)

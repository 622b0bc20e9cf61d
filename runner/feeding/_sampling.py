"""The examples of each training epoch, and their order."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, count
from typing import Protocol, cast

import numpy as np

from runner.dataset._mixture import Mixture
from runner.dataset._options import LengthFilter
from runner.errors import Setting, SettingError
from runner.feeding._corpus import Corpus
from runner.feeding._filtering import apply_filters
from runner.feeding._seeds import generator
from runner.feeding._window import Window

# A mixture copies the examples that it draws, so it draws at most this many at a time.
_MIXED_WINDOW = 1 << 16

_Place = tuple[int | str, ...]


class Sampler(Protocol):
    examples: int
    dropped: Counter[str]
    shuffled: bool
    buffer_size: int | None

    def epochs(self, first: int) -> Iterator[Iterator[Window]]:
        """The epochs from `first` on. Each must be used up before the next is begun."""


def make_sampler(
    corpus: Corpus, place: _Place, filters: tuple[LengthFilter, ...] = (), shuffled: bool = True
) -> Sampler:
    """`place` seeds the sampler. `filters` and `shuffled` come from the mixtures around it."""
    dataset = corpus.dataset
    if dataset.length_filter is not None:
        filters = (dataset.length_filter, *filters)
    if dataset.shuffled is not None:
        shuffled = dataset.shuffled
    sampler: Sampler = (_Mixed if corpus.parts else _Whole)(corpus, place, filters, shuffled)
    if not sampler.examples:
        reasons = ", ".join(f"{number} {reason}" for reason, number in sampler.dropped.items())
        cause = f"its length limits drop every example ({reasons})" if reasons else "it is empty"
        raise SettingError(
            f"dataset '{dataset.name}' has nothing to train on: {cause}",
            Setting(owner=dataset),
            hint="loosen the limits; they count the vocabulary's tokens" if reasons else None,
        )
    return sampler


class _Whole:
    """An epoch is every example that passes the filters."""

    def __init__(
        self, corpus: Corpus, place: _Place, filters: tuple[LengthFilter, ...], shuffled: bool
    ) -> None:
        self._corpus, self._place, self._filters = corpus, place, filters
        self.shuffled = shuffled
        self.buffer_size = corpus.buffer_size
        self.dropped: Counter[str] = Counter()
        for window in corpus.training_windows() if filters else ():
            self.dropped += apply_filters(window, corpus.fields, filters)[1]
        self.examples = len(corpus) - self.dropped.total()

    def epochs(self, first: int) -> Iterator[Iterator[Window]]:
        return map(self._epoch, count(first))

    def _epoch(self, epoch: int) -> Iterator[Window]:
        random = generator(*self._place, "examples", epoch)
        for window in self._corpus.training_windows(*self._place, epoch):
            window = apply_filters(window, self._corpus.fields, self._filters)[0]
            if self.shuffled:
                window = window[random.permutation(len(window))]
            if len(window):
                yield window


class _Mixed:
    """Each example comes from a corpus drawn by weight, which goes on from where it was."""

    def __init__(
        self, corpus: Corpus, place: _Place, filters: tuple[LengthFilter, ...], shuffled: bool
    ) -> None:
        mixture = cast(Mixture, corpus.dataset)
        used = [number for number, weight in enumerate(mixture.weights) if weight > 0]
        self._place = place
        self._weights = [mixture.weights[number] for number in used]
        self._offsets = [corpus.part_offsets[number] for number in used]
        self._parts = [make_sampler(corpus.parts[n], (*place, n), filters, shuffled) for n in used]
        self.shuffled = shuffled
        self.dropped = sum((part.dropped for part in self._parts), Counter[str]())
        self.examples = mixture.epoch_size or sum(part.examples for part in self._parts)
        buffers = [corpus.buffer_size, *(part.buffer_size for part in self._parts)]
        self.buffer_size = min(filter(None, buffers), default=None)

    def epochs(self, first: int) -> Iterator[Iterator[Window]]:
        earlier = (counts for epoch in range(first) for counts in self._counts(epoch))
        drawn = sum(earlier, np.zeros(len(self._parts), np.int64)).tolist()
        cycles = [_Cycle(part, start) for part, start in zip(self._parts, drawn, strict=True)]
        return (self._epoch(epoch, cycles) for epoch in count(first))

    def _counts(self, epoch: int) -> Iterator[np.ndarray]:
        """For each window of the epoch, how many examples each corpus gives."""
        random = generator(*self._place, "counts", epoch)
        size = min(self.buffer_size or _MIXED_WINDOW, _MIXED_WINDOW)
        for start in range(0, self.examples, size):
            yield random.multinomial(min(size, self.examples - start), self._weights)

    def _epoch(self, epoch: int, cycles: list["_Cycle"]) -> Iterator[Window]:
        random = generator(*self._place, "turns", epoch)
        for counts in self._counts(epoch):
            pieces = [
                piece.shifted(offset)
                for cycle, offset, number in zip(cycles, self._offsets, counts, strict=True)
                for piece in cycle.take(int(number))
            ]
            # Interleave the corpora at random, each in its own order.
            turns = random.permutation(np.repeat(np.arange(len(cycles)), counts))
            yield Window.join(pieces)[np.argsort(np.argsort(turns, kind="stable"))]


class _Cycle:
    """A sampler's epochs as one endless row of examples, from number `start` on."""

    def __init__(self, sampler: Sampler, start: int) -> None:
        epoch, offset = divmod(start, sampler.examples)
        self._windows = chain.from_iterable(sampler.epochs(epoch))
        self._rest: Window | None = None
        for _ in self.take(offset):
            pass

    def take(self, number: int) -> Iterator[Window]:
        while number:
            window = self._rest or next(self._windows)
            piece, self._rest = window[:number], window[number:]
            number -= len(piece)
            yield piece

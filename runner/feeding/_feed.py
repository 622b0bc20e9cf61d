"""The batches of training, epoch after epoch, in an order that depends only on the seed."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from itertools import accumulate, chain, count, islice, pairwise
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from runner.dataset import BatchingScheme, LengthFilter, Mixture
from runner.errors import RunnerError, Setting, SettingError
from runner.feeding._batching import Batch, Window, apply_filters, training_batches
from runner.feeding._corpus import Corpus
from runner.feeding._fields import Ragged, Tokens
from runner.hardware import isolated
from runner.storage import digest

# A mixture copies the examples that it draws, so it draws at most this many at a time.
_MIXED_WINDOW = 1 << 16

# What a random generator is seeded from, such as the run's seed, a purpose and an epoch.
_Seeds = tuple[int | str, ...]
# A batch's epoch, its number in that epoch, and whether it is the epoch's last.
_Position = tuple[int, int, bool]

_STATE_VERSION = 1
# Collating is several times slower right after a training step, which empties the CPU's caches.
# So several small batches are collated in one go, up to these limits.
_AHEAD_BYTES, _AHEAD_BATCHES = 1 << 19, 32


class Outline(NamedTuple):
    """What an epoch's batches come to.

    Attributes:
        sizes: The positions of each: its examples times their padded length.
        largest: The batch with the most positions, and that with the longest example.
    """

    sizes: list[int]
    largest: list[Window]


class Feed(Protocol):
    """All that training needs of its data: the next batch, and a place to save and go back to.

    Attributes:
        epoch: How many epochs are complete.
        batch: How many batches of the current epoch have been returned or skipped.
        dropped: How many examples of an epoch are left out, by reason.
    """

    epoch: int
    batch: int
    dropped: dict[str, int]

    @property
    def batches_per_epoch(self) -> int:
        """The number of batches in the first epoch. Training plans its length from this."""

    def next(self) -> Batch:
        """The batch at the current place. The same place must always give the same batch."""

    def close(self) -> None:
        """End any processes that it has started."""

    def state_dict(self) -> dict[str, Any]:
        """The current place, for a checkpoint."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved place."""


class TrainingFeed:
    """The `Feed` of a corpus. Each batch depends only on the seed, its epoch and its number.

    Whole batches are left out of the first epoch until `skip_examples` have been passed.

    Attributes:
        examples: How many examples an epoch has, once the length limits are applied.
    """

    def __init__(
        self, corpus: Corpus, scheme: BatchingScheme, seed: int, *, skip_examples: int = 0
    ) -> None:
        seed = seed if corpus.dataset.random_seed is None else corpus.dataset.random_seed
        self._corpus, self._scheme, self._seed = corpus, scheme, int(seed)
        self._sampler = _make_sampler(corpus, (self._seed,))
        self._singletons: dict[Tokens, np.ndarray] = {}
        self._upcoming: Iterator[tuple[Batch, _Position]] | None = None
        self.examples = self._sampler.examples
        self.dropped = dict(self._sampler.dropped)
        self.epoch = 0
        self.batch = self._batches_to_skip(skip_examples)
        self._passed = skip_examples

    @property
    def batches_per_epoch(self) -> int:
        return len(self.outline.sizes)

    @cached_property
    def outline(self) -> Outline:
        """That of the first epoch, skipped batches included. Later ones may differ a little."""
        sizes = []
        best: dict[str, tuple[tuple[int, int], int, Window]] = {}
        for number, examples in enumerate(self._first_epoch()):
            width = examples.width(self._corpus.fields)
            sizes.append(positions := len(examples) * width)
            for name, size in ("fullest", (positions, width)), ("longest", (width, positions)):
                if name not in best or size > best[name][0]:
                    best[name] = size, number, Window.join([examples])
        distinct = {number: examples for _, number, examples in best.values()}
        return Outline(sizes, list(distinct.values()))

    def largest_batches(self) -> Iterator[Batch]:
        for examples in self.outline.largest:
            if self._corpus.fetches_anew:
                examples = self._corpus.fetched_anew(examples)
            yield examples.collate(self._corpus.fields)

    def next(self) -> Batch:
        """The next batch. If this is interrupted, the place in the data stays as it was."""
        if self._upcoming is None:
            self._upcoming = self._collated(self._batches_from(self.epoch, self.batch))
        try:
            batch, (epoch, number, last) = next(self._upcoming)
        except BaseException:
            self._upcoming = None  # Another generator can start at the same place.
            raise
        self.epoch, self.batch = (epoch + 1, 0) if last else (epoch, number + 1)
        self._passed = 0 if last else self._passed + len(batch)
        return batch

    def close(self) -> None:
        self._upcoming = None

    def state_dict(self) -> dict[str, Any]:
        """The place in the data."""
        place = {"epoch": self.epoch, "batch": self.batch, "examples": self._passed}
        return {"version": _STATE_VERSION, "batching": dict(vars(self._scheme)), **place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved place. The next call of `next` plans that epoch again."""
        if state.get("version") != _STATE_VERSION:
            raise RunnerError(
                f"the saved place in the training data has format {state.get('version')!r}, "
                f"and this version of runner reads format {_STATE_VERSION}",
                hint="resume with the version that started the run",
            )
        self.epoch, self.batch = int(state["epoch"]), int(state["batch"])
        self._passed, self._upcoming = int(state["examples"]), None
        if state["batching"] != vars(self._scheme):
            # The batching has changed, so go on after the same number of examples instead.
            batches = self._plan(self.epoch, next(self._sampler.epochs(self.epoch)))
            ends = list(accumulate(map(len, batches)))
            self.batch = min(bisect_right(ends, self._passed), len(ends) - 1)

    def _collated(
        self, planned: Iterator[tuple[Window, _Position]]
    ) -> Iterator[tuple[Batch, _Position]]:
        ready, size = [], 0
        for examples, position in planned:
            epoch, number, last = position
            if self._corpus.fetches_anew:
                # Seed by position, so that resumed runs and all workers get the same transforms.
                with isolated(self._seed, "items", epoch, number):
                    examples = self._corpus.fetched_anew(examples)
            noise = partial(self._hide_singletons, epoch=epoch, number=number)
            batch = examples.collate(self._corpus.fields, noise)
            ready.append((batch, position))
            size += _bytes_of(batch)
            if last or size >= _AHEAD_BYTES or len(ready) == _AHEAD_BATCHES:
                yield from ready
                ready, size = [], 0

    def _batches_from(self, first: int, skipped: int) -> Iterator[tuple[Window, _Position]]:
        for epoch, windows in enumerate(self._sampler.epochs(first), first):
            rest = islice(self._plan(epoch, windows), skipped, None)
            for number, (examples, following) in enumerate(pairwise(chain(rest, [None])), skipped):
                assert examples is not None
                yield examples, (epoch, number, following is None)
            skipped = 0

    def _first_epoch(self) -> Iterator[Window]:
        return self._plan(0, next(self._sampler.epochs(0)))

    def _plan(self, epoch: int, windows: Iterator[Window]) -> Iterator[Window]:
        random = _generator(self._seed, "batches", epoch) if self._sampler.shuffled else None
        return training_batches(windows, self._corpus.fields, self._scheme, random)

    def _batches_to_skip(self, skip_examples: int) -> int:
        dataset = self._corpus.dataset
        passed = 0
        for number, examples in enumerate(self._first_epoch()):
            if passed >= skip_examples:
                return number
            passed += len(examples)
        if not passed:
            raise SettingError(
                f"dataset '{dataset.name}' has nothing to train on: its {self.examples} examples "
                "fill no batch, and drop_remainder drops the rest",
                Setting(owner=dataset),
                hint="use smaller batches, or drop_remainder=False",
                related=[Setting(self._scheme, "drop_remainder", remark="it is set here")],
            )
        raise SettingError(
            f"skipping {skip_examples} examples, in whole batches, leaves nothing of the first "
            f"epoch of dataset '{dataset.name}', which has {passed}",
            "train_start_offset",
        )

    def _hide_singletons(self, text: Tokens, ids: Ragged, epoch: int, number: int) -> Ragged:
        """Replace some words that occur only once, so that the model learns what `<unk>` means."""
        vocabulary = text.vocabulary
        if not vocabulary.unk_sample_prob:
            return ids
        if text not in self._singletons:
            self._singletons[text] = np.zeros(len(vocabulary), bool)
            self._singletons[text][list(vocabulary.singletons)] = True
        # The mark for a literal `<unk>` is past the end of the table, so it is clipped.
        rare = self._singletons[text].take(ids.values, mode="clip")
        random = _generator(self._seed, "unknown", text.series, epoch, number)
        hidden = rare & (random.random(len(rare)) < vocabulary.unk_sample_prob)
        values = np.where(hidden, vocabulary.special.unknown, ids.values)
        return Ragged(values.astype(ids.values.dtype), ids.offsets, ids.unfinished)


def _bytes_of(batch: Batch) -> int:
    groups = (each if isinstance(each, tuple) else [each] for each in batch.tensors.values())
    return sum(tensor.nbytes for tensor in chain.from_iterable(groups))


def _generator(*seeds: int | str) -> np.random.Generator:
    return np.random.default_rng(int(digest(*seeds), 16))


def _make_sampler(
    corpus: Corpus, seeds: _Seeds, filters: tuple[LengthFilter, ...] = (), shuffled: bool = True
) -> "_CorpusSampler | _MixtureSampler":
    """What decides the order of the examples in each epoch.

    A sampler's `epochs(first)` gives the windows of each epoch from `first` on. Use up each epoch
    before starting the next. `filters` and `shuffled` are inherited from enclosing mixtures.
    """
    dataset = corpus.dataset
    if dataset.length_filter is not None:
        filters = (dataset.length_filter, *filters)
    if dataset.shuffled is not None:
        shuffled = dataset.shuffled
    kind = _MixtureSampler if corpus.parts else _CorpusSampler
    sampler = kind(corpus, seeds, filters, shuffled)
    if not sampler.examples:
        reasons = ", ".join(f"{number} {reason}" for reason, number in sampler.dropped.items())
        cause = f"its length limits drop every example ({reasons})" if reasons else "it is empty"
        raise SettingError(
            f"dataset '{dataset.name}' has nothing to train on: {cause}",
            Setting(owner=dataset),
            hint="loosen the limits; they count the vocabulary's tokens" if reasons else None,
        )
    return sampler


class _CorpusSampler:
    """Samples one dataset. An epoch has each example that passes the filters, once."""

    def __init__(
        self, corpus: Corpus, seeds: _Seeds, filters: tuple[LengthFilter, ...], shuffled: bool
    ) -> None:
        self._corpus, self._seeds, self._filters = corpus, seeds, filters
        self.shuffled = shuffled
        self.buffer_size = corpus.buffer_size
        self.dropped: Counter[str] = Counter()
        if filters:
            for window in corpus.training_windows():
                self.dropped += apply_filters(window, corpus.fields, filters)[1]
        self.examples = len(corpus) - self.dropped.total()

    def epochs(self, first: int) -> Iterator[Iterator[Window]]:
        return map(self._epoch, count(first))

    def _epoch(self, epoch: int) -> Iterator[Window]:
        random = _generator(*self._seeds, "examples", epoch)
        for window in self._corpus.training_windows(*self._seeds, epoch):
            window = apply_filters(window, self._corpus.fields, self._filters)[0]
            if self.shuffled:
                window = window[random.permutation(len(window))]
            if len(window):
                yield window


class _MixtureSampler:
    """Samples a mixture. Each example is the next one of a dataset that is drawn by weight."""

    def __init__(
        self, corpus: Corpus, seeds: _Seeds, filters: tuple[LengthFilter, ...], shuffled: bool
    ) -> None:
        mixture = cast(Mixture, corpus.dataset)
        used = [number for number, weight in enumerate(mixture.weights) if weight > 0]
        self._seeds = seeds
        self._weights = [mixture.weights[number] for number in used]
        self._offsets = [corpus.part_offsets[number] for number in used]
        self._parts = [_make_sampler(corpus.parts[n], (*seeds, n), filters, shuffled) for n in used]
        self.shuffled = shuffled
        self.dropped: Counter[str] = sum((part.dropped for part in self._parts), Counter[str]())
        self.examples: int = mixture.epoch_size or sum(part.examples for part in self._parts)
        buffers = [corpus.buffer_size, *(part.buffer_size for part in self._parts)]
        self.buffer_size: int | None = min(filter(None, buffers), default=None)

    def epochs(self, first: int) -> Iterator[Iterator[Window]]:
        earlier = (counts for epoch in range(first) for counts in self._counts(epoch))
        drawn = sum(earlier, np.zeros(len(self._parts), np.int64)).tolist()
        cycles = [_Cycle(part, start) for part, start in zip(self._parts, drawn, strict=True)]
        return (self._epoch(epoch, cycles) for epoch in count(first))

    def _counts(self, epoch: int) -> Iterator[np.ndarray]:
        """For each window of the epoch, how many examples each corpus gives."""
        random = _generator(*self._seeds, "counts", epoch)
        size = min(self.buffer_size or _MIXED_WINDOW, _MIXED_WINDOW)
        for start in range(0, self.examples, size):
            yield random.multinomial(min(size, self.examples - start), self._weights)

    def _epoch(self, epoch: int, cycles: list["_Cycle"]) -> Iterator[Window]:
        random = _generator(*self._seeds, "turns", epoch)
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
    """A sampler's epochs as one endless sequence of examples, from number `start` on."""

    def __init__(self, sampler: _CorpusSampler | _MixtureSampler, start: int) -> None:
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

"""Which examples go together."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise

import numpy as np

from runner.dataset import BatchingScheme
from runner.feeding._fields import Field
from runner.feeding._window import Window

# Batches of a fixed size are sorted by length within pools of this many. A larger pool saves
# little more padding, and would put the same examples together in every epoch.
_POOL_BATCHES = 50

# Batches, as positions in a window, and then those that more examples could still fill.
_Cut = tuple[Iterable[np.ndarray], list[np.ndarray]]
# From lengths, and whether the data ends here, to batches and the positions that are held back.
_Plan = Callable[[np.ndarray, bool], _Cut]


def inference_batches(
    windows: Iterable[Window], fields: Sequence[Field], scheme: BatchingScheme
) -> Iterator[Window]:
    def plan(lengths: np.ndarray, last: bool) -> _Cut:
        full, partial = _cut(np.argsort(lengths, kind="stable"), lengths, scheme)
        return (chain(full, partial), []) if last else (full, partial)

    return _batches(windows, fields, scheme, plan)


def training_batches(
    windows: Iterable[Window],
    fields: Sequence[Field],
    scheme: BatchingScheme,
    random: np.random.Generator | None,
) -> Iterator[Window]:
    """With `random`, the examples must come shuffled. Without it, their order is kept."""

    def plan(lengths: np.ndarray, last: bool) -> _Cut:
        if random is not None and scheme.batch_size is not None:
            full, partial = _cut_pools(lengths, scheme.batch_size, random)
        elif random is not None and scheme.batch_tokens is not None:
            return _cut_sorted(lengths, scheme, last, random)
        else:
            full, partial = _cut(np.arange(len(lengths)), lengths, scheme)
        return (chain(full, partial), []) if last and not scheme.drop_remainder else (full, partial)

    return _batches(windows, fields, scheme, plan)


def _batches(
    windows: Iterable[Window], fields: Sequence[Field], scheme: BatchingScheme, plan: _Plan
) -> Iterator[Window]:
    held: list[Window] = []
    for fresh, following in pairwise(chain(windows, [None])):
        assert fresh is not None
        window = Window.join([*held, fresh]) if held else fresh
        batches, partial = plan(_lengths(window, fields, scheme), following is None)
        for positions in batches:
            yield window[positions]
        held = [window[np.concatenate(partial)]] if partial else []


def _lengths(window: Window, fields: Sequence[Field], scheme: BatchingScheme) -> np.ndarray:
    # Bucket boundaries speak of the data, and a token budget of the tensors.
    measure = window.fed_lengths if scheme.bucket_boundaries is None else window.data_lengths
    longest = np.zeros(len(window), np.int32)
    for field in fields:
        ignored = field.series in (scheme.ignore_series or ())
        if not ignored and (lengths := measure(field)) is not None:
            np.maximum(longest, lengths, out=longest)
    return longest


def _cut(order: np.ndarray, lengths: np.ndarray, scheme: BatchingScheme) -> _Cut:
    """Fill batches with the examples in this order."""
    if scheme.batch_size is not None:
        return _cut_by_size(order, scheme.batch_size)
    if scheme.batch_tokens is not None:
        batches = _cut_by_tokens(order, lengths, scheme.batch_tokens)
        return batches[:-1], batches[-1:]
    assert scheme.bucket_boundaries is not None and scheme.bucket_batch_sizes is not None
    return _cut_by_buckets(order, lengths, scheme.bucket_boundaries, scheme.bucket_batch_sizes)


def _cut_by_size(order: np.ndarray, size: int) -> tuple[np.ndarray, list[np.ndarray]]:
    whole = len(order) - len(order) % size
    return order[:whole].reshape(-1, size), [order[whole:]] if whole < len(order) else []


def _cut_by_tokens(order: np.ndarray, lengths: np.ndarray, budget: int) -> list[np.ndarray]:
    widths = np.maximum(lengths[order], 1)  # An empty example is padded to one position.
    batches, start = [], 0
    while start < len(order):
        longest = np.maximum.accumulate(widths[start : start + budget // int(widths[start])])
        padded = longest * np.arange(1, len(longest) + 1)
        end = start + max(1, int(np.searchsorted(padded, budget, side="right")))
        batches.append(order[start:end])
        start = end
    return batches


def _cut_by_buckets(
    order: np.ndarray, lengths: np.ndarray, boundaries: Sequence[int], sizes: Sequence[int]
) -> _Cut:
    tightest = np.append(np.argsort(boundaries, kind="stable"), len(boundaries))
    buckets = tightest[np.searchsorted(np.sort(boundaries), lengths[order])]
    full: list[np.ndarray] = []
    partial: list[np.ndarray] = []
    for bucket, size in enumerate(sizes):
        whole, rest = _cut_by_size(np.flatnonzero(buckets == bucket), size)
        full.extend(whole)
        partial.extend(rest)
    full.sort(key=lambda turns: turns[-1])  # A bucket is emitted as soon as it is full.
    return (order[turns] for turns in full), [order[turns] for turns in partial]


def _cut_pools(lengths: np.ndarray, size: int, random: np.random.Generator) -> _Cut:
    # The remainder is set aside before sorting, or it would always be the longest examples.
    whole, partial = _cut_by_size(np.arange(len(lengths)), size)
    order = whole.reshape(-1)
    for start in range(0, len(order), size * _POOL_BATCHES):
        pool = order[start : start + size * _POOL_BATCHES]
        pool[:] = pool[np.argsort(lengths[pool], kind="stable")]
    return (whole[number] for number in random.permutation(len(whole))), partial


def _cut_sorted(
    lengths: np.ndarray, scheme: BatchingScheme, last: bool, random: np.random.Generator
) -> _Cut:
    full, partial = _cut(np.argsort(lengths, kind="stable"), lengths, scheme)
    batches, held = ([*full, *partial], []) if last else (list(full), partial)
    return (batches[number] for number in random.permutation(len(batches))), held

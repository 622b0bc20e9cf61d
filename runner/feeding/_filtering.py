"""Training examples that are dropped for their length."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from runner.dataset._options import LengthFilter
from runner.feeding._fields import Field
from runner.feeding._window import Window


def apply_filters(
    window: Window, fields: Sequence[Field], filters: Sequence[LengthFilter]
) -> tuple[Window, Counter[str]]:
    """The examples that pass, and a count of the others under the first reason that applies."""
    dropped: Counter[str] = Counter()
    if not filters:
        return window, dropped
    lengths = [each for field in fields if (each := window.data_lengths(field)) is not None]
    if not lengths:
        return window, dropped
    shortest, longest = reduce(np.minimum, lengths), reduce(np.maximum, lengths)
    kept = np.ones(len(window), bool)
    for limits in filters:
        for reason, fails in _tests(limits, shortest, longest):
            dropped[reason] += int(np.count_nonzero(kept & fails))
            kept &= ~fails
    return window[kept], +dropped


def _tests(
    limits: LengthFilter, shortest: np.ndarray, longest: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    if limits.min_length is not None:
        yield f"shorter than {_tokens(limits.min_length)}", shortest < limits.min_length
    if limits.max_length is not None:
        yield f"longer than {_tokens(limits.max_length)}", longest > limits.max_length
    if limits.max_length_ratio is not None:
        # Against an empty example the ratio is infinite; two empty ones give NaN, and pass.
        with np.errstate(divide="ignore", invalid="ignore"):
            fails = longest / shortest > limits.max_length_ratio
        yield f"length ratio above {limits.max_length_ratio:g}", fails


def _tokens(count: int) -> str:
    return "1 token" if count == 1 else f"{count} tokens"

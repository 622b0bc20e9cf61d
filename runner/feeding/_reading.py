"""One series of a dataset, encoded a window at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from runner.dataset import Dataset
from runner.errors import Setting, SettingError
from runner.feeding._columns import Arrays, Column, Ragged
from runner.feeding._fields import ExampleError, Field, id_type, plain_text, text_ids
from runner.feeding._id_file import IdFile

# Examples held as Python objects at one time. As ids they are tens of times smaller.
_CHUNK = 2048


def column_reader(dataset: Dataset, source: Field) -> Callable[[int], Iterator[Column]]:
    """A function that goes through the series, giving the asked number of examples at a time."""
    text = plain_text(source)
    if text is None:
        return partial(_encode, dataset, source.series, partial(_arrays, source))
    encode = partial(_encode, dataset, text.series, partial(text_ids, text.vocabulary))
    fingerprint = dataset.fingerprint(text.series)
    if fingerprint is None:
        return encode
    key = (fingerprint, text.vocabulary.fingerprint)
    return IdFile(key, id_type(text.vocabulary), partial(encode, _CHUNK)).read


def column_of(dataset: Dataset, source: Field, examples: list[Any], indices: list[int]) -> Column:
    """Encode examples that the caller has fetched. Messages number them by `indices`."""
    text = plain_text(source)
    try:
        return _arrays(source, examples) if text is None else text_ids(text.vocabulary, examples)
    except ExampleError as error:
        raise _placed(error, dataset, source.series, indices[error.index]) from None


def _arrays(field: Field, examples: list[Any]) -> Arrays:
    arrays = field.encode(examples)
    lengths = [field.length(array) for array in arrays]
    return Arrays(arrays, None if None in lengths else np.array(lengths, np.int32))


def _encode(
    dataset: Dataset, series: str, encode: Callable[[list[Any]], Ragged | Arrays], size: int
) -> Iterator[Any]:
    examples = iter(dataset.get_series(series))
    done = 0
    while True:
        chunks: list[Any] = []
        window = islice(examples, size)
        while chunk := list(islice(window, _CHUNK)):
            try:
                chunks.append(encode(chunk))
            except ExampleError as error:
                raise _placed(error, dataset, series, done + error.index) from None
            done += len(chunk)
        if not chunks:
            return
        yield chunks[0].join(chunks)


def _placed(error: ExampleError, dataset: Dataset, series: str, index: int) -> SettingError:
    problem = error.problems[0]
    return SettingError(
        f"example {index + 1} of series '{series}' in dataset '{dataset.name}': {problem.message}",
        Setting(owner=dataset),
        hint=problem.hint,
        location=dataset.locate(series, index),
    )

"""Writers of NumPy files."""

import io
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from runner.errors import RunnerError
from runner.writers._files import opened


def numpy_array_writer(path: str, data: Iterable[Any]) -> None:
    """Writes a `.npy` file with one row for each example. Smaller rows are padded with zeros.

    Args:
        path: The file to write.
        data: The examples: arrays with the same number of axes.
    """
    content = io.BytesIO()  # NumPy cannot write to a pipe itself.
    np.save(content, _stacked(data, path), allow_pickle=False)
    with opened(path, ".npy") as stream:
        stream.write(content.getbuffer())


def numpy_dict_writer(path: str, data: Iterable[Mapping[str, Any]]) -> None:
    """Writes a `.npz` file from one dict of arrays for each example, with an array for each key.

    Args:
        path: The file to write.
        data: The examples: dicts with the same keys.
    """
    examples = list(data)
    if not all(
        isinstance(each, Mapping) and each.keys() == examples[0].keys() for each in examples
    ):
        raise RunnerError(f"cannot write {path}: the examples are not dicts with the same keys")
    keys = examples[0] if examples else ()
    arrays: dict[str, Any] = {key: _stacked([each[key] for each in examples], path) for key in keys}
    content = io.BytesIO()
    np.savez(content, **arrays)
    with opened(path, ".npz") as stream:
        stream.write(content.getbuffer())


def _stacked(data: Iterable[Any], path: str) -> np.ndarray:
    if isinstance(data, np.ndarray) and not data.dtype.hasobject:
        return data
    rows = [np.asarray(example) for example in data]
    if not rows:
        return np.zeros(0)
    if any(row.dtype.hasobject or row.ndim != rows[0].ndim for row in rows):
        raise RunnerError(
            f"cannot write {path}: the examples are not arrays with the same number of axes"
        )
    shape = tuple(map(max, zip(*(row.shape for row in rows), strict=True)))
    stacked = np.zeros((len(rows), *shape), np.result_type(*{row.dtype for row in rows}))
    for number, row in enumerate(rows):
        corner: tuple[Any, ...] = (number, *map(slice, row.shape))
        stacked[corner] = row
    return stacked

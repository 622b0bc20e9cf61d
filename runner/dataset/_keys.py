"""Hashes of data, and of the code that shapes it."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from runner._storage import digest


def behaviour_key(function: object) -> str | None:
    """Names what a built-in, deterministic reader or preprocessor does. None for any other.

    Such a built-in has a `cache_key`: a string, which must change when its results do, or a tuple
    of the steps that it is made of. A user's code, subclasses included, can change at any time.
    """
    is_ours = str(getattr(function, "__module__", "")).startswith("runner.")
    # `functools.wraps` gives a user's function our module and our key.
    if not is_ours or hasattr(function, "__wrapped__"):
        return None
    key = getattr(function, "cache_key", None)
    return combined(*map(behaviour_key, key)) if isinstance(key, tuple) else key


def combined(*keys: str | None) -> str | None:
    return None if None in keys else digest(*keys)


def examples_hash(examples: Iterable[Any]) -> str:
    """The same for equal data in any process."""
    running = hashlib.sha256()
    for example in examples:
        running.update(f"{_plain(example)!r}\n".encode())
    return running.hexdigest()


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, list | tuple):
        return [item if isinstance(item, str) else _plain(item) for item in value]
    if isinstance(value, Mapping):
        return [(_plain(key), _plain(item)) for key, item in value.items()]
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.hasobject:
            return _plain(array.tolist())
        return array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).hexdigest()
    # Its `repr` may hold an address, which differs from run to run.
    return type(value).__qualname__

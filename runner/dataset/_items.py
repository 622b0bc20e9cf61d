"""The items of a user's PyTorch dataset: their members, their size, and their seeds."""

import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from runner.errors import Setting, SettingError, did_you_mean


def members_of(item: Any, series: Sequence[str], what: str) -> tuple[Any, ...]:
    """A value for each series, from a tuple, a dict or an object. Messages call the item `what`."""
    if isinstance(item, Mapping):
        for column, key in enumerate(series):
            if key not in item:
                keys = list(map(str, item))
                raise SettingError(
                    f"{what} has no key '{key}'",
                    Setting(None, "series", (column,)),
                    hint=did_you_mean(key, keys) or f"it has {keys}",
                )
        return tuple(item[key] for key in series)
    has_members = isinstance(item, tuple if len(series) == 1 else tuple | list)
    is_value = isinstance(item, str | list) or hasattr(item, "ndim")
    if not has_members and not is_value and all(hasattr(item, key) for key in series):
        return tuple(getattr(item, key) for key in series)
    members = tuple(item) if has_members else (item,)
    if len(members) != len(series):
        raise SettingError(
            f"{what} has {len(members)} member(s), and `series` has {len(series)} name(s)",
            "series",
            hint="name each member, in order, even one that the model does not read",
        )
    return members


def as_numpy(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(as_numpy, value))
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    if hasattr(value, "__array_interface__"):
        # A copy, since a dataset may fill the same memory again for its next item.
        array = np.array(value)
        return array if array.ndim else array.item()
    return value


def bytes_of(value: Any) -> int:
    if isinstance(value, list | tuple | Mapping):
        return sum(map(bytes_of, value.values() if isinstance(value, Mapping) else value))
    return getattr(value, "nbytes", None) or sys.getsizeof(value)


@contextmanager
def restoring_generators() -> Iterator[None]:
    torch = sys.modules.get("torch")  # A dataset that draws from torch has imported it.
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state() if torch else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
